"""The register-tiled microkernel behind every matrix product: matmul, convolution, Winograd and attention.

It is compiled once for each type and called by address, so that a new layer compiles only its epilogue.
"""

from collections.abc import Callable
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
    rows: Index
    depth: Index
    panel: Pointer  # [taps * depth][panel width]
    sums: Pointer  # [rows][sums_stride]
    sums_stride: Index
    taps: Index = 1
    table_stride: Index = 1  # From one row's entries to the next row's.
    offset: Index = 0  # Elements added to every address in the table.
    accumulate: Index = 0  # Whether to add to `sums`, and not overwrite them.
    # Two ranges of memory to pull into the cache meanwhile, each of `upcoming_bytes`, as distances from `panel`.
    upcoming: Index = 0
    upcoming_too: Index = 0
    upcoming_bytes: Index = 0

    def without_rows(self, count: int) -> "Product":
        table, sums = self.table + self.table_stride * count, self.sums + self.sums_stride * count
        return self._replace(table=table, rows=self.rows - count, sums=sums)

    def fetching(self, first: Pointer, second: Pointer, nbytes: Index) -> "Product":
        origin, *starts = (pointer.address.change("ptrtoint", INT64) for pointer in (self.panel, first, second))
        return self._replace(upcoming=starts[0] - origin, upcoming_too=starts[1] - origin, upcoming_bytes=nbytes)

    def fetching_one(self, start: Pointer, nbytes: Index) -> "Product":
        return self.fetching(start, start.to(UINT8) + nbytes // 2, nbytes // 2)


def product_function(isa: Isa, dtype: DType, extra_addresses: int = 0) -> tuple[Function, Product, list[Value]]:
    """A function whose arguments are a `Product`, and then some addresses."""
    pointers, fields = {"table": ADDRESS, "panel": dtype, "sums": dtype}, Product._fields
    code = Function(isa, [ADDRESS if name in pointers else INT64 for name in fields] + [ADDRESS] * extra_addresses)
    arguments = zip(fields, code.arguments, strict=False)
    product = Product._make(Pointer(value, pointers[name]) if name in pointers else value for name, value in arguments)
    return code, product, code.arguments[len(fields) :]


@cache
def microkernel(isa: Isa, dtype: DType, vectors: int, element_stride: int = 1) -> jit.Routine:
    """The routine for the first `vectors` vectors of a panel, and rows whose elements are `element_stride` apart."""
    code, product, _ = product_function(isa, dtype)
    Tiles(code, product, vectors, element_stride).update_all()
    return jit.load(code)


class Tiles:
    """Writes the code for register tiles of one product."""

    def __init__(
        self,
        code: Function,
        product: Product,
        vectors: int,
        element_stride: int = 1,
        weights: Callable[[Value, int], Value] | None = None,
        add_products: Callable[[Value, Value, Value], Value] = lambda total, x, weights: weights.multiply_add(x, total),
    ) -> None:
        """`weights` stands in for loading the panel at a varying plus a fixed position."""
        self._code, self._product, self._vectors, self._element_stride = code, product, vectors, element_stride
        self._dtype, self._add_products = product.panel.dtype, add_products
        self._lanes, self._width = code.isa.lanes(self._dtype), code.isa.panel_width(self._dtype)
        self._weights = weights or (lambda start, offset: (product.panel + start + offset).load(self._lanes))
        # Spreading the prefetches over all the tiles keeps the memory busy, and never the bottleneck.
        tiles = (code.index(product.rows) + (code.isa.tile_rows - 1)) // code.isa.tile_rows
        turns = (tiles * product.taps * (product.depth // UNROLL)).at_least(1)
        self._lines_per_turn = max(1, UNROLL * self._width * self._dtype.itemsize // (4 * CACHE_LINE))
        self._prefetch_step = ((turns + product.upcoming_bytes - 1) // turns).at_most(self._lines_per_turn * CACHE_LINE)
        self._upcoming = code.variable((product.panel.to(UINT8) + product.upcoming).address)

    def zeros(self, rows: int) -> list[Variable]:
        """A tile's sums, row by row."""
        zero = self._code.constant(0, self._dtype, self._lanes)
        return [self._code.variable(zero) for _ in range(rows * self._vectors)]

    def update_all(self) -> None:
        code, product, most = self._code, self._product, self._code.isa.tile_rows
        first = code.variable(0)
        with code.repeat_while(lambda: first.value < product.rows):
            # A tile of one or two rows waits on latency, so the last two tiles share their rows evenly.
            row, left = first.value, product.rows - first.value
            height = (left >= 2 * most).select(most, (left > most).select((left + 1) >> 1, left))
            for rows in range(most, 0, -1):
                with code.when(height.equals(rows)):
                    self.update_sums(row, rows)
            first.value = row + height

    def update_sums(self, first: Value, rows: int) -> None:
        product, sums = self._product, self.zeros(rows)
        lines = [product.sums + first * product.sums_stride]
        for _ in range(rows - 1):
            lines.append(lines[-1] + product.sums_stride)
        homes = [line + vector * self._lanes for line in lines for vector in range(self._vectors)]
        with self._code.when(self._code.index(product.accumulate).nonzero()):
            for total, home in zip(sums, homes, strict=True):
                total.value = home.load(self._lanes)
        self.add_to(sums, first)
        for total, home in zip(sums, homes, strict=True):
            home.store(total.value)

    def add_to(self, sums: list[Variable], first: Value) -> None:
        """Multiply the tile that starts at row `first`."""
        code, product = self._code, self._product
        with code.loop(0, product.taps) as tap:
            entry, runs = product.table + first * product.table_stride + tap, []
            for _ in range(len(sums) // self._vectors):
                runs.append(Pointer(entry.load(), self._dtype) + product.offset)
                entry += product.table_stride
            start, whole = tap * product.depth * self._width, product.depth & -UNROLL
            with code.loop(0, whole, UNROLL) as k:
                self._prefetch()
                self._multiply(sums, runs, start, k, UNROLL)
            with code.loop(whole, product.depth) as k:
                self._multiply(sums, runs, start, k, 1)

    def _prefetch(self) -> None:
        upcoming = Pointer(self._upcoming.value, UINT8)
        for line in range(self._lines_per_turn):
            for distance in (0, self._product.upcoming_too - self._product.upcoming):
                (upcoming + distance + line * CACHE_LINE).prefetch(level=2)
        self._upcoming.value = (upcoming + self._prefetch_step).address

    def _multiply(self, sums: list[Variable], runs: list[Pointer], start: Value, k: Value, count: int) -> None:
        for ahead in range(count):
            offsets = (ahead * self._width + vector * self._lanes for vector in range(self._vectors))
            weights = [self._weights(start + k * self._width, offset) for offset in offsets]
            for row, run in enumerate(runs):
                element = (run + k * self._element_stride + ahead * self._element_stride).load()
                for total, weight in zip(sums[row * self._vectors :], weights, strict=False):
                    total.value = self._add_products(total.value, element, weight)
