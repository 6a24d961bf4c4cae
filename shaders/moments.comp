// The mean and the reciprocal deviation of each group of channels, in pictures whose channels are neighbours in memory.
//
// A first launch cuts the pixels into pieces, and finds each channel's mean and sum of squared deviations in each piece.
// In the second, which JOINS, a workgroup puts those of one group together.
#version 460
#include "lib/prelude.glsl"

layout(constant_id = 2) const bool JOINS = false;
layout(constant_id = 3) const uint LANES = 1;  // The invocations that share a pixel.
layout(constant_id = 4) const uint WIDTH = 4;  // The channels in one read: 4, or where they are ragged 1.

SIZE(pixels)
SIZE(channels)
SIZE(piece_length)
SIZE(epsilon_bits)
DIVISOR(pieces)
DIVISOR(channel_tiles)
DIVISOR(groups)
DIVISOR(group_channels)
ADDRESS(parts)

vec4 read_x(const uint index) { return vec4(0.0); }
void write_item(const uint index, const float result) {}

const uint TEAMS = THREADS / LANES, UNROLL = 8, FAN_IN = 8;
shared vec4 partial[2][THREADS];

// Leaves in the first `apart` invocations the sums over all those that are a multiple of `apart` from them.
#define SUM_UP(a, b, apart)                                                                 \
    [[unroll]] for (uint count = THREADS; count > apart; count = max(count / FAN_IN, apart)) { \
        const uint kept = max(count / FAN_IN, apart);                                       \
        if (THREAD >= kept && THREAD < count) {                                             \
            partial[0][THREAD] = a;                                                         \
            partial[1][THREAD] = b;                                                         \
        }                                                                                   \
        barrier();                                                                          \
        if (THREAD < kept) {                                                                \
            [[unroll]] for (uint other = kept; other < count; other += kept) {              \
                a += partial[0][THREAD + other];                                            \
                b += partial[1][THREAD + other];                                            \
            }                                                                               \
        }                                                                                   \
    }

uint pixels_in(const uint piece) { return min(pixels() - min(piece * piece_length(), pixels()), piece_length()); }

void measure_piece() {
    const uint slab = divide(workgroup(), channel_tiles()), picture = divide(slab, pieces());
    const uint piece = remainder(slab, picture, pieces()), count = pixels_in(piece), last = max(count, 1) - 1;
    const uint channel = (remainder(workgroup(), slab, channel_tiles()) * LANES + THREAD % LANES) * WIDTH;
    const uint first_pixel = picture * pixels() + min(piece * piece_length(), pixels() - 1);
    const uint start = first_pixel * channels() + min(channel, channels() - WIDTH);
    // Measured from a pixel of the piece, the squares do not drown in a large mean.
    const vec4 origin = read_x(start + last / 2 * channels());
    vec4 sums = vec4(0.0), squares = vec4(0.0);
    [[dont_unroll]] for (uint first = THREAD / LANES; first < count; first += UNROLL * TEAMS) {
        vec4 x[UNROLL];
        [[unroll]] for (uint i = 0; i < UNROLL; ++i) x[i] = read_x(start + min(first + i * TEAMS, last) * channels());
        [[unroll]] for (uint i = 0; i < UNROLL; ++i) {
            precise vec4 away = mix(vec4(0.0), x[i] - origin, bvec4(first + i * TEAMS < count));
            sums += away;
            squares += away * away;
        }
    }
    SUM_UP(sums, squares, LANES)
    if (THREAD >= LANES || channel >= channels()) return;
    const vec4 drift = sums / float(last + 1), means = origin + drift, spreads = squares - sums * drift;
    [[unroll]] for (uint i = 0; i < WIDTH; ++i)
        PairsOut(parts()).at[slab * channels() + channel + i] = floatBitsToUint(vec2(means[i], spreads[i]));
}

shared vec2 total;

// Over the group's parts, the sums of the distances from `center` and of their squares.
vec2 sums_around(const float center, const uint start) {
    const uint items = pieces().x * group_channels().x;
    vec4 sums = vec4(0.0), squares = vec4(0.0);
    [[dont_unroll]] for (uint first = THREAD; first < items; first += 4 * THREADS) {
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            const uint item = min(first + i * THREADS, items - 1), piece = divide(item, group_channels());
            const uint at = start + piece * channels() + remainder(item, piece, group_channels());
            const vec2 part = uintBitsToFloat(Pairs(parts()).at[at]);
            const bool is_new = first + i * THREADS < items;
            const float count = is_new ? float(pixels_in(piece)) : 0.0;
            precise float away = part.x - center;
            sums[i] += count * away;
            squares[i] += count * away * away + (is_new ? part.y : 0.0);
        }
    }
    SUM_UP(sums, squares, 1)
    if (THREAD == 0) total = vec2(dot(sums, vec4(1.0)), dot(squares, vec4(1.0)));
    barrier();
    return total / (float(pixels()) * float(group_channels().x));
}

// The result goes by [picture, mean or reciprocal deviation, channel].
void join_group() {
    const uint picture = divide(workgroup(), groups());
    const uint channel = remainder(workgroup(), picture, groups()) * group_channels().x;
    const uint start = picture * pieces().x * channels() + channel;
    const float origin = uintBitsToFloat(Pairs(parts()).at[start].x), mean = origin + sums_around(origin, start).x;
    const float factor = inversesqrt(sums_around(mean, start).y + uintBitsToFloat(epsilon_bits()));
    for (uint item = THREAD; item < 2 * group_channels().x; item += THREADS)
        write_item((2 * picture + item % 2) * channels() + channel + item / 2, item % 2 == 0 ? mean : factor);
}

void main() {
    if (JOINS) join_group();
    else measure_piece();
}
