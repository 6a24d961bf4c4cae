"""The loops around the microkernel: the panels of a task's block of a product, and its epilogue."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from devfw.ir import Constant
from devfw.ir.dtypes import UINT8, DType
from devfw.kit import ceil_div
from devfw_cpu.codegen.jit import Routine
from devfw_cpu.codegen.values import ADDRESS, Index, Pointer, Value, concatenate
from devfw_cpu.kernels import decoding
from devfw_cpu.kernels.access import Cursor, evaluate, finish, is_cheap, prefetch
from devfw_cpu.kernels.blocks import Sizes, choose_blocks, weights_stay
from devfw_cpu.kernels.codes import Format
from devfw_cpu.kernels.panels import Dense
from devfw_cpu.kernels.step import Build, Packing, Span, Step
from devfw_cpu.kernels.tiles import Product, Tiles, microkernel

_ROWS_AHEAD = 2  # Of the epilogue, which prefetches what it will read and write.
_SHALLOW = 256
_SPILL_COST = 6  # Passing a sum through memory costs about as much as this many steps of the product.
_LARGE = 1 << 20  # Multiplications in a product that is worth a longer compile.


# Writes the addresses of some rows' runs, for one batch. Gives the first row, if all the rows follow it in memory.
FillTable = Callable[[Step, Pointer, Value, Span], Pointer | None]
Locate = Callable[[Index, Index, Index, int], Cursor]  # From batch, row, column and lanes to the result's element.
Weights = Callable[[Step], Pointer]


def packed_weights(build: Build, packing: Packing) -> Weights | None:
    """The anchor's second input, packed once, if it is a constant."""
    place = build.kernel.operands[1].plain
    if place is None or not isinstance(build.anchor.inputs[1], Constant):
        return None
    return lambda code: code.packed(place.buffer, packing, UINT8)


class Unpacked(NamedTuple):
    """The anchor's second input where it is no constant, and so is laid out in panels at each run."""

    locate: Locate  # It takes `k` for the row.


def _pack_panel(
    build: Build, sizes: Sizes, right: Unpacked, panel: Pointer, batch: Index, ks: Span, start: Value
) -> None:
    """Fill `panel` with the rows `ks` of the panel whose first column is `start`."""
    code, dtype = build.steps[-1], panel.dtype
    width, lanes = code.isa.panel_width(dtype), code.lanes_for(sizes.columns, dtype)
    columns = Span(start, (start + width).at_most(code.size(sizes.columns)))
    with code.loop(*ks) as k:
        line = panel + (k - ks.start) * width
        if lanes < code.isa.lanes(dtype):
            line.store(code.constant(0, dtype, width))  # Stale bits might be subnormal, and so very slow.
        with code.vectors(columns, sizes.columns, lanes) as (count, column):
            value = evaluate(code, build.kernel.operands[1], right.locate(batch, k, column, lanes))
            (line + (_slot(code, dtype, lanes, count, column) - start)).store(value)


def _pack_by_a_step(build: Build, sizes: Sizes, right: Unpacked) -> Weights:
    code, dtype = build.step(), build.anchor.dtype
    width, depth = code.isa.panel_width(dtype), sizes.taps * sizes.depth
    grid = (sizes.batches, ceil_div(sizes.columns, width))
    buffer = build.workspace(dtype, grid[0] * grid[1] * depth * width)
    batches, panels = code.divide(grid, build.blocks(grid, cost=depth * width))
    with code.loop(*batches) as batch, code.loop(*panels) as panel:
        home = code.pointer(buffer) + (batch * code.size(grid[1]) + panel) * code.size(depth) * width
        _pack_panel(build, sizes, right, home, batch, Span(0, code.size(depth)), panel * width)
    return lambda code: code.pointer(buffer).to(UINT8)


def pack_each_run(build: Build, sizes: Sizes, form: Format, locate: Locate) -> Weights | Unpacked:
    """A step packs the panels that tasks share. One that a single task needs is left to it, and stays in the cache."""
    right, is_shared = Unpacked(locate), choose_blocks(sizes, form, build.machine).rows < sizes.rows
    return _pack_by_a_step(build, sizes, right) if is_shared else right


def _slot(code: Step, dtype: DType, lanes: int, count: Value, column: Value) -> Value:
    """Where panels and sums hold a vector of columns. Fewer columns than fill a register lie in their own order."""
    return count if lanes >= code.isa.lanes(dtype) else column


