// The IR's pointwise ops on bool, int32 and int64, named op_type. An int64 is (low, high), which every device can do.

#define UNARY(result, name, type) result name(const type a)
#define BINARY(result, name, type) result name(const type a, const type b)

UNARY(bool, literal_bool, uint) { return a != 0; }
UNARY(bool, not_bool, bool) { return !a; }
BINARY(bool, and_bool, bool) { return a && b; }
BINARY(bool, or_bool, bool) { return a || b; }
BINARY(bool, xor_bool, bool) { return a != b; }
BINARY(bool, eq_bool, bool) { return a == b; }
bool where_bool(const bool condition, const bool a, const bool b) { return condition ? a : b; }

UNARY(int, literal_int32, uint) { return int(a); }
UNARY(int, neg_int32, int) { return -a; }
UNARY(int, abs_int32, int) { return abs(a); }
UNARY(int, not_int32, int) { return ~a; }
BINARY(int, add_int32, int) { return a + b; }
BINARY(int, sub_int32, int) { return a - b; }
BINARY(int, mul_int32, int) { return a * b; }
BINARY(int, maximum_int32, int) { return max(a, b); }
BINARY(int, minimum_int32, int) { return min(a, b); }
BINARY(int, and_int32, int) { return a & b; }
BINARY(int, or_int32, int) { return a | b; }
BINARY(int, xor_int32, int) { return a ^ b; }
BINARY(int, shl_int32, int) { return uint(b) < 32 ? a << b : 0; }
BINARY(int, shr_int32, int) { return a >> min(uint(b), 31u); }
BINARY(bool, eq_int32, int) { return a == b; }
BINARY(bool, lt_int32, int) { return a < b; }
BINARY(bool, le_int32, int) { return a <= b; }
int where_int32(const bool condition, const int a, const int b) { return condition ? a : b; }

// Vulkan leaves % undefined for negative operands, and both undefined for a zero divisor.
BINARY(int, div_int32, int) {
    const int quotient = int(uint(abs(a)) / max(uint(abs(b)), 1u));
    return b == 0 ? 0 : (a ^ b) < 0 ? -quotient : quotient;
}
BINARY(int, rem_int32, int) { return b == 0 ? 0 : a - div_int32(a, b) * b; }

bool is_negative(const uvec2 a) { return int(a.y) < 0; }
bool is_below(const uvec2 a, const uvec2 b) { return a.y == b.y ? a.x < b.x : a.y < b.y; }

BINARY(uvec2, add_int64, uvec2) { return uvec2(a.x + b.x, a.y + b.y + uint(a.x + b.x < a.x)); }
BINARY(uvec2, sub_int64, uvec2) { return uvec2(a.x - b.x, a.y - b.y - uint(a.x < b.x)); }
BINARY(uvec2, mul_int64, uvec2) {
    uint high, low;
    umulExtended(a.x, b.x, high, low);
    return uvec2(low, high + a.x * b.y + a.y * b.x);
}
UNARY(uvec2, neg_int64, uvec2) { return sub_int64(uvec2(0), a); }
UNARY(uvec2, abs_int64, uvec2) { return is_negative(a) ? neg_int64(a) : a; }
UNARY(uvec2, not_int64, uvec2) { return ~a; }
BINARY(uvec2, and_int64, uvec2) { return a & b; }
BINARY(uvec2, or_int64, uvec2) { return a | b; }
BINARY(uvec2, xor_int64, uvec2) { return a ^ b; }
BINARY(bool, eq_int64, uvec2) { return a == b; }
BINARY(bool, lt_int64, uvec2) { return a.y == b.y ? a.x < b.x : int(a.y) < int(b.y); }
BINARY(bool, le_int64, uvec2) { return !lt_int64(b, a); }
BINARY(uvec2, maximum_int64, uvec2) { return lt_int64(a, b) ? b : a; }
BINARY(uvec2, minimum_int64, uvec2) { return lt_int64(a, b) ? a : b; }
uvec2 where_int64(const bool condition, const uvec2 a, const uvec2 b) { return condition ? a : b; }

BINARY(uvec2, shl_int64, uvec2) {
    const uint count = b.x & 31;
    if (b.y != 0 || b.x >= 64) return uvec2(0);
    return b.x >= 32 ? uvec2(0, a.x << count) : uvec2(a.x << count, a.y << count | a.x >> 1 >> (31 - count));
}
BINARY(uvec2, shr_int64, uvec2) {
    const uint count = b.x & 31, fill = uint(int(a.y) >> 31), high = uint(int(a.y) >> count);
    if (b.y != 0 || b.x >= 64) return uvec2(fill);
    return b.x >= 32 ? uvec2(high, fill) : uvec2(a.x >> count | a.y << 1 << (31 - count), high);
}

BINARY(uvec2, div_int64, uvec2) {
    if (b == uvec2(0)) return b;
    uvec2 rest = abs_int64(a), quotient = uvec2(0);
    const uvec2 divisor = abs_int64(b);
    if ((rest.y | divisor.y) == 0) {
        quotient.x = rest.x / divisor.x;
    } else {
        // A float's estimate, made surely too small, settles 18 bits of the quotient at a time.
        const float word = 4294967296.0, share = 0.999998 / (float(divisor.y) * word + float(divisor.x));
        [[dont_unroll]] while (!is_below(rest, divisor)) {
            const float estimate = max((float(rest.y) * word + float(rest.x)) * share, 1.0);
            const uint high = uint(estimate * (1.0 / word));
            const uvec2 step = uvec2(uint(estimate - float(high) * word), high);
            rest = sub_int64(rest, mul_int64(step, divisor));
            quotient = add_int64(quotient, step);
        }
    }
    return is_negative(a ^ b) ? neg_int64(quotient) : quotient;
}
BINARY(uvec2, rem_int64, uvec2) { return b == uvec2(0) ? b : sub_int64(a, mul_int64(div_int64(a, b), b)); }

BINARY(uvec2, pow_int64, uvec2) {
    if (is_negative(b)) return abs_int64(a) != uvec2(1, 0) ? uvec2(0) : (b.x & 1) != 0 ? a : uvec2(1, 0);
    uvec2 result = uvec2(1, 0), power = a;
    for (uvec2 rest = b; rest != uvec2(0); rest = shr_int64(rest, uvec2(1, 0))) {
        if ((rest.x & 1) != 0) result = mul_int64(result, power);
        power = mul_int64(power, power);
    }
    return result;
}

UNARY(int, int32_from_bool, bool) { return int(a); }
UNARY(int, int32_from_int64, uvec2) { return int(a.x); }
UNARY(uvec2, int64_from_bool, bool) { return uvec2(uint(a), 0); }
UNARY(uvec2, int64_from_int32, int) { return uvec2(a, a >> 31); }
UNARY(bool, bool_from_int32, int) { return a != 0; }
UNARY(bool, bool_from_int64, uvec2) { return a != uvec2(0); }

BINARY(int, pow_int32, int) { return int(pow_int64(int64_from_int32(a), int64_from_int32(b)).x); }
