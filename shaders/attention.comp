// Attention with a running maximum and sum, so that no score matrix reaches memory.
//
// A workgroup has ROWS queries of one key head (the query heads that share it count as more rows) and walks the keys
// KEYS at a time. LANES invocations share a row, each with one chunk of its scores and a few quads of its result.
#version 460
#include "lib/cooperative.glsl"
#include "lib/prelude.glsl"
#include "lib/chunks.glsl"
#include "lib/epilogue.glsl"

layout(constant_id = 4) const uint ROWS = 16;
layout(constant_id = 5) const uint LANES = 8;
layout(constant_id = 6) const uint KEY_CHUNKS = 2;    // In a row of Q or K, padded.
layout(constant_id = 7) const uint VALUE_CHUNKS = 2;  // In a row of V, padded.
layout(constant_id = 9) const bool WHOLE_K = true;
layout(constant_id = 10) const bool WHOLE_V = true;
layout(constant_id = 11) const bool LIMITED = false;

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
float read_mask(const uint index) { return 0.0; }
int read_limit(const uint index) { return 0; }
CHUNK_READER(q_chunk, read_q, WHOLE_K)
CHUNK_READER(k_chunk, read_k, WHOLE_K)
CHUNK_READER(v_chunk, read_v, WHOLE_V)

const uint KEYS = LANES * CHUNK, TEAMS = THREADS / LANES, OWN_ROWS = ROWS / TEAMS;
const uint VALUE_QUADS = VALUE_CHUNKS * CHUNK / 4, OWN_QUADS = (VALUE_QUADS + LANES - 1) / LANES;
const uint K_PITCH = KEY_CHUNKS | 1, V_PITCH = VALUE_CHUNKS | 1, WEIGHT_PITCH = LANES | 1;
const uint K_LOADS = (KEYS * KEY_CHUNKS + THREADS - 1) / THREADS, V_LOADS = (KEYS * VALUE_CHUNKS + THREADS - 1) / THREADS;

shared uvec4 q_tile[ROWS * K_PITCH];
shared uvec4 kv_tile[KEYS * (K_PITCH > V_PITCH ? K_PITCH : V_PITCH)];  // K, and then V in its place.
shared uvec4 weight_tile[ROWS * WEIGHT_PITCH];
shared float row_parts[ROWS][LANES + 1];
shared uint last_limit;

#define OWN_LANE (THREAD % LANES)
#define OWN_ROW(i) (THREAD / LANES + (i) * TEAMS)

uvec4 k_ahead[K_LOADS], v_ahead[V_LOADS];
float scores[OWN_ROWS][CHUNK];
vec4 results[OWN_ROWS][OWN_QUADS];

#ifdef COOPERATIVE
#include "lib/attention_cooperative.glsl"
#else
#include "lib/attention_scalar.glsl"
#endif

void fetch_keys(const uint head, const uint first) {
    [[unroll]] for (uint i = 0; i < K_LOADS; ++i) {
        const uint item = THREAD + i * THREADS, key = first + key_of_row(item / KEY_CHUNKS);
        const uint at = item % KEY_CHUNKS * CHUNK;
        const bool wanted = item < KEYS * KEY_CHUNKS && key < keys();
        k_ahead[i] = k_chunk((head * keys() + key) * key_size() + at, wanted ? int(key_size() - at) : 0);
    }
}

void fetch_values(const uint head, const uint first) {
    [[unroll]] for (uint i = 0; i < V_LOADS; ++i) {
        const uint item = THREAD + i * THREADS, key = first + item / VALUE_CHUNKS, at = item % VALUE_CHUNKS * CHUNK;
        const bool wanted = item < KEYS * VALUE_CHUNKS && key < keys();
        v_ahead[i] = v_chunk((head * keys() + key) * value_size() + at, wanted ? int(value_size() - at) : 0);
    }
}

#define PUBLISH(ahead, loads, chunks, pitch)                                                  \
    [[unroll]] for (uint i = 0; i < loads; ++i) {                                             \
        const uint item = THREAD + i * THREADS;                                               \
        if (item < KEYS * chunks) kv_tile[item / chunks * pitch + item % chunks] = ahead[i];  \
    }

