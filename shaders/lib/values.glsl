// For shaders that are built twice: on float32, and with INTEGER on int64, which serves int32 too.

#ifdef INTEGER
#define Value uvec2
#define TYPED(op) op##_int64
#define ZERO uvec2(0)
#define ONE uvec2(1, 0)
#define LOWEST uvec2(0, 0x80000000u)
#define HIGHEST uvec2(0xFFFFFFFFu, 0x7FFFFFFFu)
bool is_nan(const Value a) { return false; }
uvec2 bits_of(const Value a) { return a; }
Value value_of(const uvec2 bits) { return bits; }
#else
#define Value float
#define TYPED(op) op##_float32
#define ZERO 0.0
#define ONE 1.0
#define LOWEST -INFINITY
#define HIGHEST INFINITY
bool is_nan(const Value a) { return isnan_float32(a); }
uvec2 bits_of(const Value a) { return uvec2(floatBitsToUint(a), 0); }
Value value_of(const uvec2 bits) { return uintBitsToFloat(bits.x); }
#endif

const uint SUM = 0, PROD = 1, MAX = 2, MIN = 3, ARGMAX = 4, ARGMIN = 5;
layout(constant_id = 2) const uint KIND = SUM;

Value read_item(const uint index) { return ZERO; }
void write_item(const uint index, const Value result) {}
void write_position(const uint index, const uvec2 result) {}

// Not ?: here: Mesa miscomputes a choice between constant vectors that depends on a specialization constant.
Value identity() {
    if (KIND == SUM) return ZERO;
    if (KIND == PROD) return ONE;
    if (KIND == MAX || KIND == ARGMAX) return LOWEST;
    return HIGHEST;
}

Value combine(const Value a, const Value b) {
    if (KIND == SUM) return TYPED(add)(a, b);
    if (KIND == PROD) return TYPED(mul)(a, b);
    return KIND == MAX ? TYPED(maximum)(a, b) : TYPED(minimum)(a, b);
}
