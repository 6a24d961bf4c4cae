// A matrix product with few rows and weights of floats, at the speed at which the weights can be read.
#version 460
#include "lib/prelude.glsl"
#include "lib/epilogue.glsl"
#include "lib/teams.glsl"

const uint FLOAT32 = 0, FLOAT16 = 1, BFLOAT16 = 2;
layout(constant_id = 4) const uint FORMAT = FLOAT32;

uvec4 read_weights(const uint index) { return uvec4(0); }

const uint CHUNK_QUADS = CHUNK / 4;
const uint PITCH = CHUNK_QUADS | 1;  // Odd, to keep neighbouring lanes off each other's banks.
shared vec4 x_tile[ROWS][UNROLL * LANES * PITCH];
shared float square_tile[ROWS][NORMALIZES ? UNROLL * LANES * PITCH : 1];

vec4 weights_at(const uvec4 chunk, const uint quad) {
    if (FORMAT == FLOAT32) return uintBitsToFloat(chunk);
    const uvec2 words = quad == 0 ? chunk.xy : chunk.zw;
    return FORMAT == FLOAT16 ? unpack_float16(words) : unpack_bfloat16(words);
}

void stage_rows(const uint first) {
    [[unroll]] for (uint done = 0; done < STRETCH / 4; done += THREADS) {
        const uint quad = done + THREAD, at = quad / CHUNK_QUADS * PITCH + quad % CHUNK_QUADS;
        [[unroll]] for (uint row = 0; row < ROWS; ++row) {
            const uint index = min(row, rows() - 1) * depth() + min(first + quad * 4, depth() - 4);
            const vec4 x = read_x(index), raw = read_raw(index);
            if (quad < STRETCH / 4) {
                x_tile[row][at] = x;
                if (NORMALIZES) square_tile[row][at] = dot(raw, raw);
            }
        }
    }
}

void main() {
    join_team();
    const uvec4 starts = min(first_column + uvec4(0, 1, 2, 3), columns() - 1) * depth();

    [[dont_unroll]] for (uint first = 0; first < depth(); first += STRETCH) {
        uvec4 chunks[UNROLL][4];
        [[unroll]] for (uint step = 0; step < UNROLL; ++step) {
            const uint k = min(first + (step * LANES + own_lane) * CHUNK, depth() - CHUNK);
            [[unroll]] for (uint column = 0; column < 4; ++column)
                chunks[step][column] = read_weights(starts[column] + k);
        }
        if (first > 0) barrier();
        stage_rows(first);
        barrier();
        [[unroll]] for (uint step = 0; step < UNROLL; ++step) {
            const uint chunk = step * LANES + own_lane;
            // Not a branch: a compiler would move the loads into it, past the barrier.
            const bool inside = first + chunk * CHUNK < depth();
            [[unroll]] for (uint row = 0; row < ROWS; ++row) {
                vec4 sum = vec4(0.0);
                [[unroll]] for (uint quad = 0; quad < CHUNK_QUADS; ++quad) {
                    const vec4 x = x_tile[row][chunk * PITCH + quad];
                    if (NORMALIZES && inside) squares[row] += square_tile[row][chunk * PITCH + quad];
                    [[unroll]] for (uint column = 0; column < 4; ++column)
                        sum[column] += dot(x, weights_at(chunks[step][column], quad));
                }
                sums[row] += mix(vec4(0.0), sum, bvec4(inside));
            }
        }
    }
    write_team_sums();
}
