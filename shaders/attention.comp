// Attention with a running maximum and sum, so that no score matrix reaches memory.
//
// A workgroup has ROWS queries of one key head (the query heads that share it count as more rows) and walks the keys
// KEYS at a time. LANES invocations share a row, each with one chunk of its scores and a few quads of its result.
// Few rows leave most of a GPU idle, so with SPLIT several workgroups have the same rows, and take the keys in turns.
#version 460
#include "lib/cooperative.glsl"
#include "lib/prelude.glsl"
#include "lib/chunks.glsl"
#include "lib/epilogue.glsl"

layout(constant_id = 4) const uint ROWS = 16;
layout(constant_id = 5) const uint LANES = 8;
layout(constant_id = 6) const uint KEY_CHUNKS = 2;    // In a row of Q or K, padded.
layout(constant_id = 7) const uint VALUE_CHUNKS = 2;  // In a row of V, padded.
layout(constant_id = 8) const bool SPLIT = false;
layout(constant_id = 9) const bool WHOLE_K = true;
layout(constant_id = 10) const bool WHOLE_V = true;
layout(constant_id = 11) const bool LIMITED = false;
layout(constant_id = 12) const bool CAPPED = false;
// For GPUs with few registers: nothing is in flight from one step to the next, and masks wait until they are needed.
layout(constant_id = 13) const bool LEAN = false;

SIZE(rows)
SIZE(keys)
SIZE(key_size)
SIZE(value_size)
SIZE(scale_bits)
SIZE(cap_bits)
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
const uint PARTS_AT_ONCE = LEAN ? 1 : OWN_QUADS > 2 ? 2 : 8 / OWN_QUADS;
const uint K_LOADS = (KEYS * KEY_CHUNKS + THREADS - 1) / THREADS, V_LOADS = (KEYS * VALUE_CHUNKS + THREADS - 1) / THREADS;

shared uvec4 q_tile[ROWS * K_PITCH];
shared uvec4 kv_tile[KEYS * (K_PITCH > V_PITCH ? K_PITCH : V_PITCH)];  // K, and then V in its place.
shared uvec4 weight_tile[ROWS * WEIGHT_PITCH];
shared float row_parts[ROWS][LANES + 1];
shared uint last_limit;

#define SPARE_WORD last_limit
#include "lib/splits.glsl"

#define OWN_LANE (THREAD % LANES)
#define OWN_ROW(i) (THREAD / LANES + (i) * TEAMS)
#define FOR_EACH_LANE(statement)                                                     \
    if (LEAN) {                                                                      \
        [[dont_unroll]] for (uint four = 0; four < LANES; four += 4)                 \
            [[unroll]] for (uint at = 0; at < 4; ++at) {                             \
                const uint other = four + at;                                        \
                statement;                                                           \
            }                                                                        \
    } else {                                                                         \
        [[unroll]] for (uint other = 0; other < LANES; ++other) statement;           \
    }

uvec4 k_ahead[K_LOADS], v_ahead[V_LOADS];
float scores[OWN_ROWS][CHUNK];
float tops[OWN_ROWS], totals[OWN_ROWS];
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

void fetch_first(const uint head, const uint first) {
    if (LEAN) return;
    fetch_keys(head, first);
    fetch_values(head, first);
}

float mask_at(const uint row, const uint key) { return read_mask(row * keys() + min(key, keys() - 1)); }

// Only the first `wanted` rows are kept, and the rest become zeros.
#define PUBLISH(ahead, loads, chunks, pitch, wanted)                                                              \
    [[unroll]] for (uint i = 0; i < loads; ++i) {                                                                 \
        const uint item = THREAD + i * THREADS, row = item / chunks;                                              \
        const bool is_kept = wanted >= KEYS || row < wanted;                                                      \
        if (item < KEYS * chunks) kv_tile[row * pitch + item % chunks] = mix(uvec4(0), ahead[i], bvec4(is_kept)); \
    }

// While a row has seen no key, every weight must be 0 rather than exp(-inf + inf).
float shift_of(const float top) { return floatBitsToUint(top) == 0xFF800000u ? 0.0 : top; }

// A row's part is its quads, and then its maximum and its sum.
uint part_start(const uint tile_index, const uint split, const uint i) {
    return ((tile_index * splits().x + split) * ROWS + OWN_ROW(i)) * (VALUE_QUADS + 1);
}

void store_part(const uint start, const uint i) {
    [[unroll]] for (uint j = 0; j < OWN_QUADS; ++j)
        if (OWN_LANE + j * LANES < VALUE_QUADS) Partials(partial_sums()).at[start + OWN_LANE + j * LANES] = results[i][j];
    if (OWN_LANE == 0) Partials(partial_sums()).at[start + VALUE_QUADS] = vec4(tops[i], totals[i], 0.0, 0.0);
}

