// Loads and stores of every type through whole 32-bit words, so that no device needs 8- or 16-bit storage.
// Addresses are aligned to 16 bytes, and offsets count elements.

layout(buffer_reference, buffer_reference_align = 4) readonly restrict buffer Words { uint at[]; };
layout(buffer_reference, buffer_reference_align = 8) readonly restrict buffer Pairs { uvec2 at[]; };
layout(buffer_reference, buffer_reference_align = 16) readonly restrict buffer Quads { uvec4 at[]; };
layout(buffer_reference, buffer_reference_align = 4) buffer WordsOut { uint at[]; };
layout(buffer_reference, buffer_reference_align = 8) buffer PairsOut { uvec2 at[]; };
layout(buffer_reference, buffer_reference_align = 16) buffer QuadsOut { uvec4 at[]; };

// The offset of a store whose index was out of range.
const uint NOWHERE = 0xFFFFFFFFu;

// Nothing protects a device address, so every index that comes from data passes through here. The host reads `flag`.
bool index_is_valid(const uvec2 index, const uint size, const uvec2 flag, const uint code) {
    const bool valid = index.y == 0 && index.x < size;
    if (!valid) WordsOut(flag).at[0] = code;
    return valid;
}
uint load_offset(const bool valid, const uvec2 index, const uint stride, const uint offset) {
    return offset + (valid ? index.x : 0) * stride;
}
uint store_offset(const bool valid, const uvec2 index, const uint stride, const uint offset) {
    return valid ? offset + index.x * stride : NOWHERE;
}

// Drivers choose their own rounding to half precision, and need not keep an infinity or a NaN in packing one.
// So values are rounded (to nearest even) and packed by their bits.
float narrow_float16(const float x) {
    const uint bits = floatBitsToUint(x), magnitude = bits & 0x7FFFFFFFu;
    uint rounded = (magnitude + 0xFFFu + ((magnitude >> 13) & 1u)) & ~0x1FFFu;
    if (magnitude < 0x38800000u) rounded = floatBitsToUint(roundEven(abs(x) * 16777216.0) * (1.0 / 16777216.0));
    if (rounded > 0x477FE000u) rounded = magnitude > 0x7F800000u ? 0x7FC00000u : 0x7F800000u;
    return uintBitsToFloat(rounded | (bits & 0x80000000u));
}
float narrow_bfloat16(const float x) {
    const uint bits = floatBitsToUint(x);
    if ((bits & 0x7FFFFFFFu) > 0x7F800000u) return uintBitsToFloat(0x7FC00000u);
    return uintBitsToFloat((bits + 0x7FFFu + ((bits >> 16) & 1u)) & 0xFFFF0000u);
}
int narrow_uint8(const int x) { return x & 0xFF; }
int narrow_int8(const int x) { return bitfieldExtract(x, 0, 8); }
int narrow_int16(const int x) { return bitfieldExtract(x, 0, 16); }

