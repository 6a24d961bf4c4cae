// The walk along k of gemm.comp with STREAMS, in which B goes from memory straight into each subgroup's registers. Shared
// memory then has room for two steps of A, so a step needs one barrier. The depth must be EVEN.
//
// The invocations that share a column each load one chunk of a *stretch* of it, which is enough for several matrices.
// That deals out k in another order than theirs. Any order will do, so long as A is published in the same.

const uint EARLY = 1, LATE = 2;  // STREAMS: whether the next step's A is published before this one's products, or after.

// Of a subgroup in a step, and of an invocation in a matrix. No array may be empty, even where it goes unused.
const uint STRETCHES = STREAMS != 0 ? STEP_CHUNKS / LINE_LANES / SLICES : 1, COLUMNS = STREAMS != 0 ? HELD_LINES : 1;
const uint STRETCH_MATRICES = CHUNK / LINE_PART, BUFFER_CHUNKS = TILE_M * PITCH;

uint column_start[PART_N][COLUMNS];
uvec4 streamed[STRETCHES][PART_N][COLUMNS];

void stream(const uint stretch, const uint j, const uint first_k) {
    const uint k = first_k + (stretch * SLICES + slice) * LINE_LANES * CHUNK;
    EACH(held, COLUMNS) streamed[stretch][j][held] = weight_chunk(column_start[j][held] + k, int(CHUNK));
}

MatrixB streamed_matrix(const uint stretch, const uint j, const uint matrix) {
    MatrixB b;
    EACH(e, ELEMENTS) {
        const uint at = matrix * LINE_PART + e % LINE_PART;
        b[e] = unpackFloat2x16(streamed[stretch][j][HELD(e)][at / 2])[at % 2];
    }
    return b;
}

void publish_dealt(const uint start) {
    const uint chunk = THREAD % STEP_CHUNKS, lane = chunk % LINE_LANES;
    EACH(i, A_LOADS) EACH(run, CHUNK / RUN) {
        const uint line = THREAD / STEP_CHUNKS + i * LOAD_ROWS, at = place_in_line(lane, run * RUN);
        const uint to = start + line * PITCH + chunk - lane + at / CHUNK, word = at % CHUNK / 2;
        if (!loads_row(i, TILE_M)) continue;
        if (RUN == 2) {
            tile[to][word] = a_ahead[i][run % 4];
        } else {
            atomicAnd(tile[to][word], 0xFFFF0000u >> at % 2 * 16);
            atomicOr(tile[to][word], bitfieldExtract(a_ahead[i][run / 2], int(run % 2 * 16), 16) << at % 2 * 16);
        }
    }
}

// Its registers are filled for the step at `next_k` as soon as they are free.
void multiply_stretch(const uint start, const uint stretch, const uint next_k) {
    const uint own = start + worker_m * MATRIX_M * PITCH + (stretch * SLICES + slice) * LINE_LANES;
    EACH(matrix, STRETCH_MATRICES) {
        MatrixA a[PART_M];
        EACH(i, PART_M) coopMatLoad(a[i], tile, own + i * BAND_M * PITCH + matrix * MATRIX_CHUNKS, PITCH, BY_ROW);
        EACH(j, PART_N) {
            const MatrixB b = streamed_matrix(stretch, j, matrix);
            EACH(i, PART_M) sums[i][j] = coopMatMulAdd(a[i], b, sums[i][j]);
            if (matrix == STRETCH_MATRICES - 1) stream(stretch, j, next_k);
        }
    }
}

// Past the end it fetches the last step again, since a branch around the loads would cost more.
void walk_streaming(const uint batch, const uint first_n, const uint begin, const uint end) {
    EACH(j, PART_N) EACH(held, COLUMNS) {
        const uint n = min(first_n + j * BAND_N + worker_n * MATRIX_N + line_of(held), columns() - 1);
        column_start[j][held] = (batch * columns() + n) * b_pitch() + LANE % LINE_LANES * CHUNK;
    }
    const uint last = end - STEP;
    fetch(begin, end);
    EACH(stretch, STRETCHES) EACH(j, PART_N) stream(stretch, j, begin);
    publish_dealt(0);
    if (STREAMS == EARLY) fetch(min(begin + STEP, last), end);
    uint start = 0;
    [[dont_unroll]] for (uint k = begin; k < end; k += STEP) {
        barrier();
        if (STREAMS == EARLY) publish_dealt(BUFFER_CHUNKS - start);
        fetch(min(k + (STREAMS == EARLY ? 2 : 1) * STEP, last), end);
        EACH(stretch, STRETCHES) multiply_stretch(start, stretch, min(k + STEP, last));
        if (STREAMS == LATE) publish_dealt(BUFFER_CHUNKS - start);
        start = BUFFER_CHUNKS - start;
    }
    barrier();
}
