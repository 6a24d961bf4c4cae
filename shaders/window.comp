// Any convolution or pool, one result an invocation: the rule that always applies.
#version 460
#include "lib/prelude.glsl"
#include "lib/values.glsl"

layout(constant_id = 3) const bool WEIGHTED = false;

SIZE(items)
SIZE3(image)
SIZE3(out_image)
SIZE3(window)
SIZE3(stride)
SIZE3(dilation)
SIZE3(padding)
SIZE(channels)
SIZE(out_channels)
SIZE(group_channels)
SIZE(group_out_channels)

Value read_weight(const uint index) { return ONE; }

uvec3 coordinates(const uint position, const uvec3 sizes) {
    return uvec3(position / (sizes.y * sizes.z), position / sizes.z, position) % sizes;
}

// The next coordinates, without the divisions that would be most of a tap's work.
uvec3 following(const uvec3 at, const uvec3 sizes) {
    if (at.z + 1 < sizes.z) return uvec3(at.xy, at.z + 1);
    return at.y + 1 < sizes.y ? uvec3(at.x, at.y + 1, 0) : uvec3(at.x + 1, 0, 0);
}

uint volume(const uvec3 sizes) { return sizes.x * sizes.y * sizes.z; }

void main() {
    const uint item = workgroup() * THREADS + THREAD;
    if (item >= items()) return;
    const uint pixel = item / out_channels(), out_channel = item % out_channels();
    const uint first_pixel = pixel / volume(out_image()) * volume(image());
    const uint first_channel = out_channel / group_out_channels() * group_channels();
    const uvec3 corner = coordinates(pixel, out_image()) * stride() - padding();

    Value result = identity();
    uint winner = NOWHERE;
    uvec3 step = uvec3(0);
    for (uint tap = 0; tap < volume(window()); ++tap, step = following(step, window())) {
        const uvec3 at = corner + step * dilation();
        if (any(greaterThanEqual(at, image()))) continue;
        const uint position = (at.x * image().y + at.y) * image().z + at.z;
        const uint weights = (out_channel * volume(window()) + tap) * group_channels();
        for (uint channel = 0; channel < group_channels(); ++channel) {
            const Value x = read_item((first_pixel + position) * channels() + first_channel + channel);
            if (KIND != ARGMAX) {
                result = combine(result, WEIGHTED ? TYPED(mul)(x, read_weight(weights + channel)) : x);
            } else if (winner == NOWHERE || is_nan(x) || TYPED(lt)(result, x)) {
                result = x;
                winner = position;
            }
        }
    }
    if (KIND == ARGMAX) write_position(item, int64_from_int32(int(winner)));
    else write_item(item, result);
}