uint half_bits(const float x) {
    const uint bits = floatBitsToUint(x), magnitude = bits & 0x7FFFFFFFu;
    uint rounded = min((magnitude - 0x38000000u + 0xFFFu + ((magnitude >> 13) & 1u)) >> 13, 0x7C00u);
    if (magnitude < 0x38800000u) rounded = uint(roundEven(abs(x) * 16777216.0));
    return (magnitude > 0x7F800000u ? 0x7E00u : rounded) | (bits >> 16 & 0x8000u);
}
uint pack_float16(const float x, const float y) { return half_bits(x) | half_bits(y) << 16; }
uint pack_bfloat16(const float x, const float y) {
    return floatBitsToUint(narrow_bfloat16(x)) >> 16 | floatBitsToUint(narrow_bfloat16(y));
}
vec4 unpack_float16(const uvec2 words) { return vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y)); }
// The half in the low bits of a word. A driver may flush subnormal halves, which costs a weight little, but a scale that
// small stands for up to 127 times as much. Beside 0.5, float32 has their spacing, so a subtraction decodes them.
float unpack_scale(const uint word) {
    precise float small = uintBitsToFloat(0x3F000000u | (word & 0x3FFu)) - 0.5;
    const float subnormal = uintBitsToFloat(floatBitsToUint(small) | (word << 16 & 0x80000000u));
    return mix(unpackHalf2x16(word).x, subnormal, (word & 0x7C00u) == 0);  // A branch would wait for the load early.
}
vec4 unpack_bfloat16(const uvec2 words) {
    return uintBitsToFloat(uvec4(words.x << 16, words.x & 0xFFFF0000u, words.y << 16, words.y & 0xFFFF0000u));
}
// Four quantized values from the low bits of a word. A code that is left in a mantissa, under the exponent that makes
// its lowest bit worth 1, needs no conversion and mostly no shift.
vec4 unpack_codes(const uint word, const uint bits) {
    const uvec4 places = uvec4(0, bits, 2 * bits, 3 * bits) % 16u, exponents = (150u - places) << 23;
    const uvec4 codes = uvec4(uvec2(word), uvec2(bits == 8 ? word >> 16 : word)) & (uvec4((1u << bits) - 1u) << places);
    const vec4 bias = uintBitsToFloat(exponents | (uvec4(1u << (bits - 1u)) << places));
    precise vec4 values = uintBitsToFloat(codes | exponents) - bias;
    return values;
}

// The element is in the low bits of the result, with its neighbours above it.
uint load_bits(const uvec2 address, const uint offset, const uint bits) {
    const uint per_word = 32 / bits;
    return Words(address).at[offset / per_word] >> (offset % per_word * bits);
}

float load_float32(const uvec2 address, const uint offset) { return uintBitsToFloat(Words(address).at[offset]); }
float load_float16(const uvec2 address, const uint offset) { return unpack_scale(load_bits(address, offset, 16)); }
float load_bfloat16(const uvec2 address, const uint offset) {
    return uintBitsToFloat(load_bits(address, offset, 16) << 16);
}
float load_codes4(const uvec2 address, const uint offset) { return unpack_codes(load_bits(address, offset, 4), 4).x; }
float load_codes8(const uvec2 address, const uint offset) { return unpack_codes(load_bits(address, offset, 8), 8).x; }
uvec2 load_int64(const uvec2 address, const uint offset) { return Pairs(address).at[offset]; }
int load_int32(const uvec2 address, const uint offset) { return int(Words(address).at[offset]); }
int load_int16(const uvec2 address, const uint offset) { return narrow_int16(int(load_bits(address, offset, 16))); }
int load_int8(const uvec2 address, const uint offset) { return narrow_int8(int(load_bits(address, offset, 8))); }
int load_uint8(const uvec2 address, const uint offset) { return narrow_uint8(int(load_bits(address, offset, 8))); }
bool load_bool(const uvec2 address, const uint offset) { return load_uint8(address, offset) != 0; }

// A chunk is 16 bytes as they lie in memory: the widest load that there is.
uvec4 load_chunk(const uvec2 address, const uint offset, const uint elements) {
    return Quads(address).at[offset / elements];
}
uvec4 chunk_of_floats(const float x, const float y, const float z, const float w) {
    return floatBitsToUint(vec4(x, y, z, w));
}
uvec4 chunk_of_words(const uint x, const uint y, const uint z, const uint w) { return uvec4(x, y, z, w); }

vec4 load4_float32(const uvec2 address, const uint offset) { return uintBitsToFloat(load_chunk(address, offset, 4)); }
vec4 load4_float16(const uvec2 address, const uint offset) { return unpack_float16(Pairs(address).at[offset / 4]); }
vec4 load4_bfloat16(const uvec2 address, const uint offset) { return unpack_bfloat16(Pairs(address).at[offset / 4]); }
vec4 load4_codes4(const uvec2 address, const uint offset) { return unpack_codes(load_bits(address, offset, 4), 4); }
vec4 load4_codes8(const uvec2 address, const uint offset) { return unpack_codes(load_bits(address, offset, 8), 8); }

