"""The loops around the microkernel: which block of a product each task takes, and its epilogue."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

from devfw.ir import Constant
from devfw.ir.dtypes import UINT8, DType
from devfw.kit import apply, ceil_div, now, varies
from devfw_cpu.codegen.jit import Routine
from devfw_cpu.codegen.values import ADDRESS, Index, Pointer, Value, concatenate
from devfw_cpu.host import Machine
from devfw_cpu.kernels import decoding
from devfw_cpu.kernels.access import Cursor, evaluate, finish, is_cheap, prefetch
from devfw_cpu.kernels.codes import Format
from devfw_cpu.kernels.panels import Dense
from devfw_cpu.kernels.step import TASK_ELEMENTS, Build, Packing, Span, Step
from devfw_cpu.kernels.tiles import Product, Tiles, microkernel
from devfw_cpu.memory import round_up

DEEPEST_BLOCK = 1024  # Deeper products go in blocks, so that a panel and many rows share the L2 cache.
_WIDEST_BLOCK = 128
_TALLEST_BLOCK = 256
_EDGE_COST = 3  # Each row or column of a block costs about as much as this many more products, even from the cache.
_ROWS_AHEAD = 2  # Of the epilogue, which prefetches what it will read and write.
_SHALLOW = 256
_SPILL_COST = 6  # Passing a sum through memory costs about as much as this many steps of the product.
_LARGE = 1 << 20  # Multiplications in a product that is worth a longer compile.


class Sizes(NamedTuple):
    """`batches` products of [rows][taps * depth] by [taps * depth][columns]."""

    batches: int
    rows: int
    taps: int
    depth: int
    columns: int


class Blocks(NamedTuple):
    rows: int
    taps: int
    depth: int
    columns: int


# Writes the addresses of some rows' runs, for one batch. Gives the first row, if all the rows follow it in memory.
FillTable = Callable[[Step, Pointer, Value, Span], Pointer | None]
Locate = Callable[[Index, Index, Index, int], Cursor]  # From batch, row, column and lanes to the result's element.
Weights = Callable[[Step], Pointer]


def even_block(size: int, most: int, unit: int = 1) -> int:
    return round_up(ceil_div(size, ceil_div(size, max(most, 1))), unit)


def _weights_stay(sizes: Sizes, dtype: DType, machine: Machine) -> bool:
    """Whether the weights stay in L2 while the rows stream past."""
    return sizes.taps * sizes.depth * sizes.columns * dtype.itemsize <= machine.l2_bytes // 4


def choose_blocks(sizes: Sizes, form: Format, machine: Machine, products: int = 1) -> Blocks:
    """The blocks of a task, which may stand for several `products` of that size. They follow the sizes that vary."""
    if not varies(sizes):
        return _best_blocks(sizes, form, machine, products)
    rows, taps, depth, columns = (apply(_block_rule(form, machine, products), axis, *sizes) for axis in range(4))
    if not varies((sizes.taps, sizes.depth)):
        taps, depth = now(taps), now(depth)
    return Blocks(rows, taps, depth, columns)


@cache
def _block_rule(form: Format, machine: Machine, products: int) -> Callable[..., int]:
    def block(axis: int, *sizes: int) -> int:
        return _best_blocks(Sizes(*sizes), form, machine, products)[axis]

    return block


@lru_cache(1024)
def _best_blocks(sizes: Sizes, form: Format, machine: Machine, products: int) -> Blocks:
    itemsize, width, tile = form.dtype.itemsize, machine.isa.panel_width(form.dtype), machine.isa.tile_rows
    depth = even_block(sizes.depth, DEEPEST_BLOCK, form.group)
    taps = even_block(sizes.taps, DEEPEST_BLOCK // sizes.depth)
    widest = even_block(sizes.columns, _WIDEST_BLOCK // min(products, 2), width)
    inner, stays = sizes.taps * sizes.depth * products, products == 1 and _weights_stay(sizes, form.dtype, machine)
    if stays:
        # Then it is the rows and their sums that should stay in L1.
        tallest = max(4 * tile, machine.l1_bytes * 3 // 4 // ((widest + taps * depth) * itemsize))
    else:
        tallest = machine.l2_bytes * 3 // 4 // ((products * widest + taps * depth) * itemsize)
    tallest = even_block(sizes.rows, min(tallest, _TALLEST_BLOCK), tile)

    def duration(block: tuple[int, int]) -> float:
        rows, columns = block
        across, fetch = ceil_div(sizes.columns, columns), machine.isa.fetch_cost
        turns = ceil_div(sizes.batches * ceil_div(sizes.rows, rows) * across, machine.threads)
        column = rows if stays else machine.isa.cost_of_column(rows)
        task = column * columns + _EDGE_COST * (rows + columns) + 4 * TASK_ELEMENTS / inner
        # Rows arrive without a prefetch, but a thread's next task may find them in its cache.
        kept = rows * inner * itemsize <= machine.l2_bytes * 3 // 4
        # Threads never run quite evenly, and the last task may start when the others end.
        return (turns + (machine.threads > 1) / 4) * task + fetch * rows * (ceil_div(turns, across) if kept else turns)

    heights = {even_block(sizes.rows, tallest // parts, tile) for parts in (1, 2, 3, 4, 6, 8)}
    blocks = [(rows, columns) for rows in sorted(heights) for columns in range(width, widest + 1, width)]
    rows, columns = min(blocks, key=duration)
    return Blocks(rows, taps, depth, columns)


def packed_weights(build: Build, packing: Packing) -> Weights | None:
    """The anchor's second input, packed once, if it is a constant."""
    place = build.kernel.operands[1].plain
    if place is None or not isinstance(build.anchor.inputs[1], Constant):
        return None
    return lambda code: code.packed(place.buffer, packing, UINT8)