void main() {
    const uint head = divide(workgroup(), row_tiles()), first_row = remainder(workgroup(), head, row_tiles()) * ROWS;
    fetch_keys(head, 0);
    fetch_values(head, 0);

    uint own_rows[OWN_ROWS], limits[OWN_ROWS];
    float tops[OWN_ROWS], totals[OWN_ROWS];
    [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i) {
        const uint row = min(first_row + OWN_ROW(i), rows() - 1);
        const uint query = divide(head, key_heads()) * queries().x + remainder(row, divide(row, queries()), queries());
        own_rows[i] = head * rows() + row;
        limits[i] = LIMITED ? clamp(read_limit(query), 0, int(keys())) : keys();
        tops[i] = -INFINITY;
        totals[i] = 0.0;
        [[unroll]] for (uint j = 0; j < OWN_QUADS; ++j) results[i][j] = vec4(0.0);
    }
    for (uint item = THREAD; item < ROWS * KEY_CHUNKS; item += THREADS) {
        const uint row = head * rows() + min(first_row + item / KEY_CHUNKS, rows() - 1), at = item % KEY_CHUNKS * CHUNK;
        q_tile[item / KEY_CHUNKS * K_PITCH + item % KEY_CHUNKS] = q_chunk(row * key_size() + at, int(key_size() - at));
    }
    uint end = keys();
    if (LIMITED) {
        if (THREAD == 0) last_limit = 0;
        barrier();
        [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i)
            if (OWN_LANE == 0) atomicMax(last_limit, limits[i]);
        barrier();
        end = last_limit;
    }

    [[dont_unroll]] for (uint first = 0; first < end; first += KEYS) {
        const uint own_key = first + OWN_LANE * CHUNK;
        float masks[OWN_ROWS][CHUNK];
        [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i)
            [[unroll]] for (uint j = 0; j < CHUNK; ++j)
                masks[i][j] = read_mask(own_rows[i] * keys() + min(own_key + j, keys() - 1));
        PUBLISH(k_ahead, K_LOADS, KEY_CHUNKS, K_PITCH)
        barrier();
        if (first + KEYS < end) fetch_keys(head, first + KEYS);
        compute_scores();

        [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i) {
            float top = tops[i];
            [[unroll]] for (uint j = 0; j < CHUNK; ++j) {
                const float score = scores[i][j] * uintBitsToFloat(scale_bits()) + masks[i][j];
                scores[i][j] = own_key + j < limits[i] ? score : -INFINITY;
                top = max(top, scores[i][j]);
            }
            row_parts[OWN_ROW(i)][OWN_LANE] = top;
        }
        barrier();
        PUBLISH(v_ahead, V_LOADS, VALUE_CHUNKS, V_PITCH)
        if (first + KEYS < end) fetch_values(head, first + KEYS);

        [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i) {
            float top = tops[i];
            [[unroll]] for (uint other = 0; other < LANES; ++other) top = max(top, row_parts[OWN_ROW(i)][other]);
            // While a row has seen no key, every weight must be 0 rather than exp(-inf + inf).
            const float shift = floatBitsToUint(top) == 0xFF800000u ? 0.0 : top, decay = exp(tops[i] - shift);
            tops[i] = top;
            totals[i] *= decay;
            [[unroll]] for (uint j = 0; j < OWN_QUADS; ++j) results[i][j] *= decay;
            [[unroll]] for (uint j = 0; j < CHUNK; ++j) {
                scores[i][j] = exp(scores[i][j] - shift);
                totals[i] += scores[i][j];
            }
            weight_tile[OWN_ROW(i) * WEIGHT_PITCH + OWN_LANE] = weight_chunk(i);
        }
        barrier();
        add_weighted_values();
    }

    [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i) row_parts[OWN_ROW(i)][OWN_LANE] = totals[i];
    barrier();
    [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i) {
        float total = 0.0;
        [[unroll]] for (uint other = 0; other < LANES; ++other) total += row_parts[OWN_ROW(i)][other];
        [[unroll]] for (uint j = 0; j < OWN_QUADS; ++j) {
            const uint at = (OWN_LANE + j * LANES) * 4;
            if (first_row + OWN_ROW(i) < rows() && at < value_size())
                write_quad(own_rows[i] * value_size() + at, results[i][j] / (total == 0.0 ? 1.0 : total), value_size() - at);
        }
    }
}
