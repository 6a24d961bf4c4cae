// A matrix product with few rows and quantized weights, in few instructions a weight.
//
// Only the bare codes are multiplied. The scale, the offset and the codes' bias are applied once for each *part*: the
// 16 or 32 weights of a chunk that share a scale. That takes the sum of the part's x, which staging provides.
//
// With INTEGER, staging also rounds each part's x to integers of DIGITS signed bytes, on a step that fits its largest
// value. One instruction then multiplies four codes by a digit of four x.
#version 460
#ifdef INTEGER
#extension GL_EXT_integer_dot_product : require
#endif
#include "lib/prelude.glsl"
#include "lib/epilogue.glsl"
#include "lib/packed.glsl"
#include "lib/teams.glsl"

layout(constant_id = 10) const uint PART = 16;
layout(constant_id = 11) const uint DIGITS = 3;

// An invocation stages an *eight* of x, as two fours in the order in which their codes come out of a chunk.
const uint PARTS = CHUNK / PART, PART_EIGHTS = PART / 8, CHUNK_EIGHTS = CHUNK / 8, ROW_EIGHTS = STRETCH / 8;
const uint ROUNDS = (ROWS * ROW_EIGHTS + THREADS - 1) / THREADS;
#ifdef INTEGER
const uint EIGHT_SLOTS = (DIGITS + 1) / 2;
#else
const uint EIGHT_SLOTS = 2;
#endif
// A chunk has its eights, and then each part's summary. An odd pitch keeps neighbouring lanes off each other's banks.
const uint SUMMARIES = CHUNK_EIGHTS * EIGHT_SLOTS, PITCH = (SUMMARIES + PARTS) | 1;
const uint ROW_PITCH = UNROLL * LANES * PITCH;
shared uvec4 tile[ROWS * ROW_PITCH];
shared vec2 eight_summaries[ROWS * ROW_EIGHTS];  // The largest magnitude, and the sum.
shared float eight_squares[NORMALIZES ? ROWS * ROW_EIGHTS : 1];  // Of the raw rows, over all stretches so far.

// `multiply_part` reads the first, and leaves in the second each column's sum of x times the codes less their bias.
vec2 summaries[ROWS];
vec4 products[ROWS];

uint four_codes(const uvec4 chunk, const uvec2 high, const uint four) {
    if (CODE_BITS == 8) return chunk[four % 4];
    const uint place = four / 2 * 2 * HIGH_BITS;
    return spread_codes(chunk[four / 2], high[place / 8] >> (place % 8), four % 2);
}

#ifdef INTEGER
#include "lib/matvec_integer.glsl"
#else
#include "lib/matvec_float.glsl"
#endif

void stage_rows(const uint first) {
    vec4 held[ROUNDS][2];
    [[unroll]] for (uint round = 0; round < ROUNDS; ++round) {
        const uint eight = round * THREADS + THREAD, k = first + eight % ROW_EIGHTS * 8;
        if (eight >= ROWS * ROW_EIGHTS) continue;
        const uint index = min(eight / ROW_EIGHTS, rows() - 1) * depth() + min(k, depth() - 8);
        const bvec4 inside = bvec4(k < depth());
        const vec4 a = mix(vec4(0.0), read_x(index), inside), b = mix(vec4(0.0), read_x(index + 4), inside);
        const vec4 raw_a = read_raw(index), raw_b = read_raw(index + 4), peaks = max(abs(a), abs(b));
        const float peak = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
        const float square = mix(0.0, dot(raw_a, raw_a) + dot(raw_b, raw_b), inside.x);
        eight_summaries[eight] = vec2(peak, dot(a + b, vec4(1.0)));
        if (NORMALIZES) eight_squares[eight] = first == 0 ? square : eight_squares[eight] + square;
        held[round][0] = CODE_BITS == 8 ? a : vec4(a.xz, b.xz);
        held[round][1] = CODE_BITS == 8 ? b : vec4(a.yw, b.yw);
    }
    barrier();  // After it, nobody reads the tile's previous stretch either.
    [[unroll]] for (uint round = 0; round < ROUNDS; ++round) {
        const uint eight = round * THREADS + THREAD, leader = eight / PART_EIGHTS * PART_EIGHTS;
        if (eight >= ROWS * ROW_EIGHTS) continue;
        vec2 summary = eight_summaries[leader];
        [[unroll]] for (uint other = 1; other < PART_EIGHTS; ++other) {
            const vec2 more = eight_summaries[leader + other];
            summary = vec2(max(summary.x, more.x), summary.y + more.y);
        }
        const uint start = eight / CHUNK_EIGHTS * PITCH, own = eight % CHUNK_EIGHTS;
        summary.x = stage_eight(start + own * EIGHT_SLOTS, held[round][0], held[round][1], summary);
        if (eight == leader) tile[start + SUMMARIES + own / PART_EIGHTS].xy = floatBitsToUint(summary);
    }
    barrier();
}

void main() {
    join_team();
    const uvec4 starts = min(first_column + uvec4(0, 1, 2, 3), columns() - 1) * (depth() / CHUNK);
    const uint column = min(first_column, columns() - 1), last_chunk = depth() / CHUNK - 1;

    [[dont_unroll]] for (uint first = 0; first < depth(); first += STRETCH) {
        uvec4 chunks[UNROLL][4];
        uvec2 highs[UNROLL][4];
        FourNumbers part_scales[UNROLL][PARTS], part_offsets[UNROLL][PARTS];
        [[unroll]] for (uint step = 0; step < UNROLL; ++step) {
            const uint chunk = min(first / CHUNK + step * LANES + own_lane, last_chunk);
            [[unroll]] for (uint i = 0; i < 4; ++i) {
                chunks[step][i] = Quads(codes()).at[starts[i] + chunk];
                highs[step][i] = uvec2(0);
                if (HIGH_BITS == 1) highs[step][i].x = Words(high_bits()).at[starts[i] + chunk];
                if (HIGH_BITS == 2) highs[step][i] = Pairs(high_bits()).at[starts[i] + chunk];
            }
            [[unroll]] for (uint part = 0; part < PARTS; ++part) {
                const uint at = group_of(column, chunk * CHUNK + part * PART);
                part_scales[step][part] = fetch_four(SCALES, scales(), scales_steps(), at);
                part_offsets[step][part] = fetch_four(OFFSETS, offsets(), offsets_steps(), at);
            }
        }
        stage_rows(first);
        [[unroll]] for (uint step = 0; step < UNROLL; ++step) {
            [[unroll]] for (uint part = 0; part < PARTS; ++part) {
                const uint start = (step * LANES + own_lane) * PITCH;
                [[unroll]] for (uint row = 0; row < ROWS; ++row)
                    summaries[row] = uintBitsToFloat(tile[row * ROW_PITCH + start + SUMMARIES + part].xy);
                multiply_part(start, part, chunks[step], highs[step]);
                const vec4 scale = unpack_four(SCALES, part_scales[step][part]);
                const vec4 offset = unpack_four(OFFSETS, part_offsets[step][part]);
                [[unroll]] for (uint row = 0; row < ROWS; ++row) {
                    sums[row] = fma(products[row], scale, sums[row]);
                    if (OFFSETS != ABSENT) sums[row] = fma(offset, vec4(summaries[row].y), sums[row]);
                }
            }
        }
    }
    [[unroll]] for (uint row = 0; row < (NORMALIZES ? ROWS : 0); ++row) {
        [[unroll]] for (uint done = 0; done < ROW_EIGHTS; done += LANES)
            squares[row] += eight_squares[row * ROW_EIGHTS + done + own_lane];
    }
    write_team_sums();
}
