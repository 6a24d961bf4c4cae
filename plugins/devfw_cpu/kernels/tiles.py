"""The register-tiled microkernel behind every matrix product: matmul, convolution, Winograd and attention.

It is compiled once for each type and called by address, so that a new layer compiles only its epilogue.
"""

from functools import cache
from typing import NamedTuple

from devfw.ir.dtypes import INT64, UINT8, DType
from devfw_cpu.codegen import jit
from devfw_cpu.codegen.function import Function, Variable
from devfw_cpu.codegen.values import ADDRESS, Index, Pointer, Value
from devfw_cpu.isa import Isa
from devfw_cpu.memory import CACHE_LINE

UNROLL = 4


class Product(NamedTuple):
    """The arguments of the microkernel, which multiplies some rows by one panel.

    Each row is `taps` runs of `depth` elements. The runs' addresses lie in a table, so a convolution copies nothing.
    """

    table: Pointer
    table_stride: Index  # From one row's entries to the next row's.
    rows: Index
    taps: Index
    offset: Index  # Elements added to every address in the table.
    depth: Index
    panel: Pointer  # [taps * depth][panel width]
    sums: Pointer  # [rows][sums_stride]
    sums_stride: Index
    accumulate: Index  # Whether to add to `sums`, and not overwrite them.
    upcoming: Pointer  # Memory to pull into the cache meanwhile, usually the next panel.
    upcoming_bytes: Index


_POINTERS = ("table", "panel", "sums", "upcoming")


@cache
def microkernel(isa: Isa, dtype: DType, vectors: int, element_stride: int = 1) -> jit.Routine:
    """The routine for the first `vectors` vectors of a panel, and rows whose elements are `element_stride` apart."""
    code = Function(isa, [ADDRESS if name in _POINTERS else INT64 for name in Product._fields])
    types = dict(zip(_POINTERS, (ADDRESS, dtype, dtype, UINT8), strict=True))
    arguments = zip(Product._fields, code.arguments, strict=True)
    product = Product._make(Pointer(value, types[name]) if name in types else value for name, value in arguments)
    _Microkernel(code, product, vectors, element_stride).write()
    return jit.load(code)


class _Microkernel:
    def __init__(self, code: Function, product: Product, vectors: int, element_stride: int) -> None:
        self._code, self._product, self._vectors, self._element_stride = code, product, vectors, element_stride
        self._dtype = product.panel.dtype
        self._lanes, self._width = code.isa.lanes(self._dtype), code.isa.panel_width(self._dtype)
        # Spreading the prefetches over all the tiles keeps the memory busy, and never the bottleneck.
        tiles = (code.index(product.rows) + (code.isa.tile_rows - 1)) // code.isa.tile_rows
        turns = (tiles * product.taps * (product.depth // UNROLL)).at_least(1)
        self._lines_per_turn = max(1, UNROLL * self._width * self._dtype.itemsize // (2 * CACHE_LINE))
        self._prefetch_step = ((turns + product.upcoming_bytes - 1) // turns).at_most(self._lines_per_turn * CACHE_LINE)
        self._upcoming = code.variable(product.upcoming.address)

    def write(self) -> None:
        code, most = self._code, self._code.isa.tile_rows
        first = code.variable(0)
        with code.repeat_while(lambda: first.value < self._product.rows):
            # A tile of one or two rows waits on latency, so the last two tiles share their rows evenly.
            row, left = first.value, self._product.rows - first.value
            height = (left >= 2 * most).select(most, (left > most).select((left + 1) >> 1, left))
            for rows in range(most, 0, -1):
                with code.when(height.equals(rows)):
                    self._tile(row, rows)
            first.value = row + height

    def _tile(self, first: Value, rows: int) -> None:
        code, product, lanes = self._code, self._product, self._lanes
        lines = [product.sums + first * product.sums_stride]
        for _ in range(rows - 1):
            lines.append(lines[-1] + product.sums_stride)
        homes = [line + vector * lanes for line in lines for vector in range(self._vectors)]
        sums = [code.variable(code.constant(0, self._dtype, lanes)) for _ in homes]
        with code.when(code.index(product.accumulate).nonzero()):
            for total, home in zip(sums, homes, strict=True):
                total.value = home.load(lanes)
        with code.loop(0, product.taps) as tap:
            entry, runs = product.table + first * product.table_stride + tap, []
            for _ in range(rows):
                runs.append(Pointer(entry.load(), self._dtype) + product.offset)
                entry += product.table_stride
            panel, whole = product.panel + tap * product.depth * self._width, product.depth & -UNROLL
            with code.loop(0, whole, UNROLL) as k:
                self._prefetch()
                self._multiply(sums, runs, panel, k, UNROLL)
            with code.loop(whole, product.depth) as k:
                self._multiply(sums, runs, panel, k, 1)
        for total, home in zip(sums, homes, strict=True):
            home.store(total.value)

    def _prefetch(self) -> None:
        upcoming = Pointer(self._upcoming.value, UINT8)
        for line in range(self._lines_per_turn):
            (upcoming + line * CACHE_LINE).prefetch(level=2)
        self._upcoming.value = (upcoming + self._prefetch_step).address

    def _multiply(self, sums: list[Variable], runs: list[Pointer], panel: Pointer, k: Value, count: int) -> None:
        for ahead in range(count):
            line = panel + k * self._width + ahead * self._width
            weights = [(line + vector * self._lanes).load(self._lanes) for vector in range(self._vectors)]
            for row, run in enumerate(runs):
                element = (run + k * self._element_stride + ahead * self._element_stride).load()
                for total, weight in zip(sums[row * self._vectors :], weights, strict=False):
                    total.value = weight.multiply_add(element, total.value)
