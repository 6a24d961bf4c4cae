// A matrix product with few rows, at the speed at which the weights can be read.
//
// A team of LANES invocations walks four columns' weights together, 16 bytes a load, and unpacks them in registers.
// While they are on their way, the workgroup computes that stretch of the rows once, into shared memory.
#version 460
#include "lib/prelude.glsl"
#include "lib/epilogue.glsl"

const uint FLOAT32 = 0, FLOAT16 = 1, BFLOAT16 = 2, CODES8 = 3, CODES4 = 4;
layout(constant_id = 4) const uint FORMAT = FLOAT32;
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
uvec4 read_weights(const uint index) { return uvec4(0); }
float read_scale(const uint index) { return 1.0; }

const uint FAN_IN = 8, CHUNK_QUADS = CHUNK / 4, STRETCH = UNROLL * LANES * CHUNK;
const uint PITCH = CHUNK_QUADS | 1;  // Odd, to keep neighbouring lanes off each other's banks.
shared vec4 x_tile[ROWS][UNROLL * LANES * PITCH];
shared float square_tile[ROWS][NORMALIZES ? UNROLL * LANES * PITCH : 1];
shared vec4 partial[ROWS][THREADS];
shared float partial_squares[ROWS][NORMALIZES ? THREADS : 1];

vec4 weights_at(const uvec4 chunk, const uint quad) {
    if (FORMAT == FLOAT32) return uintBitsToFloat(chunk);
    if (FORMAT == CODES8) return unpack_codes(chunk[quad % 4], 8);
    if (FORMAT == CODES4) return unpack_codes(chunk[quad / 2] >> (quad % 2 * 16), 4);
    const uvec2 words = quad == 0 ? chunk.xy : chunk.zw;
    return FORMAT == FLOAT16 ? unpack_float16(words) : unpack_bfloat16(words);
}

void stage_rows(const uint first) {
    [[unroll]] for (uint done = 0; done < STRETCH / 4; done += THREADS) {
        const uint quad = done + THREAD, at = quad / CHUNK_QUADS * PITCH + quad % CHUNK_QUADS;
        [[unroll]] for (uint row = 0; row < ROWS; ++row) {
            const uint index = min(row, rows() - 1) * depth() + min(first + quad * 4, depth() - 4);
            const vec4 x = read_x(index), raw = read_raw(index);
            if (quad < STRETCH / 4) {
                x_tile[row][at] = x;
                if (NORMALIZES) square_tile[row][at] = dot(raw, raw);
            }
        }
    }
}

void main() {
    const uint own_lane = THREAD % LANES, n = (workgroup() * THREADS + THREAD) / LANES * 4;
    const uvec4 starts = min(n + uvec4(0, 1, 2, 3), columns() - 1) * depth();
    vec4 sums[ROWS];
    float squares[ROWS];
    [[unroll]] for (uint row = 0; row < ROWS; ++row) {
        sums[row] = vec4(0.0);
        squares[row] = 0.0;
    }

    [[dont_unroll]] for (uint first = 0; first < depth(); first += STRETCH) {
        uvec4 chunks[UNROLL][4];
        vec4 scales[UNROLL];
        [[unroll]] for (uint step = 0; step < UNROLL; ++step) {
            const uint k = min(first + (step * LANES + own_lane) * CHUNK, depth() - CHUNK);
            [[unroll]] for (uint column = 0; column < 4; ++column) {
                chunks[step][column] = read_weights(starts[column] + k);
                scales[step][column] = read_scale(starts[column] + k);
            }
        }
        if (first > 0) barrier();
        stage_rows(first);
        barrier();
        [[unroll]] for (uint step = 0; step < UNROLL; ++step) {
            const uint chunk = step * LANES + own_lane;
            // Not a branch: a compiler would move the loads into it, past the barrier.
            const bool inside = first + chunk * CHUNK < depth();
            [[unroll]] for (uint row = 0; row < ROWS; ++row) {
                vec4 sum = vec4(0.0);
                [[unroll]] for (uint quad = 0; quad < CHUNK_QUADS; ++quad) {
                    const vec4 x = x_tile[row][chunk * PITCH + quad];
                    if (NORMALIZES && inside) squares[row] += square_tile[row][chunk * PITCH + quad];
                    [[unroll]] for (uint column = 0; column < 4; ++column)
                        sum[column] += dot(x, weights_at(chunks[step][column], quad));
                }
                sums[row] += mix(vec4(0.0), sum * scales[step], bvec4(inside));
            }
        }
    }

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

    if (own_lane != 0 || n >= columns()) return;
    [[unroll]] for (uint row = 0; row < ROWS; ++row) {
        if (NORMALIZES) sums[row] *= inversesqrt(squares[row] / float(depth()) + uintBitsToFloat(epsilon_bits()));
        if (row < rows()) write_quad(row * columns() + n, sums[row], columns() - n);
    }
}
