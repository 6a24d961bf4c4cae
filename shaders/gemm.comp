// A matrix product, or a convolution as one: C[m, n] = sum over k of A[m, k] * B[n, k].
//
// A workgroup owns a tile of C and walks along k, with the next step's loads in flight in registers. Small
// problems need more parallelism than C has, so k is also split: among SLICES teams within the workgroup, and with
// SPLIT among workgroups. A worker is an invocation, or with COOPERATIVE a subgroup.
#version 460
#include "lib/cooperative.glsl"
#include "lib/prelude.glsl"
#include "lib/chunks.glsl"
#include "lib/epilogue.glsl"
#include "lib/packed.glsl"

layout(constant_id = 4) const uint TILE_M = 16;
layout(constant_id = 5) const uint TILE_N = 16;
layout(constant_id = 6) const uint STEP_CHUNKS = 2;
layout(constant_id = 7) const uint WORKERS_M = 1;
layout(constant_id = 8) const uint WORKERS_N = 1;
layout(constant_id = 9) const uint SLICES = 1;
layout(constant_id = 10) const bool OUTER = false;  // See lib/gemm_scalar.glsl.
layout(constant_id = 11) const uint PASSES = 1;  // The sums leave through shared memory, in this many bands of rows.
layout(constant_id = 12) const uint SHARED_CHUNKS = 1;
layout(constant_id = 13) const bool SPLIT = false;
layout(constant_id = 14) const bool WHOLE_A = true;
layout(constant_id = 15) const bool WHOLE_B = true;
layout(constant_id = 16) const uint WINDOW_RANK = 0;  // 0 for a matmul; a 1-D convolution comes as 2-D.
layout(constant_id = 18) const uint BAND = 1;  // So many rows of tiles are walked together, and share B in the cache.
layout(constant_id = 19) const bool EVEN = false;  // Whether the depth is a whole number of steps.
layout(constant_id = 20) const bool REFETCHES = false;  // With EVEN: the last step fetches itself, and none branches.
layout(constant_id = 21) const bool WRITES_FOUR = false;  // See `write_in_fours`.
layout(constant_id = 22) const bool TAP_BITS = false;  // For windows whose three sides add up to 32 at most. See `inside`.
layout(constant_id = 23) const uint STREAMS = 0;  // See lib/gemm_streamed.glsl.

SIZE(rows)
SIZE(columns)
SIZE(depth)
SIZE(b_pitch)
SIZE(out_pitch)
SIZE(a_batch_stride)
SIZE(out_batch_stride)
DIVISOR(tiles_m)
DIVISOR(tiles_n)
SIZE(split_depth)

SIZE3(image)
SIZE3(window)
SIZE3(stride)
SIZE3(dilation)
SIZE3(padding)
SIZE(channels)
DIVISOR(group_channels)
DIVISOR(out_height)
DIVISOR(out_width)
DIVISOR(out_depth)

uvec4 read_a(const uint index) { return uvec4(0); }
uvec4 read_b(const uint index) { return uvec4(0); }
void write_four(const uvec4 indices, const mat4 results) {}
uint index_of_quad(const uvec4 indices, const uint i) { return indices[i]; }
float lane_of_quad(const mat4 results, const uint i, const uint j) { return results[i][j]; }
CHUNK_READER(matrix_chunk, read_a, WHOLE_A)
CHUNK_READER(weight_chunk, read_b, WHOLE_B)

const uint PITCH = STEP_CHUNKS + 1, STEP = STEP_CHUNKS * CHUNK;
const uint LOAD_ROWS = THREADS / STEP_CHUNKS;
const uint A_LOADS = (TILE_M + LOAD_ROWS - 1) / LOAD_ROWS, B_LOADS = (TILE_N + LOAD_ROWS - 1) / LOAD_ROWS;
const uint B_START = TILE_M * PITCH;
const uint QUADS = TILE_N / 4, SUM_PITCH = QUADS + 1, PASS_ROWS = TILE_M / PASSES;

shared uvec4 tile[SHARED_CHUNKS];

#define SPARE_WORD tile[0].x
#include "lib/splits.glsl"

