// Attention for many queries, on cooperative matrices that stay in registers.
//
// Each subgroup has PARTS bands of queries, and the workgroup walks the keys KEYS at a time. Which invocation holds which
// element of a matrix is the driver's secret, so what belongs to a row is kept as a matrix with it in every column. A
// row's scores are shifted by a maximum that is brought up to date only when it lags far behind, and its weights are
// summed by a product with ones. So most steps need no word between invocations.
#version 460
#define COOPERATIVE
#extension GL_KHR_shader_subgroup_vote : require
#include "lib/cooperative.glsl"
#include "lib/prelude.glsl"
#include "lib/chunks.glsl"
#include "lib/epilogue.glsl"

layout(constant_id = 4) const uint PARTS = 1;
layout(constant_id = 5) const uint KEYS = 64;
layout(constant_id = 6) const uint KEY_CHUNKS = 2;    // In a row of Q or K, padded.
layout(constant_id = 7) const uint VALUE_CHUNKS = 2;  // In a row of V, padded.
layout(constant_id = 8) const bool MASKED = false;
layout(constant_id = 9) const bool MASKS_QUADS = false;
layout(constant_id = 10) const bool LIMITED = false;
layout(constant_id = 11) const bool PREFETCHES = true;
layout(constant_id = 13) const bool FIXED = false;
// Lavapipe takes a subgroup's barrier for the workgroup's, and needs none: a subgroup is one vector there.
layout(constant_id = 12) const bool LOCKSTEP = false;

SIZE(rows)
SIZE(keys)
SIZE(key_size)
SIZE(value_size)
SIZE(scale_bits)
DIVISOR(row_tiles)
DIVISOR(key_heads)
DIVISOR(queries)

uvec4 read_q(const uint index) { return uvec4(0); }
uvec4 read_k(const uint index) { return uvec4(0); }
uvec4 read_v(const uint index) { return uvec4(0); }
vec4 read_mask(const uint index) { return vec4(0.0); }
int read_limit(const uint index) { return 0; }

#define MatrixHalves coopmat<float16_t, gl_ScopeSubgroup, MATRIX_M, MATRIX_N, gl_MatrixUseAccumulator>
#define EACH(i, count) [[unroll]] for (uint i = 0; i < (count); ++i)
#define LANE gl_SubgroupInvocationID

#define SIDE MATRIX_M  // The matrices are square.
const uint SIDE_CHUNKS = SIDE / CHUNK, SIDE_QUADS = SIDE / 4;
const uint SUBGROUPS = THREADS / SUBGROUP, OWN_ROWS = PARTS * SIDE, ROWS = SUBGROUPS * OWN_ROWS;
const uint KEY_PARTS = KEYS / SIDE, DEPTH_PARTS = KEY_CHUNKS / SIDE_CHUNKS, VALUE_PARTS = VALUE_CHUNKS / SIDE_CHUNKS;
const uint K_PITCH = KEY_CHUNKS | 1, V_PITCH = VALUE_CHUNKS | 1, V_START = KEYS * K_PITCH;
const uint WEIGHT_PITCH = KEYS / CHUNK + 1, BIAS_QUADS = KEYS / 8, SIDE_PITCH = SIDE_QUADS + 1;
const uint K_LOADS = (KEYS * KEY_CHUNKS + THREADS - 1) / THREADS, V_LOADS = (KEYS * VALUE_CHUNKS + THREADS - 1) / THREADS;
const uint ROOM = OWN_ROWS * WEIGHT_PITCH, ROOMS_START = V_START + KEYS * V_PITCH;
const float MOST_LAG = 8.0;  // Then a weight is at most 2981, which a half holds.
const float LOWEST = -3.4028234e38;  // Not minus infinity, from which a hidden key's score could not be subtracted.

// K, V, and for each subgroup a room of its own through which matrices change their form.
shared uvec4 tile[ROOMS_START + SUBGROUPS * ROOM];
shared uint limits[LIMITED ? ROWS : 1], first_limit, last_limit;

uint head, own_row, room, end;
uvec4 k_ahead[K_LOADS], v_ahead[V_LOADS];
MatrixA q[PARTS][DEPTH_PARTS];
MatrixSum scores[PARTS][KEY_PARTS], results[PARTS][VALUE_PARTS], tops[PARTS], totals[PARTS];

