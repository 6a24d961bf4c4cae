// The IR's pointwise ops on float32. GLSL's own functions are undefined or inexact on much of their range, so most are
// rebuilt here. Special values are tested by their bits, which no optimizer may assume away.

#define INFINITY uintBitsToFloat(0x7F800000u)
#define NAN uintBitsToFloat(0x7FC00000u)
const float PI = 3.14159265358979;

uint magnitude_bits(const float a) { return floatBitsToUint(a) & 0x7FFFFFFFu; }
bool is_finite(const float a) { return magnitude_bits(a) < 0x7F800000u; }
bool has_sign(const float a) { return floatBitsToInt(a) < 0; }
float with_sign(const float size, const float from) {
    return uintBitsToFloat(magnitude_bits(size) | (floatBitsToUint(from) & 0x80000000u));
}

UNARY(float, literal_float32, uint) { return uintBitsToFloat(a); }
UNARY(bool, isnan_float32, float) { return magnitude_bits(a) > 0x7F800000u; }
UNARY(float, neg_float32, float) { return -a; }
UNARY(float, abs_float32, float) { return abs(a); }
UNARY(float, floor_float32, float) { return floor(a); }
UNARY(float, round_float32, float) { return roundEven(a); }
UNARY(float, trunc_float32, float) { return trunc(a); }
// Vulkan leaves `exp` to the driver wherever its argument or its result is not finite. The first is for a <= 0.
float exp_below_one(const float a) { return isnan_float32(a) ? a : a < -104.0 ? 0.0 : exp(a); }
UNARY(float, exp_float32, float) { return a > 88.72283 ? INFINITY : exp_below_one(a); }
UNARY(float, sqrt_float32, float) { return a < 0.0 ? NAN : sqrt(a); }
BINARY(float, add_float32, float) { return a + b; }
BINARY(float, sub_float32, float) { return a - b; }
BINARY(float, mul_float32, float) { return a * b; }
BINARY(bool, eq_float32, float) { return a == b && !isnan_float32(a); }
BINARY(bool, lt_float32, float) { return a < b; }
BINARY(bool, le_float32, float) { return a <= b; }
BINARY(float, maximum_float32, float) { return isnan_float32(a) ? a : isnan_float32(b) ? b : max(a, b); }
BINARY(float, minimum_float32, float) { return isnan_float32(a) ? a : isnan_float32(b) ? b : min(a, b); }
float where_float32(const bool condition, const float a, const float b) { return condition ? a : b; }

// The upper 12 bits of a mantissa. Products of such halves are exact, which `fma` is not on every GPU.
float upper_half(const float x) { return uintBitsToFloat(floatBitsToUint(x) & 0xFFFFF000u); }

// GPUs multiply by a reciprocal, which may put 6 / 3 below 2 and spoil a floor. One Newton step mends that.
BINARY(float, div_float32, float) {
    const float scale = abs(b) > 1e30 ? 0.25 : 1.0;  // The reciprocal of the largest floats is denormal.
    precise float top = a * scale, bottom = b * scale, rough = top / bottom;
    const float r = upper_half(rough), s = upper_half(bottom);
    precise float error = top - r * s - r * (bottom - s) - (rough - r) * s - (rough - r) * (bottom - s);
    precise float mended = rough + error / bottom;
    // Below those sizes a part of the error may be flushed to zero.
    return is_finite(mended) && min(min(abs(top), abs(bottom)), abs(rough)) > 1e-30 ? mended : rough;
}

// Exact, by long division of the mantissas.
BINARY(float, rem_float32, float) {
    const uint top = magnitude_bits(a), bottom = magnitude_bits(b);
    if (!is_finite(a) || isnan_float32(b) || bottom < 0x00800000u) return NAN;
    if (top < bottom) return a;
    const uint divisor = (bottom & 0x7FFFFFu) | 0x800000u;
    uint rest = ((top & 0x7FFFFFu) | 0x800000u) % divisor;
    for (int shift = int(top >> 23) - int(bottom >> 23); shift > 0; shift -= 8) rest = (rest << min(shift, 8)) % divisor;
    return with_sign(float(rest) * (1.0 / 8388608.0) * uintBitsToFloat(bottom & 0x7F800000u), a);
}

