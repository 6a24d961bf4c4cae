// Reduces each row. Long rows take two launches: one IN_PIECES, and one that is not the FIRST and reads its partials.
#version 460
#include "lib/prelude.glsl"
#include "lib/values.glsl"
#include "lib/pieces.glsl"

layout(constant_id = 6) const bool FIRST = true;
layout(constant_id = 7) const bool LAST = true;
layout(constant_id = 8) const bool READS_QUADS = false;  // Then lengths count quads.
layout(constant_id = 9) const uint UNROLL = 8;

vec4 read_quad(const uint index) { return vec4(0.0); }

Value read_items(const uint index) {
    if (!FIRST) return value_of(Quads(partials()).at[index].xy);
#ifndef INTEGER
    if (READS_QUADS) {
        const vec4 items = read_quad(4 * index);
        return combine(combine(items.x, items.y), combine(items.z, items.w));
    }
#endif
    return read_item(index);
}

const uint FAN_IN = 8;
const bool POSITIONAL = KIND == ARGMAX || KIND == ARGMIN;

shared Value partial[THREADS];
shared uint partial_winner[POSITIONAL ? THREADS : 1];

Value result;
uint winner = NOWHERE;

void take(const Value x, const uint position) {
    if (!POSITIONAL) {
        result = combine(result, x);
        return;
    }
    const bool tie = is_nan(x) ? is_nan(result) : TYPED(eq)(x, result);
    const bool better = is_nan(x) || (KIND == ARGMAX ? TYPED(lt)(result, x) : TYPED(lt)(x, result));
    if (tie ? position < winner : better) {
        result = x;
        winner = position;
    }
}

void main() {
    join_team();
    const uint start = row * row_length();
    result = identity();
    [[dont_unroll]] for (uint first = begin + own_lane; first < end; first += UNROLL * LANES) {
        Value items[UNROLL];
        [[unroll]] for (uint i = 0; i < UNROLL; ++i) items[i] = read_items(start + min(first + i * LANES, end - 1));
        [[unroll]] for (uint i = 0; i < UNROLL; ++i) {
            const uint at = first + i * LANES;
            if (at < end) take(items[i], FIRST || !POSITIONAL ? at : Quads(partials()).at[start + at].z);
        }
    }

    [[unroll]] for (uint gap = 1; gap < LANES; gap *= FAN_IN) {
        if (own_lane % gap == 0) {
            partial[THREAD] = result;
            if (POSITIONAL) partial_winner[THREAD] = winner;
        }
        barrier();
        if (own_lane % (gap * FAN_IN) == 0) {
            [[unroll]] for (uint other = gap; other < min(gap * FAN_IN, LANES); other += gap)
                take(partial[THREAD + other * LANE_GAP], POSITIONAL ? partial_winner[THREAD + other * LANE_GAP] : 0);
        }
    }

    if (own_lane != 0 || is_spare) return;
    if (!LAST) QuadsOut(partials()).at[row * pieces() + piece] = uvec4(bits_of(result), winner, 0);
    else if (POSITIONAL) write_position(row, uvec2(winner, 0));
    else write_item(row, result);
}
