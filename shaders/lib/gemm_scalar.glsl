// The inner product of gemm.comp in registers. A worker has PART_M rows and PART_QUADS runs of four columns.
//
// Chunks that lie along k make a worker hold four values for each of its rows. With OUTER they are turned as they enter
// shared memory, and it holds one: more stores, but the same loads and a quarter of the registers for operands.

#define WORKER THREAD
const uint PART_M = TILE_M / WORKERS_M, PART_QUADS = QUADS / WORKERS_N;

vec4 sums[PART_M][PART_QUADS];

// Lines are shuffled, so that neighbouring workers read neighbouring chunks yet own whole quads of columns.
uint row_of_line(const uint line) {
    return OUTER ? (line / 4 / WORKERS_M * 4 + line % 4) * WORKERS_M + line / 4 % WORKERS_M : line;
}
uint column_of_line(const uint line) { return OUTER ? line : line % QUADS * 4 + line / QUADS; }
uint line_of_column(const uint column) { return column % 4 * QUADS + column / 4; }  // Without OUTER.

// The order of k within a step is free, and this one keeps the stores of neighbours off each other's banks.
void put(const uint start, const uint lines, const uint i, const uvec4 chunk) {
    if (!OUTER) {
        put_whole(start, i, chunk);
        return;
    }
    const uint pitch = lines / 4 + 1, own = start + THREAD % STEP_CHUNKS * pitch + THREAD / STEP_CHUNKS / 4;
    [[unroll]] for (uint k = 0; k < 4; ++k)
        tile[own + k * STEP_CHUNKS * pitch + i * LOAD_ROWS / 4][THREAD / STEP_CHUNKS % 4] = chunk[k];
}

void clear_sums() {
    [[unroll]] for (uint i = 0; i < PART_M; ++i)
        [[unroll]] for (uint j = 0; j < PART_QUADS; ++j) sums[i][j] = vec4(0.0);
}

// Unrolled, Intel's compiler would load the operands of every k first.
void add_outer_products() {
    const uint a_pitch = TILE_M / 4 + 1, b_pitch = QUADS + 1;
    uint a_own = slice * a_pitch + worker_m, b_own = B_START + slice * b_pitch + worker_n;
    [[dont_unroll]] for (uint k = 0; k < STEP; k += SLICES) {
        vec4 b[PART_QUADS];
        [[unroll]] for (uint j = 0; j < PART_QUADS; ++j) b[j] = uintBitsToFloat(tile[b_own + j * WORKERS_N]);
        [[unroll]] for (uint four = 0; four < PART_M / 4; ++four) {
            const vec4 a = uintBitsToFloat(tile[a_own + four * WORKERS_M]);
            [[unroll]] for (uint i = 0; i < 4; ++i)
                [[unroll]] for (uint j = 0; j < PART_QUADS; ++j)
                    sums[4 * four + i][j] = fma(vec4(a[i]), b[j], sums[4 * four + i][j]);
        }
        a_own += SLICES * a_pitch;
        b_own += SLICES * b_pitch;
    }
}

void multiply_chunk(const uint chunk) {
    const uint a_own = worker_m * PITCH + chunk, b_own = B_START + worker_n * PITCH + chunk;
    vec4 a[PART_M];
    [[unroll]] for (uint i = 0; i < PART_M; ++i) a[i] = uintBitsToFloat(tile[a_own + i * WORKERS_M * PITCH]);
    [[unroll]] for (uint j = 0; j < PART_QUADS; ++j) {
        [[unroll]] for (uint column = 0; column < 4; ++column) {
            const vec4 b = uintBitsToFloat(tile[b_own + (column * QUADS + j * WORKERS_N) * PITCH]);
            [[unroll]] for (uint i = 0; i < PART_M; ++i) sums[i][j][column] = add_products(sums[i][j][column], a[i], b);
        }
    }
}

// A kernel that runs for microseconds waits for its own code, so this unrolls no more than about 256 multiplications.
void multiply_step() {
    if (OUTER) {
        add_outer_products();
        return;
    }
    const uint own_chunks = STEP_CHUNKS / SLICES, unroll = clamp(16 / (PART_M * PART_QUADS), 1, own_chunks);
    [[dont_unroll]] for (uint first = 0; first < own_chunks; first += unroll)
        [[unroll]] for (uint i = 0; i < unroll; ++i) multiply_chunk((first + i) * SLICES + slice);
}

void publish_sums(const uint pass) {
    const uint own = (slice * PASS_ROWS + worker_m) * SUM_PITCH + worker_n;
    [[unroll]] for (uint i = 0; i < PART_M; ++i) {
        if (i * PASSES / PART_M != pass) continue;
        [[unroll]] for (uint j = 0; j < PART_QUADS; ++j)
            tile[own + i * WORKERS_M % PASS_ROWS * SUM_PITCH + j * WORKERS_N] = floatBitsToUint(sums[i][j]);
    }
}
