// The inner product of gemm.comp on cooperative matrices. A worker has PART_M by PART_N of them.

layout(constant_id = 17) const bool LEAN = false;  // For GPUs with few registers.

#define WORKER gl_SubgroupID
const uint BAND_M = WORKERS_M * MATRIX_M, BAND_N = WORKERS_N * MATRIX_N;
const uint PART_M = TILE_M / BAND_M, PART_N = TILE_N / BAND_N, MATRIX_CHUNKS = MATRIX_K / CHUNK;

MatrixSum sums[PART_M][PART_N];

uint row_of_line(const uint line) { return line; }
uint column_of_line(const uint line) { return line; }
uint line_of_column(const uint column) { return column; }
void put(const uint start, const uint lines, const uint i, const uvec4 chunk) { put_whole(start, i, chunk); }

void clear_sums() {
    [[unroll]] for (uint i = 0; i < PART_M; ++i)
        [[unroll]] for (uint j = 0; j < PART_N; ++j) sums[i][j] = MatrixSum(0.0);
}

void multiply_chunks(const uint chunk) {
    const uint a_own = worker_m * MATRIX_M * PITCH + slice * MATRIX_CHUNKS;
    const uint b_own = B_START + worker_n * MATRIX_N * PITCH + slice * MATRIX_CHUNKS;
    MatrixA a[PART_M];
    [[unroll]] for (uint i = 0; i < PART_M; ++i)
        coopMatLoad(a[i], tile, a_own + i * BAND_M * PITCH + chunk, PITCH, BY_ROW);
    [[unroll]] for (uint j = 0; j < PART_N; ++j) {
        MatrixB b;
        coopMatLoad(b, tile, b_own + j * BAND_N * PITCH + chunk, PITCH, BY_COLUMN);
        [[unroll]] for (uint i = 0; i < PART_M; ++i) sums[i][j] = coopMatMulAdd(a[i], b, sums[i][j]);
    }
}

void multiply_step() {
    const uint stride = SLICES * MATRIX_CHUNKS;
    if (LEAN) {
        [[dont_unroll]] for (uint chunk = 0; chunk < STEP_CHUNKS; chunk += stride) multiply_chunks(chunk);
    } else {
        [[unroll]] for (uint chunk = 0; chunk < STEP_CHUNKS; chunk += stride) multiply_chunks(chunk);
    }
}

void publish_sums(const uint pass) {
    const uint own = (slice * PASS_ROWS + worker_m * MATRIX_M) * SUM_PITCH + worker_n * MATRIX_N / 4;
    [[unroll]] for (uint i = 0; i < PART_M; ++i) {
        if (i * PASSES / PART_M != pass) continue;
        [[unroll]] for (uint j = 0; j < PART_N; ++j)
            coopMatStore(sums[i][j], tile, own + i * BAND_M % PASS_ROWS * SUM_PITCH + j * BAND_N / 4, SUM_PITCH, BY_ROW);
    }
}
