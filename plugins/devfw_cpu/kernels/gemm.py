"""The loops around the microkernel: which block of a product each task takes, and its epilogue."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from devfw.ir import Constant
from devfw.ir.dtypes import UINT8, DType
from devfw_cpu.codegen.values import ADDRESS, Index, Pointer, Value, concatenate
from devfw_cpu.host import Machine
from devfw_cpu.kernels import decoding
from devfw_cpu.kernels.access import Cursor, evaluate, finish, is_cheap, prefetch
from devfw_cpu.kernels.panels import Dense, Format
from devfw_cpu.kernels.step import TASK_ELEMENTS, Build, Packing, Span, Step
from devfw_cpu.kernels.tiles import Product, Tiles, microkernel
from devfw_cpu.memory import ceil_div, round_up

DEEPEST_BLOCK = 1024  # Deeper products go in blocks, so that a panel and many rows share the L2 cache.
_WIDEST_BLOCK = 128
_TALLEST_BLOCK = 256
_EDGE_COST = 6  # Fetching a block's row or column costs about as much as multiplying it by this many others.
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


def _even_block(size: int, most: int, unit: int = 1) -> int:
    return round_up(ceil_div(size, ceil_div(size, max(most, 1))), unit)


def _weights_stay(sizes: Sizes, dtype: DType, machine: Machine) -> bool:
    """Whether the weights stay in L2 while the rows stream past."""
    return sizes.taps * sizes.depth * sizes.columns * dtype.itemsize <= machine.l2_bytes // 4


def choose_blocks(sizes: Sizes, form: Format, machine: Machine, products: int = 1) -> Blocks:
    """The blocks of a task, which may stand for several `products` of that size."""
    itemsize, width, tile = form.dtype.itemsize, machine.isa.panel_width(form.dtype), machine.isa.tile_rows
    depth = _even_block(sizes.depth, DEEPEST_BLOCK, form.group)
    taps = _even_block(sizes.taps, DEEPEST_BLOCK // sizes.depth)
    widest = _even_block(sizes.columns, _WIDEST_BLOCK // min(products, 2), width)
    if products == 1 and _weights_stay(sizes, form.dtype, machine):
        # Then it is the rows and their sums that should stay in L1.
        tallest = max(4 * tile, machine.l1_bytes * 3 // 4 // ((widest + taps * depth) * itemsize))
    else:
        tallest = machine.l2_bytes * 3 // 4 // ((products * widest + taps * depth) * itemsize)
    tallest = _even_block(sizes.rows, min(tallest, _TALLEST_BLOCK), tile)

    def duration(block: tuple[int, int]) -> float:
        rows, columns = block
        tasks = sizes.batches * ceil_div(sizes.rows, rows) * ceil_div(sizes.columns, columns)
        work = (rows * columns + _EDGE_COST * (rows + columns)) * sizes.taps * sizes.depth * products
        # Threads never run quite evenly, and the last task may start when the others end.
        return (ceil_div(tasks, machine.threads) + (machine.threads > 1) / 2) * (work + 4 * TASK_ELEMENTS)

    heights = {_even_block(sizes.rows, tallest // parts, tile) for parts in (1, 2, 3, 4, 6, 8)}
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


def _finishes_in_registers(build: Build, sizes: Sizes, blocks: Blocks, width: int) -> bool:
    """Whether to write the tile out inside this step, with its epilogue.

    In a shallow product, that hides the traffic of the result behind the arithmetic. It takes longer to compile, and
    the last tile repeats some rows.
    """
    depth, tile = sizes.taps * sizes.depth, build.isa.tile_rows
    whole = (blocks.taps, blocks.depth) == (sizes.taps, sizes.depth) and sizes.columns % width == 0
    pays = depth <= _SHALLOW and -sizes.rows % tile * depth < _SPILL_COST * sizes.rows
    return whole and pays and sizes.rows >= tile and math.prod(sizes) >= _LARGE and is_cheap(build.kernel.writes)


def _finish_tiles(build: Build, product: Product, corner: tuple[Index, Index, Value], locate: Locate) -> None:
    code, (batch, top, column), isa = build.steps[-1], corner, build.isa
    tiles, lanes = Tiles(code, product, isa.tile_vectors), isa.lanes(product.panel.dtype)
    with code.loop(0, product.rows, isa.tile_rows) as count:
        first = count.at_most(product.rows - isa.tile_rows)
        rows = [top + first + row for row in range(isa.tile_rows)]
        for row in rows:
            prefetch(code, build.kernel.writes, locate(batch, row, column, lanes * isa.tile_vectors))
        sums = tiles.zeros(isa.tile_rows)
        tiles.add_to(sums, first)
        for number, row in enumerate(rows):
            line = concatenate([total.value for total in sums[number * isa.tile_vectors :][: isa.tile_vectors]])
            finish(code, build.kernel.writes, locate(batch, row, column, line.lanes), line)


def panel_routine(code: Step, dtype: DType, columns: int, column: Value) -> Value:
    """The microkernel for the panel that starts at `column`. The last may need fewer vectors."""
    isa, width = code.isa, code.isa.panel_width(dtype)
    last = ceil_div((columns - 1) % width + 1, isa.lanes(dtype))
    whole, partial = (isa.tile_vectors if columns > width else last), last
    routines = [code.routine(microkernel(isa, dtype, vectors)) for vectors in (whole, partial)]
    return (column + width < code.size(columns)).select(*routines)


def multiply(build: Build, sizes: Sizes, form: Format, weights: Weights, fill: FillTable, locate: Locate) -> None:
    """Write the product into the last step."""
    code, dtype, blocks = build.steps[-1], form.dtype, choose_blocks(sizes, form, build.machine)
    width, grid = code.isa.panel_width(dtype), (sizes.batches, sizes.rows, sizes.columns)
    batch, rows, columns = code.divide(grid, (1, blocks.rows, blocks.columns))
    if in_registers := _finishes_in_registers(build, sizes, blocks, width):
        rows = Span(code.index(rows.start).at_most(code.size(sizes.rows - code.isa.tile_rows)), rows.stop)
    table = code.scratch(ADDRESS, blocks.rows * sizes.taps)
    sums, sums_stride = code.scratch(dtype, blocks.rows * blocks.columns), code.size(blocks.columns)
    left = fill(code, table, code.index(batch.start), rows)

    taps, depth, tap_block, depth_block = map(code.size, (sizes.taps, sizes.depth, blocks.taps, blocks.depth))
    panel_bytes = sizes.taps * sizes.depth * form.chunk_bytes // form.group
    matrix = weights(code) + batch.start * code.size(ceil_div(sizes.columns, width) * panel_bytes)
    next_panel = code.size(panel_bytes)
    with code.loop(0, taps, tap_block) as tap, code.loop(0, depth, depth_block) as k:
        tap_count, k_count = (taps - tap).at_most(tap_block), (depth - k).at_most(depth_block)
        start, extent = (_bytes(form, count) for count in (tap * depth + k, tap_count * k_count))
        with code.loop(*columns, width) as column:
            # After the last panel come the next block of k, then most likely the next task, and at the end nothing:
            # prefetching a page that is not mapped is very slow.
            deeper, beyond = start + extent < next_panel, column + width < code.size(sizes.columns)
            ends, home = column + width >= columns.stop, column // width * next_panel
            restart = deeper.select(
                code.index(columns.start) // width * next_panel + start + extent, beyond.select(home + next_panel, 0)
            )
            panel, upcoming = matrix + (home + start), matrix + ends.select(restart, home + start + next_panel)
            product = Product(
                table=table + tap,
                table_stride=taps,
                rows=rows.stop - rows.start,
                taps=tap_count,
                offset=k,
                depth=k_count,
                panel=_expanded(code, form, panel, k_count, blocks.depth),
                sums=sums + (column - columns.start),
                sums_stride=sums_stride,
                accumulate=start,
            )
            if (
                left
                and _weights_stay(sizes, dtype, build.machine)
                and sizes.rows * sizes.depth * dtype.itemsize > build.machine.l2_bytes
            ):
                product = product.fetching_one(*_share_of_next_rows(code, left, sizes, rows, column))
            else:
                product = product.fetching_one(upcoming, extent)
            if in_registers:
                product = product._replace(taps=sizes.taps, table_stride=sizes.taps, offset=0)
                _finish_tiles(build, product, (batch.start, rows.start, column), locate)
            else:
                code.call(panel_routine(code, dtype, sizes.columns, column), *product)
    if not in_registers:
        write_sums(build, sums, sums_stride, (batch, rows, columns), sizes, locate)


def _share_of_next_rows(code: Step, left: Pointer, sizes: Sizes, rows: Span, column: Value) -> tuple[Pointer, Value]:
    """The part of the next task's rows that the panel at `column` should prefetch, and its bytes."""
    width, count = code.isa.panel_width(left.dtype), rows.stop - rows.start
    share = count * code.size(sizes.depth // ceil_div(sizes.columns, width))
    first = code.index(rows.stop).at_most(code.size(sizes.rows) - count)
    return left + (first * code.size(sizes.depth) + column // width * share), share * left.dtype.itemsize


def _bytes(form: Format, depth: Value) -> Value:
    """The size of `depth` steps of a panel."""
    return (
        depth * (form.chunk_bytes // form.group) if isinstance(form, Dense) else depth // form.group * form.chunk_bytes
    )


def _expanded(code: Step, form: Format, panel: Pointer, depth: Value, most: int) -> Pointer:
    if isinstance(form, Dense) and form.stored == form.dtype:
        return panel.to(form.dtype)
    room = code.scratch(form.dtype, most * code.isa.panel_width(form.dtype))
    code.call(code.routine(decoding.expander(form)), panel, depth // form.group, room)
    return room