def write_sums(build: Build, sums: Pointer, stride: Index, block: Sequence[Span], sizes: Sizes, locate: Locate) -> None:
    """Run the epilogue over a `block` of one batch, some rows and some columns."""
    code, (batch, rows, columns) = build.steps[-1], block
    # Two registers at a time hide the latency of a long epilogue.
    pair = 2 * code.isa.lanes(sums.dtype)
    lanes = code.lanes_for(sizes.columns, sums.dtype) if sizes.columns % pair else pair
    with code.loop(*rows) as row, code.vectors(columns, sizes.columns, lanes) as (count, column):
        if sizes.rows * sizes.columns * sums.dtype.itemsize > build.machine.l2_bytes // 2:
            ahead = (row + _ROWS_AHEAD).at_most(code.size(sizes.rows - 1))
            prefetch(code, build.kernel.writes, locate(batch.start, ahead, column, lanes))
        line = sums + ((row - rows.start) * stride - columns.start)
        total = (line + _slot(code, sums.dtype, lanes, count, column)).load(lanes)
        finish(code, build.kernel.writes, locate(batch.start, row, column, lanes), total)


def panel_routine(
    code: Step, dtype: DType, columns: int, column: Value, make: Callable[[int], Routine] | None = None
) -> Value:
    """The microkernel for the panel that starts at `column`. The last may need fewer vectors, which `make` is given."""
    isa, width = code.isa, code.isa.panel_width(dtype)
    last = int(ceil_div((columns - 1) % width + 1, isa.lanes(dtype)))
    others = isa.tile_vectors if columns > width else last
    make = make or partial(microkernel, isa, dtype)
    routines = [code.routine(make(vectors)) for vectors in (others, last)]
    return (column + width < code.size(columns)).select(*routines)


