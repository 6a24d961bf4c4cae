// The fused tail of a float kernel. It takes four neighbouring results, or where rows are ragged just .x.

layout(constant_id = 3) const bool WRITES_QUADS = true;

void write(const uint index, const vec4 result) {}

// `left` is how many results the row has from `index` on.
void write_quad(const uint index, const vec4 results, const uint left) {
    if (WRITES_QUADS) {
        write(index, results);
    } else {
        [[dont_unroll]] for (uint i = 0; i < min(left, 4u); ++i) write(index + i, vec4(results[i]));
    }
}
