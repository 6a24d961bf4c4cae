// matvec_packed.comp in integer dot products.

// The magnitude that a part's largest x gets. Three digits could hold more, but the rounding below cannot.
#define REACH (DIGITS == 2 ? 32512.0 : 4000000.0)

// Each value's digits as the signed bytes of a word, lowest first. Beside 1.5 * 2^23, floats are the integers.
uvec4 digits_of(const vec4 x, const float steps_per_unit) {
    const uvec4 rounded = floatBitsToUint(fma(x, vec4(steps_per_unit), vec4(12582912.0)));
    return rounded + (0x808080u - 0x4B400000u);
}

// One digit of four values.
uint digit(const uvec4 digits, const uint place) {
    const uvec4 bytes = digits >> (8 * place);
    const uint low = bitfieldInsert(bytes.x, bytes.y, 8, 8), high = bitfieldInsert(bytes.z, bytes.w, 8, 8);
    return bitfieldInsert(low, high, 16, 16) ^ 0x80808080u;
}

// Gives the step. It is not finite if any x of the part is not, and then neither is any result.
float stage_eight(const uint at, const vec4 first, const vec4 second, const vec2 summary) {
    const float peak = max(summary.x, 1e-30), steps_per_unit = REACH / peak;
    const uvec4 a = digits_of(first, steps_per_unit), b = digits_of(second, steps_per_unit);
    tile[at] = uvec4(digit(a, DIGITS - 1), digit(b, DIGITS - 1), digit(a, DIGITS - 2), digit(b, DIGITS - 2));
    if (DIGITS == 3) tile[at + 1].xy = uvec2(digit(a, 0), digit(b, 0));
    return (floatBitsToUint(summary.y) & 0x7FFFFFFFu) > 0x7F800000u ? summary.y : peak * (1.0 / REACH);
}

ivec4 add_digit(ivec4 totals, const uvec2 x, const uvec4 chunks[4], const uvec2 highs[4], const uint eight) {
    [[unroll]] for (uint four = 0; four < 2; ++four) {
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            const uint bytes = four_codes(chunks[i], highs[i], 2 * eight + four) ^ (CODE_BITS == 8 ? 0x80808080u : 0u);
            totals[i] += dotPacked4x8EXT(int(bytes), int(x[four]));
        }
    }
    return totals;
}

void multiply_part(const uint start, const uint part, const uvec4 chunks[4], const uvec2 highs[4]) {
    [[unroll]] for (uint row = 0; row < ROWS; ++row) {
        ivec4 top = ivec4(0), middle = ivec4(0), bottom = ivec4(0);
        [[unroll]] for (uint done = 0; done < PART_EIGHTS; ++done) {
            const uint eight = part * PART_EIGHTS + done, at = row * ROW_PITCH + start + eight * EIGHT_SLOTS;
            const uvec4 x = tile[at];
            top = add_digit(top, x.xy, chunks, highs, eight);
            middle = add_digit(middle, x.zw, chunks, highs, eight);
            if (DIGITS == 3) bottom = add_digit(bottom, tile[at + 1].xy, chunks, highs, eight);
        }
        vec4 steps = vec4((top << 8) + middle);
        if (DIGITS == 3) steps = fma(steps, vec4(256.0), vec4(bottom));
        const vec4 step = vec4(summaries[row].x);
        const int rest = (CODE_BITS == 8 ? 128 : 0) - int(BIAS);  // Bytes were multiplied as signed ones.
        products[row] = rest == 0 ? steps * step : fma(steps, step, vec4(summaries[row].y * float(rest)));
    }
}
