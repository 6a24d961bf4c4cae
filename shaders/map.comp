// Pointwise expressions, copies, gathers and scatters: all of the work is in the hook.
#version 460
#include "lib/prelude.glsl"
#include "lib/atomics.glsl"

layout(constant_id = 2) const uint WIDTH = 1;
// A scatter whose indices may repeat is either atomic, or gives each invocation a line of updates to apply in order.
layout(constant_id = 3) const bool IN_ORDER = false;

SIZE(items)
SIZE(first_index)
DIVISOR(inner)
SIZE(line_length)
SIZE(first_step)
SIZE(last_step)

void apply(const uint index) {}

void main() {
    const uint item = workgroup() * THREADS + THREAD;
    if (item >= items()) return;
    if (!IN_ORDER) {
        apply(first_index() + item * WIDTH);
        return;
    }
    const uint outer = divide(item, inner());
    const uint start = outer * line_length() * inner().x + remainder(item, outer, inner());
    for (uint step = first_step(); step < last_step(); ++step) apply(start + step * inner().x);
}