void combine_parts(const uint tile_index, const uint parts, const uint i) {
    tops[i] = -INFINITY;
    totals[i] = 0.0;
    [[unroll]] for (uint j = 0; j < OWN_QUADS; ++j) results[i][j] = vec4(0.0);
    [[dont_unroll]] for (uint first = 0; first < parts; first += PARTS_AT_ONCE) {
        vec2 sums[PARTS_AT_ONCE];  // Loaded together, so that they wait for memory together.
        vec4 quads[PARTS_AT_ONCE][OWN_QUADS];
        float top = tops[i];
        [[unroll]] for (uint part = 0; part < PARTS_AT_ONCE; ++part) {
            const uint start = part_start(tile_index, min(first + part, parts - 1), i);
            sums[part] = Partials(partial_sums()).at[start + VALUE_QUADS].xy;
            [[unroll]] for (uint j = 0; j < OWN_QUADS; ++j)
                quads[part][j] = Partials(partial_sums()).at[start + min(OWN_LANE + j * LANES, VALUE_QUADS - 1)];
            top = max(top, sums[part].x);
        }
        const float shift = shift_of(top), decay = exp_below_one(tops[i] - shift);
        tops[i] = top;
        totals[i] *= decay;
        [[unroll]] for (uint j = 0; j < OWN_QUADS; ++j) results[i][j] *= decay;
        [[unroll]] for (uint part = 0; part < PARTS_AT_ONCE; ++part) {
            const bool is_new = first + part < parts;
            const float weight = exp_below_one(sums[part].x - shift);
            totals[i] += is_new ? weight * sums[part].y : 0.0;
            [[unroll]] for (uint j = 0; j < OWN_QUADS; ++j)
                results[i][j] += mix(vec4(0.0), weight * quads[part][j], bvec4(is_new));
        }
    }
}

void main() {
    const uint tile_index = SPLIT ? divide(workgroup(), splits()) : workgroup();
    const uint split = SPLIT ? remainder(workgroup(), tile_index, splits()) : 0;
    const uint head = divide(tile_index, row_tiles()), first_row = remainder(tile_index, head, row_tiles()) * ROWS;
    // The later splits of a cache that is far from full have nothing to do, so they look at the limits first.
    const bool fetches_early = !(SPLIT && LIMITED) || split == 0;
    if (fetches_early) fetch_first(head, split * KEYS);

    uint own_rows[OWN_ROWS], limits[OWN_ROWS];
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
    // Combining costs about as much as a step, so two steps are left to one workgroup.
    const uint parts = SPLIT && end > 2 * KEYS ? min((end + KEYS - 1) / KEYS, splits().x) : 1, stride = parts * KEYS;
    if (split >= parts) return;
    if (!fetches_early) fetch_first(head, split * KEYS);

    [[dont_unroll]] for (uint first = split * KEYS; first < end; first += stride) {
        const uint own_key = first + OWN_LANE * CHUNK;
        float masks[OWN_ROWS][CHUNK];
        [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i)
            [[unroll]] for (uint j = 0; j < CHUNK; ++j) masks[i][j] = LEAN ? 0.0 : mask_at(own_rows[i], own_key + j);
        if (LEAN) fetch_keys(head, first);
        PUBLISH(k_ahead, K_LOADS, KEY_CHUNKS, K_PITCH, KEYS)
        barrier();
        if (LEAN) fetch_values(head, first);
        else if (first + stride < end) fetch_keys(head, first + stride);
        compute_scores();

        [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i) {
            float top = tops[i];
            [[unroll]] for (uint j = 0; j < CHUNK; ++j) {
                float score = scores[i][j] * uintBitsToFloat(scale_bits());
                if (CAPPED) score = tanh_float32(score) * uintBitsToFloat(cap_bits());
                if (LEAN) masks[i][j] = mask_at(own_rows[i], own_key + j);
                scores[i][j] = own_key + j < limits[i] ? score + masks[i][j] : -INFINITY;
                top = max(top, scores[i][j]);
            }
            row_parts[OWN_ROW(i)][OWN_LANE] = top;
        }
        barrier();
        // A cache may hold anything beyond the limit, and a weight of zero does not cancel an infinity.
        const uint filled = LIMITED ? end - first : KEYS;
        PUBLISH(v_ahead, V_LOADS, VALUE_CHUNKS, V_PITCH, filled)
        if (!LEAN && first + stride < end) fetch_values(head, first + stride);

        [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i) {
            float top = tops[i];
            FOR_EACH_LANE(top = max(top, row_parts[OWN_ROW(i)][other]))
            const float shift = shift_of(top), decay = exp_below_one(tops[i] - shift);
            tops[i] = top;
            totals[i] *= decay;
            [[unroll]] for (uint j = 0; j < OWN_QUADS; ++j) results[i][j] *= decay;
            [[unroll]] for (uint j = 0; j < CHUNK; ++j) {
                scores[i][j] = exp_below_one(scores[i][j] - shift);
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
        totals[i] = 0.0;
        FOR_EACH_LANE(totals[i] += row_parts[OWN_ROW(i)][other])
    }
    if (parts > 1) {
        [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i)
            if (first_row + OWN_ROW(i) < rows()) store_part(part_start(tile_index, split, i), i);
        if (!arrives_last(tile_index, parts)) return;
        [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i)
            if (first_row + OWN_ROW(i) < rows()) combine_parts(tile_index, parts, i);
    }
    [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i) {
        const float total = totals[i] == 0.0 ? 1.0 : totals[i];
        [[unroll]] for (uint j = 0; j < OWN_QUADS; ++j) {
            const uint at = (OWN_LANE + j * LANES) * 4;
            if (first_row + OWN_ROW(i) < rows() && at < value_size())
                write_quad(own_rows[i] * value_size() + at, results[i][j] / total, value_size() - at);
        }
    }
}