class Gemm:
    """Writes a product into the last step. A task takes a block of rows by a few panels."""

    def __init__(self, build: Build, sizes: Sizes, form: Format, weights: Weights | Unpacked, locate: Locate) -> None:
        self._build, self._sizes, self._form, self._locate = build, sizes, form, locate
        self._code = code = build.steps[-1]
        self._blocks = blocks = choose_blocks(sizes, form, build.machine)
        self._width = code.isa.panel_width(form.dtype)
        grid = (sizes.batches, sizes.rows, sizes.columns)
        self._batch, self._rows, self._columns = code.divide(grid, (1, blocks.rows, blocks.columns))
        self._in_registers = self._finishes_in_registers()
        if self._in_registers:  # The last block steps back until it holds a whole tile.
            last_start = code.size(sizes.rows - code.isa.tile_rows)
            self._rows = Span(code.index(self._rows.start).at_most(last_start), self._rows.stop)
        panel_bytes = sizes.taps * sizes.depth * form.chunk_bytes // form.group
        self._panel_bytes = code.size(panel_bytes)
        matrix_bytes = code.size(ceil_div(sizes.columns, self._width) * panel_bytes)
        self._matrix = weights if isinstance(weights, Unpacked) else weights(code) + self._batch.start * matrix_bytes

    def _finishes_in_registers(self) -> bool:
        """Whether to write the tile out inside this step, with its epilogue.

        In a shallow product, that hides the traffic of the result behind the arithmetic. It takes longer to compile,
        and the last tile repeats some rows.
        """
        sizes, blocks, tile = self._sizes, self._blocks, self._code.isa.tile_rows
        depth, repeated = sizes.taps * sizes.depth, -sizes.rows % tile
        fits = (blocks.taps, blocks.depth) == (sizes.taps, sizes.depth) and sizes.columns % self._width == 0
        pays = depth <= _SHALLOW and repeated * depth < _SPILL_COST * sizes.rows and math.prod(sizes) >= _LARGE
        return fits and pays and sizes.rows >= tile and is_cheap(self._build.kernel.writes)

    def write(self, fill: FillTable) -> None:
        code, sizes, blocks, dtype = self._code, self._sizes, self._blocks, self._form.dtype
        table = code.scratch(ADDRESS, blocks.rows * sizes.taps)
        sums, sums_stride = code.scratch(dtype, blocks.rows * blocks.columns), code.size(blocks.columns)
        left = fill(code, table, code.index(self._batch.start), self._rows)
        taps, depth, tap_block, depth_block = map(code.size, (sizes.taps, sizes.depth, blocks.taps, blocks.depth))
        with code.loop(0, taps, tap_block) as tap, code.loop(0, depth, depth_block) as k:
            tap_count, k_count = (taps - tap).at_most(tap_block), (depth - k).at_most(depth_block)
            first, count = tap * depth + k, tap_count * k_count
            start, extent = self._bytes(first), self._bytes(count)
            with code.loop(*self._columns, self._width) as column:
                product = Product(
                    table=table + tap,
                    table_stride=taps,
                    rows=self._rows.stop - self._rows.start,
                    taps=tap_count,
                    offset=k,
                    depth=k_count,
                    panel=self._panel(column, first, count),
                    sums=sums + (column - self._columns.start),
                    sums_stride=sums_stride,
                    accumulate=start,
                )
                if left and self._streams_rows():
                    product = product.fetching_one(*self._share_of_next_rows(left, column))
                elif isinstance(self._matrix, Pointer):
                    product = product.fetching_one(self._matrix + self._next_panel(column, start, extent), extent)
                if self._in_registers:
                    self._finish_tiles(product._replace(taps=sizes.taps, table_stride=sizes.taps, offset=0), column)
                else:
                    code.call(panel_routine(code, dtype, sizes.columns, column), *product)
        if not self._in_registers:
            write_sums(self._build, sums, sums_stride, (self._batch, self._rows, self._columns), sizes, self._locate)

    def _finish_tiles(self, product: Product, column: Value) -> None:
        code, isa, writes = self._code, self._code.isa, self._build.kernel.writes
        tiles = Tiles(code, product, isa.tile_vectors)
        with code.loop(0, product.rows, isa.tile_rows) as count:
            first = count.at_most(product.rows - isa.tile_rows)
            rows = (self._rows.start + first + row for row in range(isa.tile_rows))
            cursors = [self._locate(self._batch.start, row, column, self._width) for row in rows]
            for at in cursors:
                prefetch(code, writes, at)
            sums = tiles.zeros(isa.tile_rows)
            tiles.add_to(sums, first)
            for row, at in enumerate(cursors):
                line = sums[row * isa.tile_vectors : (row + 1) * isa.tile_vectors]
                finish(code, writes, at, concatenate([total.value for total in line]))

    def _bytes(self, depth: Value) -> Value:
        """The size of `depth` steps of a panel."""
        return depth // self._form.group * self._form.chunk_bytes

    def _panel_start(self, column: Index) -> Value:
        return self._code.index(column) // self._width * self._panel_bytes

    def _panel(self, column: Value, first: Value, count: Value) -> Pointer:
        """`count` steps of a panel, as the microkernel reads them."""
        code, form, blocks = self._code, self._form, self._blocks
        if isinstance(self._matrix, Unpacked):
            room, ks = code.scratch(form.dtype, blocks.taps * blocks.depth * self._width), Span(first, first + count)
            _pack_panel(self._build, self._sizes, self._matrix, room, self._batch.start, ks, column)
            return room
        stored = self._matrix + (self._panel_start(column) + self._bytes(first))
        if isinstance(form, Dense) and form.stored == form.dtype:
            return stored.to(form.dtype)
        room = code.scratch(form.dtype, blocks.depth * self._width)
        code.call(code.routine(decoding.expander(form)), stored, count // form.group, room)
        return room

    def _next_panel(self, column: Value, start: Value, extent: Value) -> Value:
        """After a task's last panel come its next block of k, and then most likely the next task.

        This never points past the matrix, because prefetching a page that is not mapped is very slow.
        """
        following = column + self._width
        beside = self._panel_start(column) + self._panel_bytes
        deeper = self._panel_start(self._columns.start) + start + extent
        next_task = (following < self._code.size(self._sizes.columns)).select(beside, 0)
        restart = (start + extent < self._panel_bytes).select(deeper, next_task)
        return (following < self._columns.stop).select(beside + start, restart)

    def _streams_rows(self) -> bool:
        sizes, dtype, machine = self._sizes, self._form.dtype, self._build.machine
        return weights_stay(sizes, dtype, machine) and sizes.rows * sizes.depth * dtype.itemsize > machine.l2_bytes

    def _share_of_next_rows(self, left: Pointer, column: Value) -> tuple[Pointer, Value]:
        """The part of the next task's rows that the panel at `column` should prefetch, and its bytes."""
        code, sizes, count = self._code, self._sizes, self._rows.stop - self._rows.start
        share = count * code.size(sizes.depth // ceil_div(sizes.columns, self._width))
        first = code.index(self._rows.stop).at_most(code.size(sizes.rows) - count)
        return left + (first * code.size(sizes.depth) + column // self._width * share), share * left.dtype.itemsize
