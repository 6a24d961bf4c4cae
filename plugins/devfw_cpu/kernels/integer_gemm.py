"""Products of bytes, with sums in int32.

A task first copies its rows side by side. That is cheap beside the product, and settles a convolution's taps and
padding, a depth that words do not divide, and the type that the instruction wants.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial

import numpy as np

from devfw.ir import Constant
from devfw.ir.dtypes import INT8, INT16, INT32, Array
from devfw.kit import apply, ceil_div
from devfw_cpu import dots
from devfw_cpu.codegen import jit
from devfw_cpu.codegen.convert import convert
from devfw_cpu.codegen.integers import add_dots
from devfw_cpu.codegen.values import ADDRESS, Pointer, Value
from devfw_cpu.dots import Dot
from devfw_cpu.host import Machine
from devfw_cpu.isa import Isa
from devfw_cpu.kernels import amx, gemm
from devfw_cpu.kernels.blocks import Sizes, even_block
from devfw_cpu.kernels.panels import in_panels
from devfw_cpu.kernels.step import Build, Span
from devfw_cpu.kernels.tiles import Product, Tiles, product_function
from devfw_cpu.memory import Empty, round_up, spread

_WIDEST_PIECE = 128
_LEAST_TILED_DEPTH = 48  # Bytes. A shallower product would be mostly padding to AMX.
_LEAST_TILED_ROWS = 5  # Fewer wait on memory, which vectors read faster than tiles do.


@dataclass(frozen=True)
class Words:
    """A weight in panels, with `depth` neighbouring bytes of a column together, and `words` of those in a column."""

    isa: Isa
    depth: int
    words: int
    groups: int | None  # None for a matmul's weight.

    def pack(self, constant: Constant, empty: Empty) -> Array:
        value = constant.value
        columns = value.T[None] if self.groups is None else value.reshape(self.groups, len(value) // self.groups, -1)
        padded = np.zeros((*columns.shape[:2], self.words * self.depth), INT8)
        padded[..., : columns.shape[2]] = columns
        return in_panels(padded.view(f"i{self.depth}"), self.isa, INT32, empty)


@cache
def _microkernel(isa: Isa, dot: Dot, vectors: int) -> jit.Routine:
    if dot == dots.AMX:
        return amx.microkernel(vectors)
    code, product, _ = product_function(isa, INT32)

    def widened(start: Value, offset: int) -> Value:
        return convert((product.panel.to(INT16) + start + offset).to(INT8).load(2 * isa.lanes(INT32)), INT16).view(
            INT32
        )

    weights = widened if dot.operand == INT16 else None
    Tiles(code, product, vectors, weights=weights, add_products=partial(add_dots, dot)).update_all()
    return jit.load(code)


def _piece_rows(isa: Isa, dot: Dot) -> int:
    return amx.MOST_ROWS if dot == dots.AMX else 4 * isa.tile_rows


@lru_cache(1024)
def _best_block(sizes: Sizes, dot: Dot, machine: Machine) -> tuple[int, int]:
    """The rows and the columns of a task. Each task copies its rows, and reads the weights of its columns."""
    isa, depth = machine.isa, sizes.taps * sizes.depth
    width, piece = isa.panel_width(INT32), _piece_rows(isa, dot)
    # All in cycles, roughly.
    per_product = 1 / (512 if dot == dots.AMX else isa.vector_bytes * 2 / dot.operand.itemsize**2)
    per_sum, per_copied, per_task = 16 / isa.vector_bytes, 3 / isa.vector_bytes, 1000

    def duration(block: tuple[int, int]) -> float:
        rows, columns = block
        tasks = sizes.batches * ceil_div(sizes.rows, rows) * ceil_div(sizes.columns, columns)
        turns, stay = ceil_div(tasks, machine.threads), depth * sizes.columns <= machine.l2_bytes // 2
        copying = rows * (depth * per_copied * (1 if rows * depth <= machine.l1_bytes // 2 else 2) + 4 * sizes.taps)
        task = rows * columns * (depth * per_product + per_sum) + copying + per_task
        fetched = depth * (min(turns * columns, sizes.batches * sizes.columns) if stay else turns * columns)
        # Threads never run quite evenly, and the last task may start when the others end.
        return (turns + (machine.threads > 1) / 4) * task + fetched / 8

    tallest = max(piece, min(machine.l2_bytes // 4 // (depth * dot.operand.itemsize), 16 * piece))
    heights = {even_block(sizes.rows, most, piece // 2) for most in (*range(piece, tallest, piece), tallest)}
    widths = {even_block(sizes.columns, ceil_div(sizes.columns, 2**power), width) for power in range(9)}
    return min(((rows, columns) for rows in sorted(heights) for columns in sorted(widths)), key=duration)


@cache
def _block_rule(dot: Dot, machine: Machine) -> Callable[..., int]:
    def block(axis: int, *sizes: int) -> int:
        return _best_block(Sizes(*sizes), dot, machine)[axis]

    return block


class IntegerGemm:
    """Writes a product into the last step. A task goes by pieces whose sums stay in the L1 cache."""

    def __init__(self, build: Build, sizes: Sizes, locate: gemm.Locate) -> None:
        self._build, self._sizes, self._locate = build, sizes, locate
        self._code = code = build.steps[-1]
        dot, depth = build.machine.dot, sizes.taps * sizes.depth
        # The rows have no say in the weights' layout, so one copy of those serves every size.
        fills_tiles = dot == dots.AMX and depth >= _LEAST_TILED_DEPTH
        self._words = round_up(ceil_div(depth, dot.depth), amx.SIDE if fills_tiles else 1)
        if dot == dots.AMX and not (fills_tiles and sizes.rows >= _LEAST_TILED_ROWS and dots.may_use_tiles()):
            dot = dots.AVX512_VNNI
        self._dot, self._width = dot, code.isa.panel_width(INT32)
        self._column_bytes = self._words * dot.depth
        self._block = [apply(_block_rule(dot, build.machine), axis, *sizes) for axis in range(2)]
        grid = (sizes.batches, sizes.rows, sizes.columns)
        self._batch, self._rows, self._columns = code.divide(grid, (1, *self._block))
        weights = gemm.packed_weights(build, Words(code.isa, dot.depth, self._words, build.anchor.attrs.get("groups")))
        assert weights is not None
        batch_bytes = round_up(sizes.columns, self._width) * self._column_bytes
        self._matrix = weights(code) + self._batch.start * code.size(batch_bytes)

    def write(self, fill: gemm.FillTable) -> None:
        code, sizes, width, height = self._code, self._sizes, self._width, _piece_rows(self._code.isa, self._dot)
        table = self._copy_rows(fill)
        # A piece's weights and the next one's, which are on their way, share L2 with the rows.
        most = min(_WIDEST_PIECE, self._build.machine.l2_bytes // 8 // self._column_bytes)
        breadth = max(most // width, 1) * width
        sums, stride, column_bytes = (
            code.scratch(INT32, height * breadth),
            code.size(breadth),
            code.size(self._column_bytes),
        )
        share = (column_bytes * width) // ((self._rows.stop - self._rows.start + (height - 1)) // height)
        if self._dot == dots.AMX:
            amx.claim_tiles(code)
        with code.loop(*self._columns, stride) as first_column, code.loop(*self._rows, height) as first_row:
            rows = Span(first_row, (first_row + height).at_most(self._rows.stop))
            columns, above = (
                Span(first_column, (first_column + stride).at_most(self._columns.stop)),
                first_row - self._rows.start,
            )
            with code.loop(*columns, width) as column:
                panel, is_last = self._matrix + column * column_bytes, column + stride >= code.size(sizes.columns)
                product = Product(
                    table=table + above,
                    rows=rows.stop - first_row,
                    depth=code.size(self._words),
                    panel=panel,
                    sums=sums + (column - first_column),
                    sums_stride=stride,
                )
                upcoming = panel + (is_last.select(0, stride * column_bytes) + above // height * share)
                routine = gemm.panel_routine(
                    code, INT32, sizes.columns, column, partial(_microkernel, code.isa, self._dot)
                )
                code.call(routine, *product.fetching_one(upcoming, is_last.select(0, share)))
            gemm.write_sums(self._build, sums, stride, (self._batch, rows, columns), sizes, self._locate)
        if self._dot == dots.AMX:
            amx.release_tiles(code)

    def _copy_rows(self, fill: gemm.FillTable) -> Pointer:
        """Gives a table of the copies. What lies beyond the depth meets weights of zero."""
        code, sizes, dot, source = self._code, self._sizes, self._dot, self._build.anchor.inputs[0].dtype
        room, stride = self._block[0] + amx.SIDE, spread(self._words) if self._words > 8 else self._words
        runs, table = code.scratch(ADDRESS, room * sizes.taps), code.scratch(ADDRESS, room)
        copies, count = code.scratch(INT32, room * stride), code.index(self._rows.stop) - self._rows.start
        fill(code, runs, code.index(self._batch.start), self._rows)
        lanes = min(code.isa.vector_bytes // dot.operand.itemsize, 1 << sizes.depth.bit_length() - 1)
        taps, depth = code.size(sizes.taps), code.size(sizes.depth)
        with code.loop(0, count) as row:
            line = copies + row * code.size(stride)
            (table + row).store(line.address)
            with code.loop(0, taps if sizes.taps > 1 else 1) as tap:
                run = Pointer((runs + (row * taps + tap)).load(), source)
                with code.vectors(Span(0, depth if sizes.depth > lanes else 1), sizes.depth, lanes) as (_, k):
                    value = (run + k).load(lanes)
                    value = value.bits_as(INT8) ^ -128 if dot.shift(source) else convert(value, dot.operand)
                    (line.to(dot.operand) + tap * depth + k).store(value)
        (table + count).store((copies + count * code.size(stride)).address)  # AMX takes the stride from the table.
        return table
