// What the matrix products with few rows share. A team of LANES invocations walks four columns' weights together, 16
// bytes a load. While they are on their way, the workgroup computes that stretch of the rows once, into shared memory.

layout(constant_id = 5) const uint CHUNK = 4;  // The weights in 16 bytes.
layout(constant_id = 6) const uint ROWS = 1;
layout(constant_id = 7) const uint LANES = 1;
layout(constant_id = 8) const uint UNROLL = 1;
layout(constant_id = 9) const bool NORMALIZES = false;  // Divides each row's results by the RMS of `read_raw`'s row.

SIZE(rows)
SIZE(columns)
SIZE(depth)
SIZE(epsilon_bits)

vec4 read_x(const uint index) { return vec4(0.0); }
vec4 read_raw(const uint index) { return vec4(0.0); }

const uint FAN_IN = 8, STRETCH = UNROLL * LANES * CHUNK;
shared vec4 partial[ROWS][THREADS];
shared float partial_squares[ROWS][NORMALIZES ? THREADS : 1];

uint own_lane, first_column;
vec4 sums[ROWS];
float squares[ROWS];

void join_team() {
    own_lane = THREAD % LANES;
    first_column = (workgroup() * THREADS + THREAD) / LANES * 4;
    [[unroll]] for (uint row = 0; row < ROWS; ++row) {
        sums[row] = vec4(0.0);
        squares[row] = 0.0;
    }
}

void write_team_sums() {
    [[unroll]] for (uint gap = 1; gap < LANES; gap *= FAN_IN) {
        [[unroll]] for (uint row = 0; row < ROWS; ++row) {
            if (own_lane % gap != 0) continue;
            partial[row][THREAD] = sums[row];
            if (NORMALIZES) partial_squares[row][THREAD] = squares[row];
        }
        barrier();
        if (own_lane % (gap * FAN_IN) == 0) {
            [[unroll]] for (uint other = gap; other < min(gap * FAN_IN, LANES); other += gap) {
                [[unroll]] for (uint row = 0; row < ROWS; ++row) {
                    sums[row] += partial[row][THREAD + other];
                    if (NORMALIZES) squares[row] += partial_squares[row][THREAD + other];
                }
            }
        }
    }

    if (own_lane != 0 || first_column >= columns()) return;
    [[unroll]] for (uint row = 0; row < ROWS; ++row) {
        if (NORMALIZES) sums[row] *= inversesqrt(squares[row] / float(depth()) + uintBitsToFloat(epsilon_bits()));
        if (row < rows()) write_quad(row * columns() + first_column, sums[row], columns() - first_column);
    }
}
