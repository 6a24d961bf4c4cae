// One pass of a stable merge sort of each row. An element finds where it belongs by a binary search of the neighbouring
// sorted run. The FIRST pass does all the merges that fit in shared memory, and each later one doubles the runs.
#version 460
#include "lib/prelude.glsl"
#include "lib/values.glsl"

layout(constant_id = 3) const bool FIRST = true;
layout(constant_id = 4) const bool LAST = true;
layout(constant_id = 5) const bool DESCENDING = false;
layout(constant_id = 6) const bool WIDE = false;  // Whether a key has 64 bits. Otherwise its upper word is zero.
layout(constant_id = 7) const uint ITEMS = 1;  // For each invocation of the first pass.

SIZE(rows)
DIVISOR(row_length)
SIZE(run)  // The length of the sorted runs that this pass makes: a power of two.
DIVISOR(runs)  // In a row.
ADDRESS(old_keys)
ADDRESS(old_positions)
ADDRESS(new_keys)
ADDRESS(new_positions)

const uint TILE = FIRST ? THREADS * ITEMS : 1;
shared uint lower_keys[TILE], upper_keys[WIDE ? TILE : 1], positions[TILE];

// An unsigned number that orders as the element does.
uvec2 key_of(const Value x) {
#ifdef INTEGER
    const uvec2 key = WIDE ? x ^ LOWEST : uvec2(x.x ^ 0x80000000u, 0);
#else
    const uint size = magnitude_bits(x);
    const uvec2 key = uvec2(is_nan(x) ? 0xFFFFFFFFu : has_sign(x) ? 0x80000000u - size : 0x80000000u + size, 0);
#endif
    return DESCENDING ? uvec2(~key.x, WIDE ? ~key.y : 0) : key;
}

uvec2 key_at(const uint slot) {
    if (FIRST) return uvec2(lower_keys[slot], WIDE ? upper_keys[slot] : 0);
    if (WIDE) return Pairs(old_keys()).at[slot];
    return uvec2(Words(old_keys()).at[slot], 0);
}

// Of equal keys, those of the earlier run come first.
bool goes_before(const uint slot, const uvec2 own, const bool own_run_is_later) {
    const uvec2 other = key_at(slot);
    return is_below(other, own) || (own_run_is_later && other == own);
}

void share(const uint slot, const uvec2 key, const uint position) {
    lower_keys[slot] = key.x;
    if (WIDE) upper_keys[slot] = key.y;
    positions[slot] = position;
}

void finish(const uint index, const uvec2 key, const uint position) {
    if (LAST) {
        write_position(index, uvec2(position, 0));
        return;
    }
    if (WIDE) PairsOut(new_keys()).at[index] = key;
    else WordsOut(new_keys()).at[index] = key.x;
    WordsOut(new_positions()).at[index] = position;
}

// The row and the position that a slot of the tile stands for. Rows are padded to whole runs.
uvec2 origin_of(const uint slot) {
    const uint number = (workgroup() * (TILE >> findMSB(run()))) + (slot >> findMSB(run())), row = divide(number, runs());
    return uvec2(row, remainder(number, row, runs()) * run() + (slot & run() - 1));
}

bool exists(const uvec2 origin) { return origin.x < rows() && origin.y < row_length().x; }

void sort_tile() {
    [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
        const uvec2 origin = origin_of(THREAD + i * THREADS);
        uvec2 key = uvec2(0xFFFFFFFFu);
        if (exists(origin)) key = key_of(read_item(origin.x * row_length().x + origin.y));
        share(THREAD + i * THREADS, key, origin.y);
    }
    barrier();
    [[dont_unroll]] for (uint width = 1; width < run(); width *= 2) {
        uvec2 keys[ITEMS];
        uint own_positions[ITEMS], found[ITEMS];
        [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
            const uint slot = THREAD + i * THREADS;
            keys[i] = key_at(slot);
            own_positions[i] = positions[slot];
            found[i] = (slot ^ width) & ~(width - 1);
        }
        // A run of `width` has one more place than that, so the last step of one comes twice.
        [[dont_unroll]] for (uint left = width; left > 0; left /= 2) {
            const uint step = (left + 1) / 2;
            [[unroll]] for (uint i = 0; i < ITEMS; ++i)
                if (goes_before(found[i] + step - 1, keys[i], (THREAD + i * THREADS & width) != 0)) found[i] += step;
        }
        barrier();
        [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
            const uint slot = THREAD + i * THREADS;
            share((slot & ~width) + found[i] - ((slot ^ width) & ~(width - 1)), keys[i], own_positions[i]);
        }
        barrier();
    }
    [[unroll]] for (uint i = 0; i < ITEMS; ++i) {
        const uint slot = THREAD + i * THREADS;
        const uvec2 origin = origin_of(slot);
        if (exists(origin)) finish(origin.x * row_length().x + origin.y, key_at(slot), positions[slot]);
    }
}

void merge() {
    const uint index = workgroup() * THREADS + THREAD, row = divide(index, row_length());
    if (row >= rows()) return;
    const uint start = row * row_length().x, begin = start + (index - start & ~(run() - 1));
    const uint room = start + row_length().x - begin;
    const uint middle = begin + min(run() / 2, room), end = begin + min(run(), room);
    const uvec2 key = key_at(index);
    const uint position = Words(old_positions()).at[index];
    const bool is_later = index >= middle;
    uint low = is_later ? begin : middle, high = is_later ? middle : end;
    while (low < high) {
        const uint probe = (low + high) / 2;
        if (goes_before(probe, key, is_later)) low = probe + 1;
        else high = probe;
    }
    finish(index + low - middle, key, position);
}

void main() {
    if (FIRST) sort_tile();
    else merge();
}
