// Attention for many queries, whose scores never leave the registers.
//
// Each subgroup has PARTS matrices of queries, and the workgroup walks the keys KEYS at a time. Only K and V pass through
// shared memory, in two buffers, so that a step needs one barrier.
#version 460
#define COOPERATIVE
#extension GL_KHR_shader_subgroup_shuffle : require
#include "lib/cooperative.glsl"
#include "lib/prelude.glsl"
#include "lib/chunks.glsl"
#include "lib/epilogue.glsl"
#include "lib/fragments.glsl"

layout(constant_id = 4) const uint PARTS = 1;  // Or 2.
layout(constant_id = 5) const uint KEYS = 64;
layout(constant_id = 6) const uint KEY_CHUNKS = 2;    // In a row of Q or K, padded.
layout(constant_id = 7) const uint VALUE_CHUNKS = 2;  // In a row of V, padded.
layout(constant_id = 8) const uint SHARED_CHUNKS = 1;
layout(constant_id = 9) const uint WRITERS = 1;  // The subgroups whose results shared memory holds at once.
layout(constant_id = 10) const bool MASKED = false;
layout(constant_id = 11) const bool MASKS_ROWS = false;  // Otherwise a head's rows have one mask.
layout(constant_id = 12) const bool LIMITED = false;
layout(constant_id = 13) const bool CAPPED = false;

SIZE(rows)
SIZE(keys)
SIZE(key_size)
SIZE(value_size)
SIZE(scale_bits)
SIZE(cap_bits)
DIVISOR(faster_count)
DIVISOR(key_heads)
DIVISOR(queries)

uvec4 read_q(const uint index) { return uvec4(0); }
// These take the index at the first key, and the key. So most of an address is worked out once.
uvec4 read_k(const uint index, const uint key) { return uvec4(0); }
uvec4 read_v(const uint index, const uint key) { return uvec4(0); }
float read_mask(const uint index, const uint key) { return 0.0; }
int read_limit(const uint index) { return 0; }

const uint SIDE_CHUNKS = SIDE / CHUNK, SUBGROUPS = THREADS / SUBGROUP, PART_ROWS = SUBGROUPS * SIDE;
const uint ROWS = PARTS * PART_ROWS;
const uint KEY_PARTS = KEYS / SIDE, DEPTH_PARTS = KEY_CHUNKS / SIDE_CHUNKS, VALUE_PARTS = VALUE_CHUNKS / SIDE_CHUNKS;
const uint K_PITCH = KEY_CHUNKS | 1, V_PITCH = VALUE_CHUNKS | 1, V_START = KEYS * K_PITCH;
const uint BUFFER_CHUNKS = V_START + KEYS * V_PITCH;
const uint Q_LOADS = (PART_ROWS * KEY_CHUNKS + THREADS - 1) / THREADS;
const uint K_LOADS = (KEYS * KEY_CHUNKS + THREADS - 1) / THREADS, V_LOADS = (KEYS * VALUE_CHUNKS + THREADS - 1) / THREADS;
const uint VALUE_QUADS = VALUE_CHUNKS * CHUNK / 4, RESULT_PITCH = VALUE_QUADS + 1;
const float LOG2_E = 1.44269504;
const float LOWEST = -3.4028234e38;  // Not minus infinity, from which a hidden key's score could not be subtracted.
// Plain scores are scaled only as they become weights, which saves a multiplication of each.
const bool SCALES_LATE = !MASKED && !CAPPED;

shared uvec4 tile[SHARED_CHUNKS];  // The queries, then K and V, and at last the results.
shared uint first_limit, last_limit;

uint head, first_row, end;
uvec4 k_ahead[K_LOADS], v_ahead[V_LOADS];
MatrixA q[PARTS][DEPTH_PARTS];
MatrixSum results[PARTS][VALUE_PARTS];
float scores[PARTS][KEY_PARTS][ELEMENTS], tops[PARTS][HELD_LINES], totals[PARTS][HELD_LINES];
uint limits[PARTS][HELD_LINES];

// NVIDIA's compiler does not unroll a loop around this much, and would then keep the arrays in memory.
#define FOR_PARTS(statement)                  \
    { const uint part = 0; statement; }       \
    if (PARTS > 1) { const uint part = PARTS - 1; statement; }
#define ACROSS_LINE(value, combined)                                                  \
    EACH(bit, 3) if (1 << bit < LINE_LANES) {                                         \
        const float other = subgroupShuffleXor(value, 1 << bit);                      \
        value = combined;                                                             \
    }

