// A depthwise convolution or a pool in two dimensions. An invocation has four channels of PIXELS neighbouring results,
// and loads each pixel under their windows once.
#version 460
#include "lib/prelude.glsl"

const uint CONV = 0, SUM = 1, MAX = 2;
layout(constant_id = 2) const uint KIND = CONV;
layout(constant_id = 3) const uint PIXELS = 1;
layout(constant_id = 4) const uint WINDOW_HEIGHT = 1;
layout(constant_id = 5) const uint WINDOW_WIDTH = 1;
layout(constant_id = 6) const uint STRIDE_X = 1;
layout(constant_id = 7) const uint DILATION_X = 1;
layout(constant_id = 8) const uint ROWS_AT_ONCE = 1;  // 1 for the least code, WINDOW_HEIGHT for the most loads in flight.

SIZE(items)
SIZE3(image)
SIZE3(stride)
SIZE3(dilation)
SIZE3(padding)
SIZE(out_width)
DIVISOR(quads)
DIVISOR(runs)
DIVISOR(out_height)

vec4 read_x(const uint index) { return vec4(0.0); }
vec4 read_weight(const uint index) { return vec4(0.0); }  // [tap, channel]
void write(const uint index, const vec4 result) {}

const uint SPAN = (PIXELS - 1) * STRIDE_X + (WINDOW_WIDTH - 1) * DILATION_X + 1;

vec4 larger(const vec4 a, const vec4 b) {
    return vec4(maximum_float32(a.x, b.x), maximum_float32(a.y, b.y), maximum_float32(a.z, b.z), maximum_float32(a.w, b.w));
}

#define OUTSIDE vec4(KIND == MAX ? -INFINITY : 0.0)
vec4 results[PIXELS];

// One row of the window, which starts at the pixel `at`.
void take_row(const uint row, const uint picture, const uvec2 at, const uint channel) {
    const uint channels = quads().x * 4, start = ((picture * image().y + at.x) * image().z + at.y) * channels + channel;
    vec4 under[SPAN];
    // Loading from a safe place and then selecting needs no branch, so all the loads can be in flight at once.
    [[unroll]] for (uint x = 0; x < SPAN; ++x) {
        const bool inside = all(lessThan(at + uvec2(0, x), image().yz));
        under[x] = mix(OUTSIDE, read_x(inside ? start + x * channels : channel), bvec4(inside));
    }
    [[unroll]] for (uint column = 0; column < WINDOW_WIDTH; ++column) {
        const vec4 weight = KIND == CONV ? read_weight((row * WINDOW_WIDTH + column) * channels + channel) : vec4(1.0);
        [[unroll]] for (uint pixel = 0; pixel < PIXELS; ++pixel) {
            const vec4 x = under[pixel * STRIDE_X + column * DILATION_X];
            results[pixel] = KIND == MAX ? larger(results[pixel], x) : results[pixel] + x * weight;
        }
    }
}

void main() {
    const uint item = workgroup() * THREADS + THREAD;
    if (item >= items()) return;
    const uint run = divide(item, quads()), line = divide(run, runs()), picture = divide(line, out_height());
    const uint channels = quads().x * 4, channel = remainder(item, run, quads()) * 4;
    const uint first_x = remainder(run, line, runs()) * PIXELS;
    // Above and left of the image these wrap around, and so still count as outside.
    const uint top = remainder(line, picture, out_height()) * stride().y - padding().y;
    const uint left = first_x * STRIDE_X - padding().z;

    [[unroll]] for (uint pixel = 0; pixel < PIXELS; ++pixel) results[pixel] = OUTSIDE;
    [[dont_unroll]] for (uint first = 0; first < WINDOW_HEIGHT; first += ROWS_AT_ONCE)
        [[unroll]] for (uint i = 0; i < ROWS_AT_ONCE; ++i)
            take_row(first + i, picture, uvec2(top + (first + i) * dilation().y, left), channel);
    [[unroll]] for (uint pixel = 0; pixel < PIXELS; ++pixel)
        if (first_x + pixel < out_width()) write((line * out_width() + first_x + pixel) * channels + channel, results[pixel]);
}