UNARY(float, expm1_float32, float) {
    const float tail = 1.0 / 24 + a * (1.0 / 120 + a * (1.0 / 720 + a * (1.0 / 5040 + a * (1.0 / 40320))));
    return abs(a) < 0.5 ? a * (1.0 + a * (0.5 + a * (1.0 / 6 + a * tail))) : exp_float32(a) - 1.0;
}

// log(1 + a) for |a| < 0.5, as 2 atanh(a / (2 + a)). The built-in promises only an absolute error there.
float log_near_one(const float a) {
    const float z = a / (2.0 + a), s = z * z;
    return 2.0 * z * (1.0 + s * (1.0 / 3 + s * (1.0 / 5 + s * (1.0 / 7 + s * (1.0 / 9 + s * (1.0 / 11 + s / 13))))));
}
UNARY(float, log_float32, float) {
    if (a == 0.0) return -INFINITY;
    if (a < 0.0) return NAN;
    return !is_finite(a) ? a : abs(a - 1.0) < 0.5 ? log_near_one(a - 1.0) : log(a);
}
UNARY(float, log1p_float32, float) { return abs(a) < 0.5 ? log_near_one(a) : log_float32(1.0 + a); }

UNARY(float, tanh_float32, float) {
    const float grown = expm1_float32(2.0 * min(abs(a), 15.0));
    return isnan_float32(a) ? a : with_sign(abs(a) > 9.1 ? 1.0 : grown / (grown + 2.0), a);
}

// Least-squares fits at Chebyshev points: erf(x) / x in x^2 below 1, and log(erfc(x)) from 1 to 4.
UNARY(float, erf_float32, float) {
    const float s = a * a, t = min(abs(a), 4.0) - 1.0;
    const float small = 1.12837917 + s * (-0.376126269 + s * (0.112835975 + s * (-0.0268543288
        + s * (0.00518931194 + s * (-0.0008018855 + s * 7.88249712e-05)))));
    const float large = -1.84960584 + t * (-2.63895366 + t * (-0.843202937 + t * (-0.0413141003
        + t * (0.00973539979 + t * (-0.00181093259 + t * (0.000224406302 + t * -1.33093904e-05))))));
    return s >= 1.0 ? with_sign(1.0 - exp(large), a) : a * small;
}

// The next two are most of the work of an activation. A sum with 1 needs only an absolute error, here 2e-7, so one fit
// serves: of log2(erfc(x)) up to 4.
UNARY(float, one_plus_erf, float) {
    const float t = min(abs(a), 4.0);
    const float tail = 0.0294526513 + t * (-0.00230237499 + t * (-0.00046150842 + t * 0.000100209663));
    precise float size = 1.0 - exp2(t * (-1.62791373 + t * (-0.918328631 + t * (-0.148963734 + t * tail))));
    return isnan_float32(a) ? a : 1.0 + with_sign(size, a);
}
// No floor of it depends on the last bit, so the driver's division will do.
UNARY(float, falling_sigmoid, float) {
    const float share = a > 87.3 ? 0.0 : 1.0 / (1.0 + exp(max(a, -87.3)));
    return isnan_float32(a) ? a : share;
}

// Word `i` of the fraction 1 / (2 pi), after one word of zeros.
uint turn_word(const uint i) {
    return i == 0 ? 0u : i == 1 ? 0x28BE60DBu : i == 2 ? 0x9391054Au : i == 3 ? 0x7F09D5F4u
        : i == 4 ? 0x7D4D3770u : i == 5 ? 0x36D8A566u : 0x4F10E410u;
}