def pack_each_run(build: Build, sizes: Sizes, locate: Locate) -> Weights:
    """Lay the anchor's second input out in panels by a step. `locate` takes `k` for the row."""
    code, dtype = build.step(), build.anchor.dtype
    width, depth = code.isa.panel_width(dtype), sizes.taps * sizes.depth
    grid = (sizes.batches, ceil_div(sizes.columns, width))
    buffer, lanes = build.workspace(dtype, grid[0] * grid[1] * depth * width), code.lanes_for(sizes.columns, dtype)
    batches, panels = code.divide(grid, build.blocks(grid, cost=depth * width))
    with code.loop(*batches) as batch, code.loop(*panels) as panel, code.loop(0, code.size(depth)) as k:
        line = code.pointer(buffer) + ((batch * code.size(grid[1]) + panel) * code.size(depth) + k) * width
        if lanes < code.isa.lanes(dtype):
            line.store(code.constant(0, dtype, width))  # Stale bits might be subnormal, and so very slow.
        columns = Span(panel * width, (panel * width + width).at_most(code.size(sizes.columns)))
        with code.vectors(columns, sizes.columns, lanes) as (count, column):
            value = evaluate(code, build.kernel.operands[1], locate(batch, k, column, lanes))
            (line + (_slot(code, dtype, lanes, count, column) - columns.start)).store(value)
    return lambda code: code.pointer(buffer).to(UINT8)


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

    def __init__(self, build: Build, sizes: Sizes, form: Format, weights: Weights, locate: Locate) -> None:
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
        self._matrix = weights(code) + self._batch.start * code.size(ceil_div(sizes.columns, self._width) * panel_bytes)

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
            start, extent = self._bytes(tap * depth + k), self._bytes(tap_count * k_count)
            with code.loop(*self._columns, self._width) as column:
                product = Product(
                    table=table + tap,
                    table_stride=taps,
                    rows=self._rows.stop - self._rows.start,
                    taps=tap_count,
                    offset=k,
                    depth=k_count,
                    panel=self._expanded(self._matrix + (self._panel_start(column) + start), k_count),
                    sums=sums + (column - self._columns.start),
                    sums_stride=sums_stride,
                    accumulate=start,
                )
                if left and self._streams_rows():
                    product = product.fetching_one(*self._share_of_next_rows(left, column))
                else:
                    product = product.fetching_one(self._next_panel(column, start, extent), extent)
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

    def _expanded(self, panel: Pointer, depth: Value) -> Pointer:
        code, form = self._code, self._form
        if isinstance(form, Dense) and form.stored == form.dtype:
            return panel.to(form.dtype)
        room = code.scratch(form.dtype, self._blocks.depth * self._width)
        code.call(code.routine(decoding.expander(form)), panel, depth // form.group, room)
        return room

    def _next_panel(self, column: Value, start: Value, extent: Value) -> Pointer:
        """After a task's last panel come its next block of k, and then most likely the next task.

        This never points past the matrix, because prefetching a page that is not mapped is very slow.
        """
        following = column + self._width
        beside = self._panel_start(column) + self._panel_bytes
        deeper = self._panel_start(self._columns.start) + start + extent
        next_task = (following < self._code.size(self._sizes.columns)).select(beside, 0)
        restart = (start + extent < self._panel_bytes).select(deeper, next_task)
        return self._matrix + (following < self._columns.stop).select(beside + start, restart)

    def _streams_rows(self) -> bool:
        sizes, dtype, machine = self._sizes, self._form.dtype, self._build.machine
        return _weights_stay(sizes, dtype, machine) and sizes.rows * sizes.depth * dtype.itemsize > machine.l2_bytes

    def _share_of_next_rows(self, left: Pointer, column: Value) -> tuple[Pointer, Value]:
        """The part of the next task's rows that the panel at `column` should prefetch, and its bytes."""
        code, sizes, count = self._code, self._sizes, self._rows.stop - self._rows.start
        share = count * code.size(sizes.depth // ceil_div(sizes.columns, self._width))
        first = code.index(self._rows.stop).at_most(code.size(sizes.rows) - count)
        return left + (first * code.size(sizes.depth) + column // self._width * share), share * left.dtype.itemsize