uint a_start[A_LOADS], b_start[B_LOADS];
uvec3 corner[A_LOADS];  // Of each row's window. Left of the image it wraps around, and so still counts as outside.
uint inside[A_LOADS];  // With TAP_BITS, in its place: a bit for each of the window's planes, rows and columns in the image.
uvec4 a_ahead[A_LOADS], b_ahead[B_LOADS];
// Past the end A is zeros, so any run will do. That saves a branch, 5% on an H100, but takes more registers.
layout(constant_id = 55) const bool OVERFETCHES = false;
Run runs_ahead[B_LOADS];  // Packed weights, in the place of `b_ahead`. Their pitch is 1, so `b_start` is a column.
uint slice, worker_m, worker_n;

// A thread fetches one chunk of each of its lines of an operand. The inner product says which row or column a line is.
void put_whole(const uint start, const uint i, const uvec4 chunk) {
    tile[start + THREAD / STEP_CHUNKS * PITCH + THREAD % STEP_CHUNKS + i * LOAD_ROWS * PITCH] = chunk;
}

#ifdef COOPERATIVE
#include "lib/gemm_cooperative.glsl"
#else
#include "lib/gemm_scalar.glsl"
#endif

uint pixel_offset(const uvec3 at) { return ((at.x * image().y + at.y) * image().z + at.z) * channels(); }

// The picture that row `m` of a convolution belongs to, and the corner of its window.
uvec4 window_at(const uint m) {
    const uint line = divide(m, out_width()), plane = divide(line, out_height());
    const uint picture = WINDOW_RANK == 3 ? divide(plane, out_depth()) : plane;
    const uint z = WINDOW_RANK == 3 ? remainder(plane, picture, out_depth()) : 0;
    const uvec3 at = uvec3(z, remainder(line, plane, out_height()), remainder(m, line, out_width()));
    return uvec4(picture, at * stride() - padding());
}

// How far step `k` lies from a window's corner: in elements, and in pixels on each axis.
uvec4 tap_at(const uint k) {
    const uint tap = divide(k, group_channels()), line = tap / window().z;
    const uint z = WINDOW_RANK == 3 ? line / window().y : 0;
    const uvec3 reach = uvec3(z, line - z * window().y, tap % window().z) * dilation();
    return uvec4(pixel_offset(reach) + remainder(k, tap, group_channels()), reach);
}

// The bit of each axis's first tap.
uvec3 first_bits() { return uvec3(window().y + window().z, window().z, 0); }

uint bits_inside(const uvec3 corner) {
    uint bits = 0;
    [[unroll]] for (uint z = 0; z < (WINDOW_RANK == 3 ? window().x : 0); ++z)
        bits |= uint(corner.x + z * dilation().x < image().x) << first_bits().x + z;
    [[unroll]] for (uint y = 0; y < window().y; ++y) bits |= uint(corner.y + y * dilation().y < image().y) << first_bits().y + y;
    [[unroll]] for (uint x = 0; x < window().z; ++x) bits |= uint(corner.z + x * dilation().z < image().z) << x;
    return bits;
}

#include "lib/gemm_across.glsl"

// Rows and columns past the edge repeat the last one: their sums are never written.
void locate(const uint batch, const uint first_m, const uint first_n) {
    [[unroll]] for (uint i = 0; i < A_LOADS; ++i) {
        const uint m = min(first_m + row_of_line(THREAD / STEP_CHUNKS + i * LOAD_ROWS), rows() - 1);
        a_start[i] = batch * a_batch_stride();
        if (WINDOW_RANK == 0) {
            a_start[i] += m * depth();
        } else {
            const uvec4 at = window_at(m);
            corner[i] = at.yzw;
            if (TAP_BITS) inside[i] = bits_inside(at.yzw);
            a_start[i] += pixel_offset(corner[i] + uvec3(at.x * image().x, 0, 0));
        }
    }
    [[unroll]] for (uint i = 0; i < B_LOADS; ++i) {
        const uint n = first_n + column_of_line(THREAD / STEP_CHUNKS + i * LOAD_ROWS);
        b_start[i] = (batch * columns() + min(n, columns() - 1)) * b_pitch();
    }
}

