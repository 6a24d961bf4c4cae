// Softmax and the norms. A team of LANES invocations holds a row in registers, so the row is read once.
#version 460
#include "lib/prelude.glsl"

const uint SOFTMAX = 0, LOG_SOFTMAX = 1, LAYER_NORM = 2, RMS_NORM = 3;
layout(constant_id = 2) const uint KIND = SOFTMAX;
layout(constant_id = 3) const uint LANES = 1;
layout(constant_id = 4) const uint LOADS = 1;
layout(constant_id = 5) const uint WIDTH = 4;  // The elements in one read or write: 4, or for ragged rows 1.

SIZE(rows)
SIZE(row_length)
SIZE(epsilon_bits)

vec4 read_x(const uint index) { return vec4(0.0); }
void write(const uint index, const vec4 result) {}

const uint GROUP = LANES < 16 ? LANES : 16;
shared float partial[2][THREADS], group_partial[2][THREADS / GROUP];

float fold(const bool largest, const float a, const float b) { return largest ? max(a, b) : a + b; }

// The whole team's sum or maximum. Each `turn` has its own shared memory, which saves the barrier between them.
float across_team(const float own, const bool largest, const uint turn) {
    if (LANES == 1) return own;
    partial[turn][THREAD] = own;
    barrier();
    const uint group = THREAD - THREAD % GROUP;
    float total = partial[turn][group];
    [[unroll]] for (uint i = 1; i < GROUP; ++i) total = fold(largest, total, partial[turn][group + i]);
    if (LANES == GROUP) return total;
    if (THREAD == group) group_partial[turn][group / GROUP] = total;
    barrier();
    const uint first = (THREAD - THREAD % LANES) / GROUP;
    total = group_partial[turn][first];
    [[unroll]] for (uint i = 1; i < LANES / GROUP; ++i) total = fold(largest, total, group_partial[turn][first + i]);
    return total;
}

vec4 exponentials(const vec4 x) {
    return vec4(exp_below_one(x.x), exp_below_one(x.y), exp_below_one(x.z), exp_below_one(x.w));
}

bool holds(const uint load) { return (THREAD % LANES + load * LANES) * WIDTH < row_length(); }

float across_row(const vec4 values[LOADS], const bool largest, const uint turn) {
    float own = largest ? -INFINITY : 0.0;
    [[unroll]] for (uint i = 0; i < LOADS; ++i)
        [[unroll]] for (uint j = 0; j < WIDTH; ++j)
            if (holds(i)) own = fold(largest, own, values[i][j]);
    return across_team(own, largest, turn);
}

void main() {
    const uint row = (workgroup() * THREADS + THREAD) / LANES, start = min(row, rows() - 1) * row_length();
    const bool is_softmax = KIND == SOFTMAX || KIND == LOG_SOFTMAX;
    vec4 x[LOADS], terms[LOADS];
    [[unroll]] for (uint i = 0; i < LOADS; ++i)
        x[i] = read_x(start + min((THREAD % LANES + i * LANES) * WIDTH, row_length() - WIDTH));

    float center = 0.0;
    if (KIND != RMS_NORM) center = across_row(x, is_softmax, 0);
    if (KIND == LAYER_NORM) center = div_float32(center, float(row_length()));
    [[unroll]] for (uint i = 0; i < LOADS; ++i) {
        x[i] -= center;
        terms[i] = is_softmax ? exponentials(x[i]) : x[i] * x[i];
    }
    const float total = across_row(terms, false, 1);
    const float factor = is_softmax ? 1.0 / total : inversesqrt(total / float(row_length()) + uintBitsToFloat(epsilon_bits()));

    [[unroll]] for (uint i = 0; i < LOADS; ++i) {
        const vec4 result = KIND == LOG_SOFTMAX ? x[i] - log_float32(total) : (is_softmax ? terms[i] : x[i]) * factor;
        if (row < rows() && holds(i)) write(start + (THREAD % LANES + i * LANES) * WIDTH, result);
    }
}