// Rows past the edge repeat the last one, and are never written.
uint own_row(const uint part, const uint held) {
    return min(first_row + part * PART_ROWS + gl_SubgroupID * SIDE + line_of(held), rows() - 1);
}

uint own_key(const uint first, const uint j, const uint element) {
    return first + j * SIDE + place_in_line(LANE % LINE_LANES, element % LINE_PART);
}

// Lines from `stop` on become zeros: a cache may hold anything there, and a weight of zero does not cancel an infinity.
#define FETCH(ahead, loads, chunks, size, first, stop, read)                                              \
    EACH(i, loads) {                                                                                      \
        const uint item = THREAD + i * THREADS, line = first + item / chunks, at = item % chunks * CHUNK; \
        ahead[i] = uvec4(0);                                                                              \
        if (all(bvec2(line < stop, at < size))) ahead[i] = read;                                          \
    }
#define PUBLISH(ahead, loads, chunks, lines, start, pitch)                  \
    EACH(i, loads) {                                                        \
        const uint item = THREAD + i * THREADS;                             \
        if ((i + 1) * THREADS <= lines * chunks || item < lines * chunks)   \
            tile[start + item / chunks * pitch + item % chunks] = ahead[i]; \
    }

void fetch(const uint first) {
    FETCH(k_ahead, K_LOADS, KEY_CHUNKS, key_size(), first, end, read_k(head * keys() * key_size() + at, line))
    FETCH(v_ahead, V_LOADS, VALUE_CHUNKS, value_size(), first, end, read_v(head * keys() * value_size() + at, line))
}

void publish(const uint start) {
    PUBLISH(k_ahead, K_LOADS, KEY_CHUNKS, KEYS, start, K_PITCH)
    PUBLISH(v_ahead, V_LOADS, VALUE_CHUNKS, KEYS, start + V_START, V_PITCH)
}

// Sets `end` after the last key that any row sees, and gives the first that some row does not.
uint find_limits() {
    end = keys();
    if (!LIMITED) return end;
    if (THREAD == 0) {
        first_limit = end;
        last_limit = 0;
    }
    barrier();
    FOR_PARTS(EACH(held, HELD_LINES) {
        const uint row = own_row(part, held);
        const uint query = divide(head, key_heads()) * queries().x + remainder(row, divide(row, queries()), queries());
        limits[part][held] = clamp(read_limit(query), 0, int(keys()));
        atomicMin(first_limit, limits[part][held]);
        atomicMax(last_limit, limits[part][held]);
    })
    barrier();
    end = last_limit;
    return first_limit;
}

void load_queries(const uint part) {
    uvec4 chunks[Q_LOADS];
    const uint first = first_row + part * PART_ROWS;
    FETCH(chunks, Q_LOADS, KEY_CHUNKS, key_size(), first, rows(), read_q((head * rows() + line) * key_size() + at))
    PUBLISH(chunks, Q_LOADS, KEY_CHUNKS, PART_ROWS, 0, K_PITCH)
    barrier();
    EACH(k, DEPTH_PARTS) coopMatLoad(q[part][k], tile, gl_SubgroupID * SIDE * K_PITCH + k * SIDE_CHUNKS, K_PITCH, BY_ROW);
    barrier();
    EACH(held, HELD_LINES) {
        tops[part][held] = LOWEST;
        totals[part][held] = 0.0;
    }
    EACH(j, VALUE_PARTS) results[part][j] = MatrixSum(0.0);
}

void compute_scores(const uint start) {
    EACH(j, KEY_PARTS) {
        MatrixSum sums[PARTS];
        EACH(part, PARTS) sums[part] = MatrixSum(0.0);
        EACH(k, DEPTH_PARTS) {
            MatrixB b;
            coopMatLoad(b, tile, start + j * SIDE * K_PITCH + k * SIDE_CHUNKS, K_PITCH, BY_COLUMN);
            EACH(part, PARTS) sums[part] = coopMatMulAdd(q[part][k], b, sums[part]);
        }
        EACH(part, PARTS) {
            const MatrixSum sum = sums[part];
            EACH(e, ELEMENTS) scores[part][j][e] = sum[e];
        }
    }
}

void adjust_scores(const uint part, const uint first) {
    EACH(j, KEY_PARTS) EACH(e, ELEMENTS) {
        const uint row = head * rows() + (MASKS_ROWS ? own_row(part, HELD(e)) : 0);
        float score = scores[part][j][e] * uintBitsToFloat(scale_bits());
        if (CAPPED) score = tanh_float32(score) * uintBitsToFloat(cap_bits());
        if (MASKED) score += read_mask(row * keys(), min(own_key(first, j, e), keys() - 1));
        scores[part][j][e] = score;
    }
}

