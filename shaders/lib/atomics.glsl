// Updates of a scatter that may all run at once, named atomic_combine_type. Only a sum of floats depends on their order.

#define ATOMIC(name, type) void name(const uvec2 address, const uint offset, const type x)

layout(buffer_reference, buffer_reference_align = 4) buffer SignedOut { int at[]; };

ATOMIC(atomic_add_int32, int) {
    if (offset != NOWHERE) atomicAdd(SignedOut(address).at[offset], x);
}

// Whoever makes the lower word overflow carries into the upper.
ATOMIC(atomic_add_int64, uvec2) {
    if (offset == NOWHERE) return;
    const uint upper = x.y + uint(atomicAdd(WordsOut(address).at[2 * offset], x.x) + x.x < x.x);
    if (upper != 0) atomicAdd(WordsOut(address).at[2 * offset + 1], upper);
}

// An extreme moves one way only, so even a stale value tells which updates have no effect. Those are nearly all.
ATOMIC(atomic_maximum_int32, int) {
    if (offset != NOWHERE && x > reload_int32(address, offset)) atomicMax(SignedOut(address).at[offset], x);
}
ATOMIC(atomic_minimum_int32, int) {
    if (offset != NOWHERE && x < reload_int32(address, offset)) atomicMin(SignedOut(address).at[offset], x);
}

// An integer that orders as the float does, with -0 below 0, and NaN at the end that wins.
int rank_of(const int bits, const bool largest) {
    if (isnan_float32(intBitsToFloat(bits))) return 0x7FFFFFFF;
    const int rank = bits ^ (bits >> 31 & 0x7FFFFFFF);
    return largest ? rank : ~rank;
}

void atomic_extreme(const uvec2 address, const uint offset, const int bits, const bool largest) {
    if (offset == NOWHERE) return;
    int held = reload_int32(address, offset);
    while (rank_of(bits, largest) > rank_of(held, largest)) {
        const int found = atomicCompSwap(SignedOut(address).at[offset], held, bits);
        held = found == held ? bits : found;
    }
}
ATOMIC(atomic_maximum_float32, float) { atomic_extreme(address, offset, floatBitsToInt(x), true); }
ATOMIC(atomic_minimum_float32, float) { atomic_extreme(address, offset, floatBitsToInt(x), false); }

#ifdef SUMMING
#extension GL_EXT_shader_atomic_float : require
layout(buffer_reference, buffer_reference_align = 4) buffer FloatsOut { float at[]; };

ATOMIC(atomic_add_float32, float) {
    if (offset != NOWHERE) atomicAdd(FloatsOut(address).at[offset], x);
}
#endif