// Other invocations may be storing the rest of the word.
void store_bits(const uvec2 address, const uint offset, const uint value, const uint bits) {
    if (offset == NOWHERE) return;
    const uint per_word = 32 / bits, shift = offset % per_word * bits, mask = ((1u << bits) - 1u) << shift;
    atomicAnd(WordsOut(address).at[offset / per_word], ~mask);
    atomicOr(WordsOut(address).at[offset / per_word], (value << shift) & mask);
}

void store_int32(const uvec2 address, const uint offset, const int x) {
    if (offset != NOWHERE) WordsOut(address).at[offset] = uint(x);
}
void store_int64(const uvec2 address, const uint offset, const uvec2 x) {
    if (offset != NOWHERE) PairsOut(address).at[offset] = x;
}
void store_float32(const uvec2 address, const uint offset, const float x) {
    store_int32(address, offset, floatBitsToInt(x));
}
void store_float16(const uvec2 address, const uint offset, const float x) {
    store_bits(address, offset, pack_float16(x, 0.0), 16);
}
void store_bfloat16(const uvec2 address, const uint offset, const float x) {
    store_bits(address, offset, pack_bfloat16(x, 0.0), 16);
}
void store_int16(const uvec2 address, const uint offset, const int x) { store_bits(address, offset, uint(x), 16); }
void store_int8(const uvec2 address, const uint offset, const int x) { store_bits(address, offset, uint(x), 8); }
void store_uint8(const uvec2 address, const uint offset, const int x) { store_int8(address, offset, x); }
void store_bool(const uvec2 address, const uint offset, const bool x) { store_int8(address, offset, int(x)); }

#define STORE4(name, type) \
    void name(const uvec2 address, const uint offset, const type x, const type y, const type z, const type w)
#define UNLESS_NOWHERE(Block) if (offset != NOWHERE) Block(address).at[offset / 4]

STORE4(store4_float32, float) { UNLESS_NOWHERE(QuadsOut) = chunk_of_floats(x, y, z, w); }
STORE4(store4_float16, float) { UNLESS_NOWHERE(PairsOut) = uvec2(pack_float16(x, y), pack_float16(z, w)); }
// For a driver whose own packing is known to be that of IEEE 754.
STORE4(store4_native_float16, float) { UNLESS_NOWHERE(PairsOut) = uvec2(packHalf2x16(vec2(x, y)), packHalf2x16(vec2(z, w))); }
STORE4(store4_bfloat16, float) { UNLESS_NOWHERE(PairsOut) = uvec2(pack_bfloat16(x, y), pack_bfloat16(z, w)); }
STORE4(store4_int32, int) { UNLESS_NOWHERE(QuadsOut) = uvec4(x, y, z, w); }
STORE4(store4_int16, int) { UNLESS_NOWHERE(PairsOut) = uvec2(x & 0xFFFF | y << 16, z & 0xFFFF | w << 16); }
STORE4(store4_int8, int) { UNLESS_NOWHERE(WordsOut) = uint(x & 0xFF | (y & 0xFF) << 8 | (z & 0xFF) << 16 | w << 24); }
STORE4(store4_uint8, int) { store4_int8(address, offset, x, y, z, w); }
STORE4(store4_bool, bool) { store4_int8(address, offset, int(x), int(y), int(z), int(w)); }

// For a scatter that combines, which reads what it has stored.
int reload_int32(const uvec2 address, const uint offset) {
    return offset == NOWHERE ? 0 : int(WordsOut(address).at[offset]);
}
float reload_float32(const uvec2 address, const uint offset) { return intBitsToFloat(reload_int32(address, offset)); }
uvec2 reload_int64(const uvec2 address, const uint offset) {
    return offset == NOWHERE ? uvec2(0) : PairsOut(address).at[offset];
}
