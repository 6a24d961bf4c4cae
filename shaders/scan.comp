// A running sum, product, maximum or minimum. Each of a row's LANES invocations has one stretch of it: it totals the
// stretch, takes in the totals before it, and goes over the stretch again.
#version 460
#include "lib/prelude.glsl"
#include "lib/values.glsl"

layout(constant_id = 3) const uint LANES = 1;

SIZE(rows)
SIZE(row_length)

shared Value totals[THREADS];

void main() {
    const uint own_lane = THREAD % LANES, row = (workgroup() * THREADS + THREAD) / LANES;
    const uint stretch = (row_length() + LANES - 1) / LANES, start = row * row_length();
    const uint begin = own_lane * stretch, end = row < rows() ? min(begin + stretch, row_length()) : 0;
    Value running = identity();
    if (LANES > 1) {
        for (uint i = begin; i < end; ++i) running = combine(running, read_item(start + i));
        totals[THREAD] = running;
        barrier();
        running = identity();
        for (uint other = THREAD - own_lane; other < THREAD; ++other) running = combine(running, totals[other]);
    }
    for (uint i = begin; i < end; ++i) {
        running = combine(running, read_item(start + i));
        write_item(start + i, running);
    }
}
