// A running sum, product, maximum or minimum. A team goes along its row with ITEMS neighbours an invocation. In a
// piece, it starts from the totals of the pieces before, which reduce.comp has left.
#version 460
#include "lib/prelude.glsl"
#include "lib/values.glsl"
#include "lib/pieces.glsl"

const uint ITEMS = 4;

shared Value totals[THREADS];

// Gives `carry` combined with the values of the lanes before this one, and takes those of all lanes into `carry`.
Value across_team(Value own, inout Value carry) {
    Value before = carry;
    if (LANES > 1) {
        totals[THREAD] = own;
        barrier();
        [[unroll]] for (uint gap = 1; gap < LANES; gap *= 2) {
            if (own_lane >= gap) own = combine(totals[THREAD - gap * LANE_GAP], own);
            barrier();
            totals[THREAD] = own;
            barrier();
        }
        if (own_lane > 0) before = combine(carry, totals[THREAD - LANE_GAP]);
        own = totals[THREAD + (LANES - 1 - own_lane) * LANE_GAP];
        barrier();
    }
    carry = combine(carry, own);
    return before;
}

void main() {
    join_team();
    Value carry = identity();
    if (IN_PIECES) {
        Value own = identity();
        for (uint other = own_lane; other < piece; other += LANES)
            own = combine(own, value_of(Quads(partials()).at[row * pieces() + other].xy));
        across_team(own, carry);
    }
    const uint start = row * row_length(), span = IN_PIECES ? piece_length() : row_length();
    [[dont_unroll]] for (uint done = 0; done < span; done += LANES * ITEMS) {
        const uint first = begin + done + own_lane * ITEMS;
        Value items[ITEMS];  // What lies past the end comes after every result that is written.
        [[unroll]] for (uint i = 0; i < ITEMS; ++i) items[i] = read_item(start + min(first + i, end - 1));
        [[unroll]] for (uint i = 1; i < ITEMS; ++i) items[i] = combine(items[i - 1], items[i]);
        const Value before = across_team(items[ITEMS - 1], carry);
        [[unroll]] for (uint i = 0; i < ITEMS; ++i)
            if (!is_spare && first + i < end) write_item(start + first + i, combine(before, items[i]));
    }
}