// sin(size + quarters * pi / 2) for size >= 0. The angle is reduced in 64-bit integers, so it is right at any size.
float turned_sine(const float size, const uint quarters) {
    float angle = size;
    uint quadrant = quarters;
    if (size > PI / 4) {
        const uint bits = floatBitsToUint(size), first = (bits >> 23) - 118, word = first / 32, shift = first % 32;
        const uvec3 words = uvec3(turn_word(word + 2), turn_word(word + 1), turn_word(word));
        const uvec2 window = words.yz << shift | words.xy >> 1 >> (31 - shift);
        const uvec2 turns = mul_int64(uvec2((bits & 0x7FFFFFu) | 0x800000u, 0), window);
        const uint nearest = (turns.y + 0x20000000u) >> 30;
        angle = (float(int(turns.y - (nearest << 30))) + float(turns.x) / 4294967296.0) * (2.0 * PI / 4294967296.0);
        quadrant += nearest;
    }
    const float s = angle * angle;
    const float sine = angle + angle * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s / 362880)));
    const float cosine = 1.0 + s * (-0.5 + s * (1.0 / 24 + s * (-1.0 / 720 + s * (1.0 / 40320 - s / 3628800))));
    const float value = (quadrant & 1) == 0 ? sine : cosine;
    return !is_finite(size) ? NAN : (quadrant & 2) == 0 ? value : -value;
}
UNARY(float, sin_float32, float) { return turned_sine(abs(a), has_sign(a) ? 2 : 0); }
UNARY(float, cos_float32, float) { return turned_sine(abs(a), 1); }

BINARY(float, atan2_float32, float) {
    if (isnan_float32(a) || isnan_float32(b)) return NAN;
    const float low = min(abs(a), abs(b)), high = max(abs(a), abs(b));
    const float ratio = high == 0.0 ? 0.0 : low == high ? 1.0 : div_float32(low, high);
    const bool steep = ratio > 0.41421356;
    const float z = steep ? (ratio - 1.0) / (ratio + 1.0) : ratio, s = z * z;
    const float tail = 1.0 / 9 + s * (-1.0 / 11 + s * (1.0 / 13 + s * (-1.0 / 15 + s / 17)));
    float angle = z + z * s * (-1.0 / 3 + s * (1.0 / 5 + s * (-1.0 / 7 + s * tail))) + (steep ? PI / 4 : 0.0);
    if (abs(a) > abs(b)) angle = PI / 2 - angle;
    return with_sign(has_sign(b) ? PI - angle : angle, a);
}

BINARY(float, pow_float32, float) {
    if (b == 0.0 || a == 1.0) return 1.0;
    if (isnan_float32(a) || isnan_float32(b)) return NAN;
    const bool whole = b == trunc(b);
    if (whole && abs(b) <= 31.0) {  // Repeated squaring keeps small powers exact, and folds away for a literal exponent.
        float result = 1.0, power = a;
        [[unroll]] for (uint bit = 1; bit < 32; bit *= 2) {
            if ((uint(abs(b)) & bit) != 0) result *= power;
            power *= power;
        }
        return b < 0.0 ? div_float32(1.0, result) : result;
    }
    if (a < 0.0 && is_finite(a) && !whole) return NAN;
    const float size = abs(a) == 1.0 ? 1.0 : exp_float32(b * log_float32(abs(a)));
    const bool odd = whole && abs(b) < 16777216.0 && (int(b) & 1) != 0;
    return odd ? with_sign(size, a) : size;
}

UNARY(bool, bool_from_float32, float) { return magnitude_bits(a) != 0; }
UNARY(float, float32_from_bool, bool) { return float(a); }
UNARY(float, float32_from_int32, int) { return float(a); }
// SwiftShader rounds twice from 2^31 on. Halving keeps the lowest bit, which may break a tie.
float float_of_word(const uint a) { return int(a) < 0 ? 2.0 * float(int(a >> 1 | a & 1u)) : float(int(a)); }
UNARY(float, float32_from_int64, uvec2) {
    const uvec2 size = abs_int64(a);
    float value = float_of_word(size.x);
    if (size.y != 0) {  // Keep the top 32 bits and remember whether any were lost, so as to round once.
        const uint shift = findMSB(size.y) + 1;
        const uvec2 top = shl_int64(size, uvec2(32 - shift, 0));
        value = float_of_word(top.y | uint(top.x != 0)) * uintBitsToFloat((127 + shift) << 23);
    }
    return is_negative(a) ? -value : value;
}
UNARY(uvec2, int64_from_float32, float) {
    if (!(abs(a) < 9223372036854775808.0)) return uvec2(0, 0x80000000u);
    const uint high = uint(abs(a) * (1.0 / 4294967296.0));
    const uvec2 size = uvec2(uint(abs(a) - float(high) * 4294967296.0), high);
    return a < 0.0 ? neg_int64(size) : size;
}
UNARY(int, int32_from_float32, float) { return int(int64_from_float32(a).x); }