bool loads_row(const uint i, const uint tile_rows) {
    return (i + 1) * LOAD_ROWS <= tile_rows || THREAD / STEP_CHUNKS + i * LOAD_ROWS < tile_rows;
}

void fetch_window(const uint first_k, const uint end) {
    [[unroll]] for (uint i = 0; i < A_LOADS; ++i) a_ahead[i] = uvec4(0);
    [[unroll]] for (uint element = 0; element < (WHOLE_A ? 1 : CHUNK); ++element) {
        const uint k = first_k + element;
        const uvec4 tap = tap_at(k);
        const uvec3 bits = uvec3(1) << first_bits() + tap.yzw / dilation();
        const uint needed = (WINDOW_RANK == 3 ? bits.x : 0) | bits.y | bits.z;
        [[unroll]] for (uint i = 0; i < A_LOADS; ++i) {
            const bool is_inside = TAP_BITS ? (inside[i] & needed) == needed : all(lessThan(corner[i] + tap.yzw, image()));
            if (all(bvec3(EVEN || k < end, loads_row(i, TILE_M), is_inside))) {
                const uvec4 got = read_a(a_start[i] + tap.x);
                a_ahead[i] = WHOLE_A ? got : with_element(a_ahead[i], element, got.x);
            }
        }
    }
}

void fetch(const uint first_k, const uint end) {
    const uint k = first_k + THREAD % STEP_CHUNKS * CHUNK;
    const int left = EVEN ? int(CHUNK) : int(end - k);
    fetch_blocks(first_k, end);
    [[unroll]] for (uint i = 0; i < (ACROSS_B == 0 && STREAMS == 0 ? B_LOADS : 0); ++i) {
        if (CODE_BITS == 0) b_ahead[i] = weight_chunk(b_start[i] + k, loads_row(i, TILE_N) ? left : 0);
        else if (!OVERFETCHES)
            runs_ahead[i] = loads_row(i, TILE_N) && left > 0 ? fetch_run(b_start[i], k, CHUNK) : NO_RUN;
        else if (loads_row(i, TILE_N)) runs_ahead[i] = fetch_run(b_start[i], min(k, depth() - CHUNK), CHUNK);
    }
    if (ACROSS_A != 0) return;
    if (WINDOW_RANK != 0) {
        fetch_window(k, end);
    } else {
        [[unroll]] for (uint i = 0; i < A_LOADS; ++i)
            a_ahead[i] = matrix_chunk(a_start[i] + k, loads_row(i, TILE_M) ? left : 0);
    }
}

void publish(const uint first_k) {
    publish_blocks();
    [[unroll]] for (uint i = 0; i < (ACROSS_A == 0 ? A_LOADS : 0); ++i)
        if (loads_row(i, TILE_M)) put(0, TILE_M, i, a_ahead[i]);
    [[unroll]] for (uint i = 0; i < (ACROSS_B == 0 ? B_LOADS : 0); ++i) {
        const uint k = first_k + THREAD % STEP_CHUNKS * CHUNK;
        const uvec4 chunk = CODE_BITS == 0 ? b_ahead[i] : unpack_run(runs_ahead[i], b_start[i], k, CHUNK);
        if (loads_row(i, TILE_N)) put(B_START, TILE_N, i, chunk);
    }
}

void walk(const uint begin, const uint end) {
    fetch(begin, end);
    [[dont_unroll]] for (uint k = begin; k < end; k += STEP) {
        publish(k);
        barrier();
        if (REFETCHES) fetch(min(k + STEP, end - STEP), end);
        else if (!EVEN || k + STEP < end) fetch(k + STEP, end);
        multiply_step();
        barrier();
    }
}

#ifdef COOPERATIVE
#include "lib/fragments.glsl"
#include "lib/gemm_streamed.glsl"
#endif

vec4 sum_at(const uint row, const uint quad) {
    vec4 sum = uintBitsToFloat(tile[row * SUM_PITCH + quad]);
    [[unroll]] for (uint other = 1; other < SLICES; ++other)
        sum += uintBitsToFloat(tile[(other * PASS_ROWS + row) * SUM_PITCH + quad]);
    return sum;
}

