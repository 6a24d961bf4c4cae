// One pass of a stable merge sort of each row. An invocation works out where its own element belongs: in the FIRST pass
// by counting within a run, and afterwards by a binary search of the neighbouring sorted run.
#version 460
#include "lib/prelude.glsl"
#include "lib/values.glsl"

layout(constant_id = 3) const bool FIRST = true;
layout(constant_id = 4) const bool LAST = true;
layout(constant_id = 5) const bool DESCENDING = false;

SIZE(items)
SIZE(row_length)
SIZE(run)  // The length of the sorted runs that this pass makes.
ADDRESS(source)
ADDRESS(destination)

// An entry is an unsigned 64-bit key that orders as the element does, and the element's position.
uvec4 entry_at(const uint start, const uint position) {
    if (!FIRST) return Quads(source()).at[start + position];
    const Value x = read_item(start + position);
#ifdef INTEGER
    const uvec2 key = x ^ LOWEST;
#else
    const uint size = magnitude_bits(x);
    const uvec2 key = uvec2(0, is_nan(x) ? 0xFFFFFFFFu : has_sign(x) ? 0x80000000u - size : 0x80000000u + size);
#endif
    return uvec4(DESCENDING ? ~key : key, position, 0);
}

bool precedes(const uvec4 a, const uvec4 b) { return a.xy == b.xy ? a.z < b.z : is_below(a.xy, b.xy); }

void main() {
    const uint item = workgroup() * THREADS + THREAD;
    if (item >= items()) return;
    const uint position = item % row_length(), start = item - position;
    const uint begin = position - position % run(), end = min(begin + run(), row_length());
    const uvec4 own = entry_at(start, position);
    uint place = begin;
    if (FIRST) {
        for (uint other = begin; other < end; ++other) place += uint(precedes(entry_at(start, other), own));
    } else {
        const uint middle = min(begin + run() / 2, end);
        const bool in_first = position < middle;
        uint low = in_first ? middle : begin, high = in_first ? end : middle;
        while (low < high) {
            const uint probe = (low + high) / 2;
            if (precedes(entry_at(start, probe), own)) low = probe + 1;
            else high = probe;
        }
        place = position + low - middle;
    }
    if (LAST) write_position(start + place, uvec2(own.z, 0));
    else QuadsOut(destination()).at[start + place] = own;
}
