// What the tiled kernels share. Their tiles lie in shared memory as rows of 16-byte chunks: four floats, or with
// COOPERATIVE eight halves. Rows are an odd number of chunks apart, which keeps neighbours off each other's banks.

#ifdef COOPERATIVE
const uint CHUNK = 8;
layout(constant_id = 40) const uint MATRIX_M = 16;
layout(constant_id = 41) const uint MATRIX_N = 16;
layout(constant_id = 42) const uint MATRIX_K = 16;
layout(constant_id = 43) const uint SUBGROUP = 32;
#define MatrixA coopmat<float16_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_K, gl_MatrixUseA>
#define MatrixB coopmat<float16_t, gl_ScopeSubgroup, MATRIX_K, MATRIX_N, gl_MatrixUseB>
#define MatrixSum coopmat<float, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
#define BY_ROW gl_CooperativeMatrixLayoutRowMajor
#define BY_COLUMN gl_CooperativeMatrixLayoutColumnMajor
#else
const uint CHUNK = 4;
#endif

// A read hook that cannot give a whole chunk gives one element, in the low bits of .x. This adds it to a chunk.
uvec4 with_element(const uvec4 chunk, const uint position, const uint element) {
    const uint word = position * 4 / CHUNK, shift = position * 4 % CHUNK * 4;
    return chunk | mix(uvec4(0), uvec4(element << shift), equal(uvec4(0, 1, 2, 3), uvec4(word)));
}

// Defines `name(index, left)`: the chunk at `index` of a row that has `left` elements from there on, padded with zeros.
#define CHUNK_READER(name, hook, whole)                                           \
    uvec4 name(const uint index, const int left) {                                \
        uvec4 chunk = uvec4(0);                                                   \
        if (whole) {                                                              \
            if (left > 0) chunk = hook(index);                                    \
        } else {                                                                  \
            [[unroll]] for (int i = 0; i < CHUNK; ++i)                            \
                if (i < left) chunk = with_element(chunk, i, hook(index + i).x);  \
        }                                                                         \
        return chunk;                                                             \
    }

float add_products(const float sum, const vec4 a, const vec4 b) {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}