void hide_keys(const uint part, const uint first) {
    EACH(j, KEY_PARTS) EACH(e, ELEMENTS) {
        const bool is_seen = own_key(first, j, e) < (LIMITED ? limits[part][HELD(e)] : keys());
        scores[part][j][e] = is_seen ? scores[part][j][e] : -INFINITY;
    }
}

void scale_rows(const uint part, const float factors[HELD_LINES]) {
    MatrixSum spread;
    EACH(e, ELEMENTS) spread[e] = factors[HELD(e)];
    EACH(j, VALUE_PARTS) results[part][j] = results[part][j] * spread;
}

// The weight of a score that is `gap` above its row's largest.
float weight_of(const float gap) { return exp2(gap * (SCALES_LATE ? LOG2_E * uintBitsToFloat(scale_bits()) : LOG2_E)); }

void follow_maxima(const uint part) {
    float most[HELD_LINES], decays[HELD_LINES];
    EACH(held, HELD_LINES) most[held] = tops[part][held];
    EACH(j, KEY_PARTS) EACH(e, ELEMENTS) most[HELD(e)] = max(most[HELD(e)], scores[part][j][e]);
    EACH(held, HELD_LINES) {
        ACROSS_LINE(most[held], max(most[held], other))
        decays[held] = weight_of(tops[part][held] - most[held]);
        tops[part][held] = most[held];
        totals[part][held] *= decays[held];
    }
    scale_rows(part, decays);
}

void add_weighted_values(const uint start) {
    EACH(k, KEY_PARTS) {
        MatrixA weights[PARTS];
        EACH(part, PARTS) {
            MatrixA halves;
            EACH(e, ELEMENTS) {
                const float weight = weight_of(scores[part][k][e] - tops[part][HELD(e)]);
                totals[part][HELD(e)] += weight;
                halves[e] = float16_t(weight);
            }
            weights[part] = halves;
        }
        EACH(j, VALUE_PARTS) {
            MatrixB b;
            coopMatLoad(b, tile, start + V_START + k * SIDE * V_PITCH + j * SIDE_CHUNKS, V_PITCH, BY_ROW);
            EACH(part, PARTS) results[part][j] = coopMatMulAdd(weights[part], b, results[part][j]);
        }
    }
}

void write_results(const uint part) {
    float factors[HELD_LINES];
    EACH(held, HELD_LINES) {
        float total = totals[part][held];
        ACROSS_LINE(total, total + other)
        factors[held] = total == 0.0 ? 1.0 : 1.0 / total;
    }
    scale_rows(part, factors);
    [[dont_unroll]] for (uint first = 0; first < SUBGROUPS; first += WRITERS) {
        const uint own = gl_SubgroupID - first;
        barrier();
        if (own < WRITERS)
            EACH(j, VALUE_PARTS) coopMatStore(results[part][j], tile, own * SIDE * RESULT_PITCH + j * SIDE / 4, RESULT_PITCH, BY_ROW);
        barrier();
        [[dont_unroll]] for (uint item = THREAD; item < WRITERS * SIDE * VALUE_QUADS; item += THREADS) {
            const uint line = item / VALUE_QUADS, quad = item % VALUE_QUADS;
            const uint row = first_row + part * PART_ROWS + first * SIDE + line;
            if (row < rows() && 4 * quad < value_size())
                write((head * rows() + row) * value_size() + 4 * quad, uintBitsToFloat(tile[line * RESULT_PITCH + quad]));
        }
    }
}

void main() {
    // Under a causal limit the last rows have the most to do, so they start first. Otherwise a head's rows run together,
    // and share its keys in the cache.
    const uint slower = divide(workgroup(), faster_count()), faster = remainder(workgroup(), slower, faster_count());
    head = LIMITED ? faster : slower;
    first_row = (LIMITED ? (rows() - 1) / ROWS - slower : faster) * ROWS;
    const uint seen_by_all = find_limits();
    fetch(0);
    FOR_PARTS(load_queries(part))
    publish(0);

    [[dont_unroll]] for (uint first = 0; first < end; first += KEYS) {
        const uint start = first / KEYS % 2 * BUFFER_CHUNKS;
        fetch(first + KEYS);
        barrier();
        compute_scores(start);
        if (!SCALES_LATE) { FOR_PARTS(adjust_scores(part, first)) }
        [[dont_flatten]] if (first + KEYS > seen_by_all) { FOR_PARTS(hide_keys(part, first)) }
        FOR_PARTS(follow_maxima(part))
        add_weighted_values(start);
        publish(BUFFER_CHUNKS - start);
    }
    FOR_PARTS(write_results(part))
}