void share_room() {
    if (LOCKSTEP) memoryBarrier(gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
    else controlBarrier(gl_ScopeSubgroup, gl_ScopeSubgroup, gl_StorageSemanticsShared, gl_SemanticsAcquireRelease);
}

// Rows past the edge repeat the last one, and are never written.
uint row_index(const uint row) { return head * rows() + min(own_row + row, rows() - 1); }

// Keys from `end` on become zeros: a cache may hold anything there, and a weight of zero does not cancel an infinity.
#define FETCH(ahead, loads, chunks, size, hook)                                                        \
    EACH(i, loads) {                                                                                   \
        const uint item = THREAD + i * THREADS, key = first + item / chunks, at = item % chunks * CHUNK; \
        ahead[i] = uvec4(0);                                                                           \
        if (all(bvec3(item < KEYS * chunks, key < end, at < size))) ahead[i] = hook((head * keys() + key) * size + at); \
    }
#define PUBLISH(ahead, loads, chunks, start, pitch)                                            \
    EACH(i, loads) {                                                                           \
        const uint item = THREAD + i * THREADS;                                                \
        if ((i + 1) * THREADS <= KEYS * chunks || item < KEYS * chunks)                        \
            tile[start + item / chunks * pitch + item % chunks] = ahead[i];                    \
    }

void fetch(const uint first) {
    FETCH(k_ahead, K_LOADS, KEY_CHUNKS, key_size(), read_k)
    FETCH(v_ahead, V_LOADS, VALUE_CHUNKS, value_size(), read_v)
}

// Gives the first key that some row does not see.
uint find_limits(const uint first_row) {
    end = keys();
    if (!LIMITED) return end;
    if (THREAD == 0) {
        first_limit = end;
        last_limit = 0;
    }
    barrier();
    for (uint at = THREAD; at < ROWS; at += THREADS) {
        const uint row = min(first_row + at, rows() - 1);
        const uint query = divide(head, key_heads()) * queries().x + remainder(row, divide(row, queries()), queries());
        limits[at] = clamp(read_limit(query), 0, int(keys()));
        atomicMin(first_limit, limits[at]);
        atomicMax(last_limit, limits[at]);
    }
    barrier();
    end = last_limit;
    return first_limit;
}

void load_queries() {
    const uint CHUNKS = OWN_ROWS * SIDE_CHUNKS, LOADS = (CHUNKS + SUBGROUP - 1) / SUBGROUP;
    uvec4 chunks[DEPTH_PARTS][LOADS];
    EACH(k, DEPTH_PARTS) EACH(i, LOADS) {
        const uint item = LANE + i * SUBGROUP, at = k * SIDE + item % SIDE_CHUNKS * CHUNK;
        chunks[k][i] = uvec4(0);
        if (at < key_size()) chunks[k][i] = read_q(row_index(item / SIDE_CHUNKS) * key_size() + at);
    }
    EACH(k, DEPTH_PARTS) {
        EACH(i, LOADS) {
            const uint item = LANE + i * SUBGROUP;
            if (item < CHUNKS) tile[room + item / SIDE_CHUNKS * WEIGHT_PITCH + item % SIDE_CHUNKS] = chunks[k][i];
        }
        share_room();
        EACH(i, PARTS) coopMatLoad(q[i][k], tile, room + i * SIDE * WEIGHT_PITCH, WEIGHT_PITCH, BY_ROW);
        share_room();
    }
}

void compute_scores() {
    EACH(j, KEY_PARTS) {
        EACH(i, PARTS) scores[i][j] = MatrixSum(0.0);
        EACH(k, DEPTH_PARTS) {
            MatrixB b;
            coopMatLoad(b, tile, j * SIDE * K_PITCH + k * SIDE_CHUNKS, K_PITCH, BY_COLUMN);
            EACH(i, PARTS) scores[i][j] = coopMatMulAdd(q[i][k], b, scores[i][j]);
        }
        EACH(i, PARTS) scores[i][j] = scores[i][j] * uintBitsToFloat(scale_bits());
    }
}

vec4 bias_at(const uint row, const uint key) {
    const uint start = row_index(row) * keys(), limit = LIMITED ? limits[gl_SubgroupID * OWN_ROWS + row] : keys();
    vec4 bias = vec4(0.0);
    if (MASKED && MASKS_QUADS) bias = read_mask(start + min(key, keys() - 4));
    if (MASKED && !MASKS_QUADS) EACH(i, 4) bias[i] = read_mask(start + min(key + i, keys() - 1)).x;
    return mix(vec4(-INFINITY), bias, lessThan(key + uvec4(0, 1, 2, 3), uvec4(limit)));
}

// The room holds the floats of half of the keys at a time.
void hide_keys(const uint first) {
    EACH(second, 2) {
        EACH(i, OWN_ROWS * BIAS_QUADS / SUBGROUP) {
            const uint item = LANE + i * SUBGROUP, row = item / BIAS_QUADS, at = item % BIAS_QUADS;
            tile[room + row * WEIGHT_PITCH + at] = floatBitsToUint(bias_at(row, first + second * KEYS / 2 + 4 * at));
        }
        share_room();
        EACH(i, PARTS) EACH(j, KEY_PARTS / 2) {
            const uint part = second * KEY_PARTS / 2 + j;
            MatrixSum bias;
            coopMatLoad(bias, tile, room + i * SIDE * WEIGHT_PITCH + j * SIDE_QUADS, WEIGHT_PITCH, BY_ROW);
            EACH(e, FIXED ? SIDE * SIDE / SUBGROUP : uint(bias.length()))
                scores[i][part][e] = LIMITED && bias[e] < LOWEST ? -INFINITY : scores[i][part][e] + bias[e];
        }
        share_room();
    }
}

// Each row's largest element, in all of its columns.
MatrixSum row_maxima(const MatrixSum x) {
    coopMatStore(x, tile, room, SIDE_PITCH, BY_ROW);
    share_room();
    if (LANE < SIDE) {
        vec4 most = vec4(LOWEST);
        EACH(at, SIDE_QUADS) most = max(most, uintBitsToFloat(tile[room + LANE * SIDE_PITCH + at]));
        const uint top = floatBitsToUint(max(max(most.x, most.y), max(most.z, most.w)));
        EACH(at, SIDE_QUADS) tile[room + LANE * SIDE_PITCH + at] = uvec4(top);
    }
    share_room();
    MatrixSum maxima;
    coopMatLoad(maxima, tile, room, SIDE_PITCH, BY_ROW);
    share_room();
    return maxima;
}

void follow_maxima() {
    EACH(i, PARTS) {
        MatrixSum most = tops[i];
        bool lags = false;
        EACH(e, FIXED ? SIDE * SIDE / SUBGROUP : uint(most.length())) {
            EACH(j, KEY_PARTS) most[e] = max(most[e], scores[i][j][e]);
            lags = any(bvec2(lags, most[e] - tops[i][e] > MOST_LAG));
        }
        if (subgroupAny(lags)) {
            most = row_maxima(most);
            EACH(e, FIXED ? SIDE * SIDE / SUBGROUP : uint(most.length())) {
                const float decay = exp(tops[i][e] - most[e]);
                totals[i][e] *= decay;
                EACH(j, VALUE_PARTS) results[i][j][e] *= decay;
            }
            tops[i] = most;
        }
    }
}

void add_weighted_values() {
    EACH(i, PARTS) EACH(j, KEY_PARTS) {
        MatrixSum weights = scores[i][j] - tops[i];
        EACH(e, FIXED ? SIDE * SIDE / SUBGROUP : uint(weights.length())) weights[e] = exp(weights[e]);
        coopMatStore(MatrixHalves(weights), tile, room + i * SIDE * WEIGHT_PITCH + j * SIDE_CHUNKS, WEIGHT_PITCH, BY_ROW);
    }
    share_room();
    EACH(k, KEY_PARTS) {
        MatrixA weights[PARTS];
        EACH(i, PARTS) {
            coopMatLoad(weights[i], tile, room + i * SIDE * WEIGHT_PITCH + k * SIDE_CHUNKS, WEIGHT_PITCH, BY_ROW);
            totals[i] = coopMatMulAdd(weights[i], MatrixB(1.0), totals[i]);
        }
        EACH(j, VALUE_PARTS) {
            MatrixB b;
            coopMatLoad(b, tile, V_START + k * SIDE * V_PITCH + j * SIDE_CHUNKS, V_PITCH, BY_ROW);
            EACH(i, PARTS) results[i][j] = coopMatMulAdd(weights[i], b, results[i][j]);
        }
    }
}

void write_results() {
    EACH(i, PARTS) EACH(e, FIXED ? SIDE * SIDE / SUBGROUP : uint(totals[i].length())) totals[i][e] = totals[i][e] == 0.0 ? 1.0 : 1.0 / totals[i][e];
    EACH(j, VALUE_PARTS) {
        EACH(i, PARTS) {
            EACH(e, FIXED ? SIDE * SIDE / SUBGROUP : uint(totals[i].length())) results[i][j][e] *= totals[i][e];
            coopMatStore(results[i][j], tile, room + i * SIDE * SIDE_PITCH, SIDE_PITCH, BY_ROW);
        }
        share_room();
        [[dont_unroll]] for (uint item = LANE; item < OWN_ROWS * SIDE_QUADS; item += SUBGROUP) {
            const uint row = item / SIDE_QUADS, at = j * SIDE + item % SIDE_QUADS * 4;
            if (own_row + row < rows() && at < value_size())
                write(row_index(row) * value_size() + at, uintBitsToFloat(tile[room + row * SIDE_PITCH + item % SIDE_QUADS]));
        }
        share_room();
    }
}

void main() {
    head = divide(workgroup(), row_tiles());
    // Under a causal limit the last rows have the most to do, so they start first.
    const uint first_row = (row_tiles().x - 1 - remainder(workgroup(), head, row_tiles())) * ROWS;
    own_row = first_row + gl_SubgroupID * OWN_ROWS;
    room = ROOMS_START + gl_SubgroupID * ROOM;
    const uint seen_by_all = find_limits(first_row);
    if (PREFETCHES) fetch(0);
    load_queries();
    EACH(i, PARTS) {
        tops[i] = MatrixSum(LOWEST);
        totals[i] = MatrixSum(0.0);
        EACH(j, VALUE_PARTS) results[i][j] = MatrixSum(0.0);
    }

    [[dont_unroll]] for (uint first = 0; first < end; first += KEYS) {
        if (!PREFETCHES) fetch(first);
        PUBLISH(k_ahead, K_LOADS, KEY_CHUNKS, 0, K_PITCH)
        PUBLISH(v_ahead, V_LOADS, VALUE_CHUNKS, V_START, V_PITCH)
        barrier();
        if (PREFETCHES) fetch(first + KEYS);
        compute_scores();
        if (MASKED || first + KEYS > seen_by_all) hide_keys(first);
        follow_maxima();
        add_weighted_values();
        barrier();
    }
    write_results();
}