// An invocation with many results cannot wait for each one's bias or residual in turn. To spare the branches, one
// that is past the edge writes the last row or quad again.
void write_in_fours(const uint out_start, const uint first_m, const uint first_n) {
    const uint quad = min(THREAD % QUADS, (columns() - first_n) / 4 - 1), gap = THREADS / QUADS;
    [[dont_unroll]] for (uint row = THREAD / QUADS; row < PASS_ROWS && first_m + row < rows(); row += 4 * gap) {
        const uvec4 own = uvec4(row, row + gap, row + 2 * gap, row + 3 * gap), m = min(first_m + own, rows() - 1);
        const mat4 results = mat4(sum_at(own.x, quad), sum_at(own.y, quad), sum_at(own.z, quad), sum_at(own.w, quad));
        write_four(out_start + m * out_pitch() + first_n + quad * 4, results);
    }
}

void main() {
    const uint tile_index = SPLIT ? divide(workgroup(), splits()) : workgroup();
    const uint split = SPLIT ? remainder(workgroup(), tile_index, splits()) : 0;
    const uint line = divide(tile_index, tiles_n()), batch = divide(line, tiles_m());
    const uint tile_m = remainder(line, batch, tiles_m()), band = tile_m - tile_m % BAND;
    const uint in_band = tile_m % BAND * tiles_n().x + remainder(tile_index, line, tiles_n());
    const uint height = BAND == 1 ? 1 : min(BAND, tiles_m().x - band);
    const uint first_m = (band + in_band % height) * TILE_M, first_n = in_band / height * TILE_N;
    const uint begin = split * split_depth(), end = SPLIT ? min(begin + split_depth(), depth()) : depth();
    const uint out_start = batch * out_batch_stride();
    const uint partials = tile_index * splits().x * TILE_M * QUADS;

    worker_n = WORKER % WORKERS_N;
    worker_m = WORKER / WORKERS_N % WORKERS_M;
    slice = SLICES == 1 ? 0 : WORKER / (WORKERS_N * WORKERS_M);
    locate(batch, first_m, first_n);
    locate_blocks(batch, first_m, first_n);
    clear_sums();
#ifdef COOPERATIVE
    if (STREAMS != 0) walk_streaming(batch, first_n, begin, end);
#endif
    if (STREAMS == 0) walk(begin, end);

    [[dont_unroll]] for (uint pass = 0; pass < PASSES; ++pass) {
        if (pass > 0) barrier();
        publish_sums(pass);
        barrier();
        if (WRITES_FOUR) write_in_fours(out_start, first_m + pass * PASS_ROWS, first_n);
        for (uint item = THREAD; !WRITES_FOUR && item < PASS_ROWS * QUADS; item += THREADS) {
            const uint row = item / QUADS, quad = item % QUADS;
            const uint m = first_m + row_in_tile(pass * PASS_ROWS + row), n = first_n + quad * 4;
            if (m >= rows() || n >= columns()) continue;
            const vec4 sum = sum_at(row, quad);
            if (SPLIT) {
                Partials(partial_sums()).at[partials + (split * TILE_M + pass * PASS_ROWS) * QUADS + item] = sum;
            } else {
                write_quad(out_start + result_row(m) * out_pitch() + n, sum, columns() - n);
            }
        }
    }

    if (!SPLIT || !arrives_last(tile_index, splits().x)) return;
    for (uint item = THREAD; item < TILE_M * QUADS; item += THREADS) {
        const uint m = first_m + row_in_tile(item / QUADS), n = first_n + item % QUADS * 4;
        if (m >= rows() || n >= columns()) continue;
        vec4 sum = vec4(0.0);
        for (uint first = 0; first < splits().x; first += 4) {
            vec4 parts[4];  // Loaded together, so that they wait for memory together.
            [[unroll]] for (uint i = 0; i < 4; ++i) {
                parts[i] = vec4(0.0);
                if (first + i < splits().x)
                    parts[i] = Partials(partial_sums()).at[partials + (first + i) * TILE_M * QUADS + item];
            }
            sum += (parts[0] + parts[1]) + (parts[2] + parts[3]);
        }
        write_quad(out_start + result_row(m) * out_pitch() + n, sum, columns() - n);
    }
}
