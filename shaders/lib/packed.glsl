// Quantized weights [N, K], as `devfw.ir.ops.dequantize` describes them.
//
// Scales and offsets lie as [N / 4, groups, 4], so that one load serves four columns. Where they are CODED, each is a
// byte that counts the steps of its block of groups, and the steps are floats that lie in the same way.

const uint ABSENT = 0, SINGLES = 1, HALVES = 2, CODED = 3;
layout(constant_id = 50) const uint CODE_BITS = 0;  // 0 if the weights are not packed.
layout(constant_id = 51) const uint SCALES = SINGLES;
layout(constant_id = 52) const uint OFFSETS = ABSENT;
layout(constant_id = 53) const uint GROUP = 32;
layout(constant_id = 54) const uint BLOCK = 1;
const uint HIGH_BITS = CODE_BITS % 4, MIDDLE = (1u << CODE_BITS) / 2, BIAS = OFFSETS == ABSENT ? MIDDLE : 0;

ADDRESS(codes)
ADDRESS(high_bits)
ADDRESS(scales)
ADDRESS(scales_steps)
ADDRESS(offsets)
ADDRESS(offsets_steps)
SIZE(groups)

uint group_of(const uint column, const uint k) { return column / 4 * groups() + k / GROUP; }

// The even or the odd codes among a word's eight, as four bytes. Their fields are the lowest of each byte of `high`.
uint spread_codes(const uint word, const uint high, const uint odd) {
    const uint fields = (high >> (odd * HIGH_BITS)) << 4 & ((1u << HIGH_BITS) - 1u) * 0x10101010u;
    return word >> (odd * 4) & 0x0F0F0F0Fu | fields;
}

// What follows is fetched as whole words, and unpacked only once it has had time to arrive.

struct FourNumbers { uvec4 words; vec4 steps; };

FourNumbers fetch_four(const uint form, const uvec2 address, const uvec2 steps, const uint at) {
    FourNumbers four = FourNumbers(uvec4(0), vec4(0.0));
    if (form == SINGLES) four.words = Quads(address).at[at];
    if (form == HALVES) four.words.xy = Pairs(address).at[at];
    if (form == CODED) {
        four.words.x = Words(address).at[at];
        four.steps = uintBitsToFloat(Quads(steps).at[at / BLOCK]);
    }
    return four;
}

vec4 unpack_four(const uint form, const FourNumbers four) {
    const uvec4 words = four.words;
    if (form == CODED) return vec4(ivec4(uvec4(words.x ^ 0x80808080u) << uvec4(24, 16, 8, 0)) >> 24) * four.steps;
    if (form != HALVES) return uintBitsToFloat(words);
    return vec4(unpack_scale(words.x), unpack_scale(words.x >> 16), unpack_scale(words.y), unpack_scale(words.y >> 16));
}

uvec2 fetch_one(const uint form, const uvec2 address, const uvec2 steps, const uint at, const uint column) {
    if (form == ABSENT) return uvec2(0);
    const uint word = Words(address).at[(at * 4 + column % 4) >> (form - SINGLES)];
    return uvec2(word, form == CODED ? Words(steps).at[at / BLOCK * 4 + column % 4] : 0);
}

float unpack_one(const uint form, const uvec2 one, const uint column) {
    if (form == CODED) return unpack_codes(one.x >> (column % 4 * 8), 8).x * uintBitsToFloat(one.y);
    return form == HALVES ? unpack_scale(one.x >> (column % 2 * 16)) : uintBitsToFloat(one.x);
}

// Four or eight weights of one group, from a multiple of their count on.
struct Run { uvec2 words, scale, offset; };
const Run NO_RUN = Run(uvec2(0), uvec2(0), uvec2(0));

Run fetch_run(const uint column, const uint k, const uint count) {
    const uint index = column * groups() * GROUP + k, at = group_of(column, k);
    uvec2 words = uvec2(0);
    if (CODE_BITS == 8 && count == 8) words = Pairs(codes()).at[index / 8];
    else words.x = Words(codes()).at[index / (CODE_BITS == 8 ? 4 : 8)];
    if (HIGH_BITS != 0) words.y = Words(high_bits()).at[index >> (6 - HIGH_BITS)];
    const uvec2 scale = fetch_one(SCALES, scales(), scales_steps(), at, column);
    return Run(words, scale, fetch_one(OFFSETS, offsets(), offsets_steps(), at, column));
}

// The run as 16 bytes: four floats, or eight halves.
uvec4 unpack_run(const Run run, const uint column, const uint k, const uint count) {
    const uint skipped = count == 8 || CODE_BITS == 8 ? 0 : (column * groups() * GROUP + k) % 8 * 4;
    const uint word = run.words.x >> skipped;
    vec4 first, second;
    if (HIGH_BITS == 0) {
        first = unpack_codes(word, CODE_BITS);
        second = unpack_codes(CODE_BITS == 4 ? word >> 16 : run.words.y, CODE_BITS);
    } else {
        const uint high = run.words.y >> (skipped + k / 8 * 2 * HIGH_BITS % 8);
        const uint to_bytes = (128u - MIDDLE) * 0x01010101u;
        const vec4 even = unpack_codes(spread_codes(word, high, 0) + to_bytes, 8);
        const vec4 odd = unpack_codes(spread_codes(word, high, 1) + to_bytes, 8);
        first = vec4(even.x, odd.x, even.y, odd.y);
        second = vec4(even.z, odd.z, even.w, odd.w);
    }
    const float scale = unpack_one(SCALES, run.scale, column);
    const float offset = fma(float(MIDDLE), scale, unpack_one(OFFSETS, run.offset, column));  // Of centred codes.
    first = OFFSETS == ABSENT ? first * scale : fma(first, vec4(scale), vec4(offset));
    if (count == 4) return floatBitsToUint(first);
    second = OFFSETS == ABSENT ? second * scale : fma(second, vec4(scale), vec4(offset));
    return uvec4(packHalf2x16(first.xy), packHalf2x16(first.zw), packHalf2x16(second.xy), packHalf2x16(second.zw));
}
