// The two products of attention.comp in registers.

// K's rows are shuffled in shared memory, so that neighbouring lanes read neighbouring rows yet own four keys in a row.
uint key_of_row(const uint row) { return row % LANES * CHUNK + row / LANES; }

uvec4 weight_chunk(const uint i) { return chunk_of_floats(scores[i][0], scores[i][1], scores[i][2], scores[i][3]); }

void compute_scores() {
    [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i)
        [[unroll]] for (uint j = 0; j < CHUNK; ++j) scores[i][j] = 0.0;
    [[dont_unroll]] for (uint chunk = 0; chunk < KEY_CHUNKS; ++chunk) {
        [[unroll]] for (uint j = 0; j < CHUNK; ++j) {
            const vec4 key = uintBitsToFloat(kv_tile[(j * LANES + OWN_LANE) * K_PITCH + chunk]);
            [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i)
                scores[i][j] = add_products(scores[i][j], uintBitsToFloat(q_tile[OWN_ROW(i) * K_PITCH + chunk]), key);
        }
    }
}

void add_weighted_values() {
    [[dont_unroll]] for (uint chunk = 0; chunk < LANES; ++chunk) {
        vec4 weights[OWN_ROWS];
        [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i)
            weights[i] = uintBitsToFloat(weight_tile[OWN_ROW(i) * WEIGHT_PITCH + chunk]);
        [[unroll]] for (uint j = 0; j < OWN_QUADS; ++j) {
            const uint quad = min(OWN_LANE + j * LANES, VALUE_QUADS - 1);
            [[unroll]] for (uint key = 0; key < CHUNK; ++key) {
                const vec4 value = uintBitsToFloat(kv_tile[(chunk * CHUNK + key) * V_PITCH + quad]);
                [[unroll]] for (uint i = 0; i < OWN_ROWS; ++i) results[i][j] += weights[i][key] * value;
            }
        }
    }
    barrier();
}
