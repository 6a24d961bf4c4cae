// What every shader starts with.
//
// A shader is an algorithm over *hooks*: functions whose bodies here are placeholders. When a pipeline is made, Python
// (devfw_vulkan/linker.py) replaces each body with straight-line calls into this library. That is how sizes, types,
// strides and fused expressions get in without a shader compiler. Parameters are `const`, which passes them by value.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require

layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint THREADS = 1;
layout(constant_id = 1) const uint PUSH_WORDS = 32;

// A number that Python either bakes in or passes as a parameter.
#define SIZE(name) uint name() { return 0; }
// The same with its multiplier for `divide`.
#define DIVISOR(name) uvec2 name() { return uvec2(0); }
#define ADDRESS(name) uvec2 name() { return uvec2(0); }
// One number for each of depth, height and width.
#define SIZE3(name) uvec3 name() { return uvec3(0); }

#include "memory.glsl"
#include "integers.glsl"
#include "floats.glsl"

layout(push_constant) uniform Push { uint words[PUSH_WORDS]; } push;

// Parameters that do not fit in the push constants lie in a buffer, whose address is the last two words.
uint parameter(const uint i) { return push.words[i]; }
uint spilled_parameter(const uint i) {
    return Words(uvec2(push.words[PUSH_WORDS - 2], push.words[PUSH_WORDS - 1])).at[i];
}

uint same(const uint x) { return x; }
uvec2 pair(const uint x, const uint y) { return uvec2(x, y); }
uvec3 triple(const uint x, const uint y, const uint z) { return uvec3(x, y, z); }
vec4 quad(const float x, const float y, const float z, const float w) { return vec4(x, y, z, w); }
float lane(const vec4 v, const uint i) { return v[i]; }

// n / divisor.x for n < 2^31, by a multiplication with divisor.y.
uint divide(const uint n, const uvec2 divisor) {
    uint high, low;
    umulExtended(n, divisor.y, high, low);
    return (high + n) >> (findMSB(divisor.x - 1) + 1);
}

uint remainder(const uint n, const uint quotient, const uvec2 divisor) { return n - quotient * divisor.x; }
uint multiply_add(const uint a, const uint b, const uint c) { return a * b + c; }

// A large grid is dispatched in pieces, and parameter 0 is the first workgroup of this one.
uint workgroup() { return push.words[0] + gl_WorkGroupID.x; }
#define THREAD gl_LocalInvocationID.x
