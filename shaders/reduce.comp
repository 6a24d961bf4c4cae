// Reduces each row with a team of LANES invocations. Where it is the rows that are neighbours in memory (INTERLEAVED),
// neighbouring invocations take neighbouring rows.
#version 460
#include "lib/prelude.glsl"
#include "lib/values.glsl"

layout(constant_id = 3) const uint LANES = 1;
layout(constant_id = 4) const bool INTERLEAVED = false;
layout(constant_id = 5) const bool READS_QUADS = false;  // Then `row_length` counts quads.

SIZE(rows)
SIZE(row_length)

vec4 read_quad(const uint index) { return vec4(0.0); }

Value read_items(const uint index) {
#ifndef INTEGER
    if (READS_QUADS) {
        const vec4 items = read_quad(4 * index);
        return combine(combine(items.x, items.y), combine(items.z, items.w));
    }
#endif
    return read_item(index);
}

const uint TEAMS = THREADS / LANES, LANE_GAP = INTERLEAVED ? TEAMS : 1, FAN_IN = 8, UNROLL = 8;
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
    const uint own_lane = THREAD / LANE_GAP % LANES;
    const uint row = workgroup() * TEAMS + (INTERLEAVED ? THREAD % TEAMS : THREAD / LANES);
    const uint start = min(row, rows() - 1) * row_length();
    result = identity();
    [[dont_unroll]] for (uint first = own_lane; first < row_length(); first += UNROLL * LANES) {
        Value items[UNROLL];
        [[unroll]] for (uint i = 0; i < UNROLL; ++i) items[i] = read_items(start + min(first + i * LANES, row_length() - 1));
        [[unroll]] for (uint i = 0; i < UNROLL; ++i)
            if (first + i * LANES < row_length()) take(items[i], first + i * LANES);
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

    if (own_lane != 0 || row >= rows()) return;
    if (POSITIONAL) write_position(row, uvec2(winner, 0));
    else write_item(row, result);
}
