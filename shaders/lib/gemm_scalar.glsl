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

void multiply_step() {
    const uint a_own = worker_m * PITCH + slice, b_own = B_START + worker_n * PITCH + slice;
    [[unroll]] for (uint chunk = 0; chunk < STEP_CHUNKS; chunk += SLICES) {
        vec4 a[PART_M];
        [[unroll]] for (uint i = 0; i < PART_M; ++i) a[i] = uintBitsToFloat(tile[a_own + i * WORKERS_M * PITCH + chunk]);
        [[unroll]] for (uint j = 0; j < PART_QUADS; ++j) {
            [[unroll]] for (uint column = 0; column < 4; ++column) {
                const vec4 b = uintBitsToFloat(tile[b_own + (column * QUADS + j * WORKERS_N) * PITCH + chunk]);
                [[unroll]] for (uint i = 0; i < PART_M; ++i)
                    sums[i][j][column] = add_products(sums[i][j][column], a[i], b);
            }
        }
    }
}

void publish_sums(const uint pass) {
    const uint own = (slice * PASS_ROWS + worker_m) * SUM_PITCH + worker_n;
    [[unroll]] for (uint i = 0; i < PART_M; ++i) {
        if (i * PASSES / PART_M != pass) continue;
        [[unroll]] for (uint j = 0; j < PART_QUADS; ++j)
            tile[own + i * WORKERS_M % PASS_ROWS * SUM_PITCH + j * WORKERS_N] = floatBitsToUint(sums[i][j]);
    }
}
