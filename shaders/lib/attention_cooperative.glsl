// The two products of attention.comp on cooperative matrices. Which invocation holds which element of a matrix is the
// driver's secret, so each product comes back through shared memory.

const uint SUBGROUPS = THREADS / SUBGROUP;
const uint PRODUCT_PITCH = (KEYS / 4 > VALUE_QUADS ? KEYS / 4 : VALUE_QUADS) | 1;
shared uvec4 product_tile[ROWS * PRODUCT_PITCH];

uint key_of_row(const uint row) { return row; }

uvec4 weight_chunk(const uint i) {
    uvec4 chunk;
    [[unroll]] for (uint j = 0; j < 4; ++j) chunk[j] = packHalf2x16(vec2(scores[i][2 * j], scores[i][2 * j + 1]));
    return chunk;
}

// product_tile = left * kv_tile. `b_start` is where the matrix at (k, n) lies in kv_tile.
#define MULTIPLY(left, left_pitch, columns, depth, b_start, b_pitch, b_layout)                              \
    [[unroll]] for (uint done = 0; done < ROWS / MATRIX_M * (columns / MATRIX_N); done += SUBGROUPS) {      \
        const uint part = done + gl_SubgroupID;                                                             \
        const uint m = part / (columns / MATRIX_N) * MATRIX_M, n = part % (columns / MATRIX_N) * MATRIX_N;  \
        if (m < ROWS) {                                                                                     \
            MatrixSum sum = MatrixSum(0.0);                                                                 \
            [[unroll]] for (uint k = 0; k < depth; k += MATRIX_K) {                                         \
                MatrixA a;                                                                                  \
                MatrixB b;                                                                                  \
                coopMatLoad(a, left, m * left_pitch + k / CHUNK, left_pitch, BY_ROW);                       \
                coopMatLoad(b, kv_tile, b_start, b_pitch, b_layout);                                        \
                sum = coopMatMulAdd(a, b, sum);                                                             \
            }                                                                                               \
            coopMatStore(sum, product_tile, m * PRODUCT_PITCH + n / 4, PRODUCT_PITCH, BY_ROW);              \
        }                                                                                                   \
    }                                                                                                       \
    barrier();

vec4 product_quad(const uint i, const uint quad) {
    return uintBitsToFloat(product_tile[OWN_ROW(i) * PRODUCT_PITCH + quad]);
}

void compute_scores() {
    MULTIPLY(q_tile, K_PITCH, KEYS, KEY_CHUNKS * CHUNK, n * K_PITCH + k / CHUNK, K_PITCH, BY_COLUMN)
    [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i)
        [[unroll]] for (uint j = 0; j < CHUNK; ++j) scores[i][j] = product_quad(i, OWN_LANE * 2 + j / 4)[j % 4];
}

void add_weighted_values() {
    MULTIPLY(weight_tile, WEIGHT_PITCH, VALUE_CHUNKS * CHUNK, KEYS, k * V_PITCH + n / CHUNK, V_PITCH, BY_ROW)
    [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i)
        [[unroll]] for (uint j = 0; j < OWN_QUADS; ++j)
            if (OWN_LANE + j * LANES < VALUE_QUADS) results[i][j] += product_quad(i, OWN_LANE + j * LANES);
}
