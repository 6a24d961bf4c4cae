// The inner product of gemm.comp in registers. A worker has PART_M rows and PART_QUADS runs of four columns.

#define WORKER THREAD
const uint PART_M = TILE_M / WORKERS_M, PART_QUADS = QUADS / WORKERS_N;

vec4 sums[PART_M][PART_QUADS];

// B's rows are shuffled in shared memory, so that neighbouring workers read neighbouring rows yet own whole quads.
uint column_of_row(const uint row) { return row % QUADS * 4 + row / QUADS; }

void clear_sums() {
    [[unroll]] for (uint i = 0; i < PART_M; ++i)
        [[unroll]] for (uint j = 0; j < PART_QUADS; ++j) sums[i][j] = vec4(0.0);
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
