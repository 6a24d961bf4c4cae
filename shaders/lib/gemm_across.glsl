// Operands of gemm.comp whose neighbours in memory are rows, not steps of k, as in the gradient of a weight. An
// invocation reads a block of four rows by one chunk, and turns it in its registers. The hooks go by [batch, k, row].
//
// In a convolution it is the pictures that are neighbours. Its rows are then numbered by [pixel, picture], and the hook
// goes by [pixel, channel, picture].

layout(constant_id = 30) const uint ACROSS_A = 0;  // How many rows one read gives: 4, 1, or 0 for the usual reads.
layout(constant_id = 31) const uint ACROSS_B = 0;

DIVISOR(pictures)
SIZE(pixels)

vec4 read_a_across(const uint index) { return vec4(0.0); }
vec4 read_b_across(const uint index) { return vec4(0.0); }

const uint A_QUADS = TILE_M / 4;
const uint A_BLOCKS = (A_QUADS * STEP_CHUNKS + THREADS - 1) / THREADS;
const uint B_BLOCKS = (QUADS * STEP_CHUNKS + THREADS - 1) / THREADS;

struct Block {
    vec4 steps[CHUNK];
};
Block a_blocks[A_BLOCKS], b_blocks[B_BLOCKS];
uint a_first, b_first;  // The index of an invocation's rows at k = 0.
uint a_last, b_last;  // Of its four rows, the last that exists.
uvec3 a_corner;

// Neighbouring invocations take neighbouring quads of rows. Where there are too few blocks for all, the first
// invocations take A's and the others B's.
uint a_chunk(const uint i) { return (THREAD + i * THREADS) / A_QUADS; }
uint b_chunk(const uint i) { return ((THREAD + THREADS / 2) % THREADS / QUADS) + i * THREADS / QUADS; }

// A's rows are shuffled in shared memory as B's are, which keeps the stores off each other's banks.
// With OUTER they lie as they come, and this undoes `row_of_line`.
uint row_in_tile(const uint row) {
    if (ACROSS_A == 0) return row;
    if (OUTER) return (row / WORKERS_M / 4 * WORKERS_M + row % WORKERS_M) * 4 + row / WORKERS_M % 4;
    return row % A_QUADS * 4 + row / A_QUADS;
}

// The row of the result that the shader's row `m` stands for.
uint result_row(const uint m) {
    if (ACROSS_A == 0 || WINDOW_RANK == 0) return m;
    const uint pixel = divide(m, pictures());
    return remainder(m, pixel, pictures()) * pixels() + pixel;
}

void locate_blocks(const uint batch, const uint first_m, const uint first_n) {
    const uint m = min(first_m + THREAD % A_QUADS * 4, (rows() - 1) & ~3u);
    const uint n = min(first_n + THREAD % QUADS * 4, (columns() - 1) & ~3u);
    a_first = batch * depth() * rows() + m;
    b_first = batch * depth() * columns() + n;
    a_last = rows() - 1 - m;
    b_last = columns() - 1 - n;
    if (ACROSS_A != 0 && WINDOW_RANK != 0) {
        const uint pixel = divide(m, pictures());
        a_corner = window_at(pixel).yzw;
        a_first = (batch * a_batch_stride() + pixel_offset(a_corner)) * pictures().x + remainder(m, pixel, pictures());
    }
}

#define FOUR_ROWS(hook, width, index, last)                                                       \
    (width == 4 ? hook(index)                                                                     \
                : vec4(hook(index).x, hook(index + min(1, last)).x, hook(index + min(2, last)).x, \
                       hook(index + min(3, last)).x))

void fetch_blocks(const uint first_k, const uint end) {
    [[unroll]] for (uint element = 0; element < CHUNK; ++element) {
        [[unroll]] for (uint i = 0; i < (ACROSS_A == 0 ? 0 : A_BLOCKS); ++i) {
            const uint k = first_k + a_chunk(i) * CHUNK + element;
            bool wanted = all(bvec2(k < end, a_chunk(i) < STEP_CHUNKS));
            uint index = a_first + k * rows();
            if (WINDOW_RANK != 0) {
                const uvec4 tap = tap_at(k);
                wanted = all(bvec2(wanted, all(lessThan(a_corner + tap.yzw, image()))));
                index = a_first + tap.x * pictures().x;
            }
            a_blocks[i].steps[element] = vec4(0.0);
            if (wanted) a_blocks[i].steps[element] = FOUR_ROWS(read_a_across, ACROSS_A, index, a_last);
        }
        [[unroll]] for (uint i = 0; i < (ACROSS_B == 0 ? 0 : B_BLOCKS); ++i) {
            const uint k = first_k + b_chunk(i) * CHUNK + element, index = b_first + k * columns();
            b_blocks[i].steps[element] = vec4(0.0);
            if (all(bvec2(k < end, b_chunk(i) < STEP_CHUNKS)))
                b_blocks[i].steps[element] = FOUR_ROWS(read_b_across, ACROSS_B, index, b_last);
        }
    }
}

uvec4 chunk_of_row(const Block block, const uint row) {
    uvec4 chunk;
    [[unroll]] for (uint word = 0; word < 4; ++word) {
#ifdef COOPERATIVE
        chunk[word] = packHalf2x16(vec2(block.steps[2 * word][row], block.steps[2 * word + 1][row]));
#else
        chunk[word] = floatBitsToUint(block.steps[word][row]);
#endif
    }
    return chunk;
}

// Outer products take the blocks unturned, with k in the order of `put`.
void put_block(const uint start, const uint quads, const uint chunk, const Block block) {
    if (chunk >= STEP_CHUNKS) return;
    [[unroll]] for (uint k = 0; k < CHUNK; ++k)
        tile[start + (k * STEP_CHUNKS + chunk) * (quads + 1) + THREAD % quads] = floatBitsToUint(block.steps[k]);
}

void publish_blocks() {
    if (OUTER) {
        [[unroll]] for (uint i = 0; i < (ACROSS_A == 0 ? 0 : A_BLOCKS); ++i) put_block(0, A_QUADS, a_chunk(i), a_blocks[i]);
        [[unroll]] for (uint i = 0; i < (ACROSS_B == 0 ? 0 : B_BLOCKS); ++i) put_block(B_START, QUADS, b_chunk(i), b_blocks[i]);
        return;
    }
    [[unroll]] for (uint row = 0; row < 4; ++row) {
        [[unroll]] for (uint i = 0; i < (ACROSS_A == 0 ? 0 : A_BLOCKS); ++i) {
            const uint at = (row * A_QUADS + THREAD % A_QUADS) * PITCH + a_chunk(i);
            if (a_chunk(i) < STEP_CHUNKS) tile[at] = chunk_of_row(a_blocks[i], row);
        }
        [[unroll]] for (uint i = 0; i < (ACROSS_B == 0 ? 0 : B_BLOCKS); ++i) {
            const uint at = B_START + line_of_column(THREAD % QUADS * 4 + row) * PITCH + b_chunk(i);
            if (b_chunk(i) < STEP_CHUNKS) tile[at] = chunk_of_row(b_blocks[i], row);
        }
    }
}
