// matvec_packed.comp in floats: for each weight, a byte's conversion and a multiply-add.

float stage_eight(const uint at, const vec4 first, const vec4 second, const vec2 summary) {
    tile[at] = floatBitsToUint(first);
    tile[at + 1] = floatBitsToUint(second);
    return 0.0;
}

// Rows are the inner loop, or a compiler would keep a whole chunk's floats for the next row.
void multiply_part(const uint start, const uint part, const uvec4 chunks[4], const uvec2 highs[4]) {
    [[unroll]] for (uint row = 0; row < ROWS; ++row)
        products[row] = vec4(BIAS == 0 ? 0.0 : summaries[row].y * -float(BIAS));
    [[unroll]] for (uint done = 0; done < PART / 4; ++done) {
        const uint four = part * PART / 4 + done;
        vec4 x[ROWS];
        [[unroll]] for (uint row = 0; row < ROWS; ++row) x[row] = uintBitsToFloat(tile[row * ROW_PITCH + start + four]);
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            const uint bytes = four_codes(chunks[i], highs[i], four);
            [[unroll]] for (uint byte = 0; byte < 4; ++byte) {
                const float code = float(bitfieldExtract(bytes, int(8 * byte), 8));
                [[unroll]] for (uint row = 0; row < ROWS; ++row)
                    products[row][i] = fma(code, x[row][byte], products[row][i]);
            }
        }
    }
}
