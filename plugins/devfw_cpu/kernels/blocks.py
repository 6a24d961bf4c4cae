"""The size of the block that each task takes of a product."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import NamedTuple

from devfw.ir.dtypes import DType
from devfw.kit import apply, ceil_div, now, varies
from devfw_cpu.host import Machine
from devfw_cpu.kernels.codes import Format
from devfw_cpu.kernels.step import TASK_ELEMENTS
from devfw_cpu.memory import round_up

DEEPEST_BLOCK = 1024  # Deeper products go in blocks, so that a panel and many rows share the L2 cache.
_WIDEST_BLOCK = 128
_TALLEST_BLOCK = 256
_EDGE_COST = 3  # Each row or column of a block costs about as much as this many more products, even from the cache.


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


def even_block(size: int, most: int, unit: int = 1) -> int:
    return round_up(ceil_div(size, ceil_div(size, max(most, 1))), unit)


def weights_stay(sizes: Sizes, dtype: DType, machine: Machine) -> bool:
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
    inner, stays = sizes.taps * sizes.depth * products, products == 1 and weights_stay(sizes, form.dtype, machine)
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
