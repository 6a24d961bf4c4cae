"""Large products by one level of Strassen's method: seven half-size products in place of eight.

The halves are alternate rows, alternate panels, and the two halves of each block of `k`. A first step writes the seven
left factors. The right factors are summed from the ordinary panels as they are first used, so no weight grows.

The method lets one element's rounding error, or NaN, reach the elements that it is paired with. So it runs only where
those are of a size: the weight is judged once and the rows on every call, and the ordinary product runs otherwise.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from devfw.ir import Constant
from devfw.ir.dtypes import FLOAT32, INT64, Array
from devfw.kit import ceil_div
from devfw_cpu.codegen import jit
from devfw_cpu.codegen.values import ADDRESS, Index, Pointer, Value
from devfw_cpu.isa import Isa
from devfw_cpu.kernels import gemm
from devfw_cpu.kernels.access import Cursor, evaluate
from devfw_cpu.kernels.blocks import DEEPEST_BLOCK, Sizes, choose_blocks
from devfw_cpu.kernels.codes import Format
from devfw_cpu.kernels.panels import Dense
from devfw_cpu.kernels.step import Build, Span, Step
from devfw_cpu.kernels.tiles import Product, Tiles, microkernel, product_function
from devfw_cpu.memory import Empty, spread

# Outside these bounds the extra sums and their traffic cost more than the eighth product would have. On a Xeon with
# AVX-512 the method lost 3 to 11% on one core, and with 16 cores it lost whatever the vectors.
_FEWEST_ROWS = 96
_SHORTEST_SIDE = 384  # Of the weight.
_WIDEST_VECTOR = 32
_MOST_THREADS = 4
_IMBALANCE = 32.0  # The most that paired rows or columns may differ in size: five of float32's 24 bits.
_NEGLIGIBLE = 1e-4  # A weight this far below the mean counts as a zero.
_MOST_ZEROS = 0.01


class Term(NamedTuple):
    """A quadrant of a matrix, with a sign."""

    row: int
    column: int
    sign: int = 1

    def __neg__(self) -> "Term":
        return self._replace(sign=-self.sign)


class Recipe(NamedTuple):
    """One product: the quadrants summed into each factor, and those of the result that it is added to."""

    left: list[Term]
    right: list[Term]
    results: list[Term]


_Q11, _Q12, _Q21, _Q22 = Term(0, 0), Term(0, 1), Term(1, 0), Term(1, 1)
_PRODUCTS = (
    Recipe([_Q11, _Q22], [_Q11, _Q22], [_Q11, _Q22]),
    Recipe([_Q21, _Q22], [_Q11], [_Q21, -_Q22]),
    Recipe([_Q11], [_Q12, -_Q22], [_Q12, _Q22]),
    Recipe([_Q22], [_Q21, -_Q11], [_Q11, _Q21]),
    Recipe([_Q11, _Q12], [_Q22], [-_Q11, _Q12]),
    Recipe([_Q21, -_Q11], [_Q11, _Q12], [_Q22]),
    Recipe([_Q12, -_Q22], [_Q21, _Q22], [_Q11]),
)


def _signed_sum(terms: Sequence[tuple[int, Value]]) -> Value:
    """The first sign is always positive."""
    total = terms[0][1]
    for sign, value in terms[1:]:
        total = total + value if sign > 0 else total - value
    return total


@dataclass(frozen=True)
class Verdict:
    """One word: whether a weight is dense, finite, and of a size in the rows and columns that get paired."""

    half_depth: int
    width: int

    def pack(self, constant: Constant, empty: Empty) -> Array:
        sizes = np.abs(constant.value)
        with np.errstate(all="ignore"):
            rows, columns = sizes.mean(1).reshape(-1, 2, self.half_depth), sizes.mean(0).reshape(-1, 2, self.width)
            even = all((means.max(1) < _IMBALANCE * means.min(1)).all() for means in (rows, columns))
            dense = np.count_nonzero(sizes < _NEGLIGIBLE * rows.mean()) <= _MOST_ZEROS * sizes.size
        word = empty((1,), INT64)
        word[0] = even and dense
        return word


@cache
def _first_tile(isa: Isa, sign: int) -> jit.Routine:
    """One tile of a product with the sum of two panels, which it leaves behind for the other tiles.

    It takes a `Product` and then the two panels' addresses. The processor adds in the shadow of its multiplications.
    """
    code, product, (first, second) = product_function(isa, FLOAT32, extra_addresses=2)

    def sum_of_panels(k: Value, offset: int) -> Value:
        a, b = ((Pointer(panel, FLOAT32) + k + offset).load(isa.lanes(FLOAT32)) for panel in (first, second))
        total = _signed_sum([(1, a), (sign, b)])
        (product.panel + k + offset).store(total)
        return total

    Tiles(code, product, isa.tile_vectors, weights=sum_of_panels).update_sums(code.constant(0), isa.tile_rows)
    return jit.load(code)


def applies(build: Build, sizes: Sizes, form: Format) -> bool:
    machine, isa = build.machine, build.isa
    suits = machine.strassen and machine.threads <= _MOST_THREADS and isa.vector_bytes <= _WIDEST_VECTOR
    plain = isinstance(form, Dense) and form.stored == FLOAT32 and sizes.batches == 1
    large = sizes.rows >= _FEWEST_ROWS and min(sizes.depth, sizes.columns) >= _SHORTEST_SIDE
    depth_unit, column_unit = 2 * isa.lanes(FLOAT32) * _depth_blocks(sizes), 2 * isa.panel_width(FLOAT32)
    return suits and plain and large and sizes.depth % depth_unit == sizes.columns % column_unit == 0


def _depth_blocks(sizes: Sizes) -> int:
    return ceil_div(sizes.depth, DEEPEST_BLOCK)


class Strassen:
    def __init__(self, build: Build, sizes: Sizes, weights: gemm.Weights, locate: gemm.Locate) -> None:
        self._build, self._sizes, self._weights, self._locate = build, sizes, weights, locate
        self._lanes, self._width = build.isa.lanes(FLOAT32), build.isa.panel_width(FLOAT32)
        self._pairs, self._blocks = ceil_div(sizes.rows, 2), _depth_blocks(sizes)
        self._half = sizes.depth // self._blocks // 2
        self._row_stride = spread(self._half)
        self._factor_stride = spread(self._pairs * self._row_stride)
        # [block of k][product][pair of rows][k]
        self._factors = build.workspace(FLOAT32, self._blocks * len(_PRODUCTS) * self._factor_stride)
        (self._pairs_a_task,) = build.blocks([self._pairs], cost=4 * sizes.depth)
        self._verdicts = build.workspace(INT64, ceil_div(self._pairs, self._pairs_a_task))

    def write(self) -> Callable[[Step], Value]:
        """Write the steps, and give the condition on which the ordinary product must run after them."""
        self._write_factors(self._build.step())
        code = self._build.step()
        with code.when(self._is_safe(code)):
            self._write_products(code)
        return lambda code: ~self._is_safe(code)

    def _is_safe(self, code: Step) -> Value:
        place = self._build.kernel.operands[1].plain
        assert place is not None
        safe = code.variable(code.packed(place.buffer, Verdict(self._half, self._width), INT64).load())
        with code.loop(0, code.size(self._verdicts.size)) as task:
            safe.value &= (code.pointer(self._verdicts) + task).load()
        return safe.value.nonzero()

    def _factor(self, code: Step, block: Index, product: int) -> Value:
        return code.index(block * len(_PRODUCTS) + product) * code.size(self._factor_stride)

    def _write_factors(self, code: Step) -> None:
        sizes, lanes, half = self._sizes, self._lanes, code.size(self._half)
        (pairs,) = code.divide([self._pairs], [self._pairs_a_task])
        safe = code.variable(1)
        with code.loop(*pairs) as pair:
            rows = (pair * 2, (pair * 2 + 1).at_most(code.size(sizes.rows - 1)))
            magnitudes = [code.variable(code.constant(0, FLOAT32, lanes)) for _ in rows]
            with code.loop(0, code.size(self._blocks)) as block, code.loop(0, half, lanes) as k:
                starts = [(block * 2 + side) * half + k for side in (0, 1)]
                cursors = [[Cursor((sizes.rows, sizes.depth), (row, at), lanes) for at in starts] for row in rows]
                quadrants = [[evaluate(code, self._build.kernel.operands[0], at) for at in row] for row in cursors]
                for magnitude, (first, second) in zip(magnitudes, quadrants, strict=True):
                    magnitude.value += first.intrinsic("fabs") + second.intrinsic("fabs")
                home = code.pointer(self._factors) + pair * code.size(self._row_stride) + k
                for number, recipe in enumerate(_PRODUCTS):
                    factor = _signed_sum([(term.sign, quadrants[term.row][term.column]) for term in recipe.left])
                    (home + self._factor(code, block, number)).store(factor)
            upper, lower = (magnitude.value.sum() for magnitude in magnitudes)
            balanced = (upper < lower * _IMBALANCE) & (lower < upper * _IMBALANCE)  # False for NaN and infinity too.
            safe.value = balanced.select(safe.value, 0)
        (code.pointer(self._verdicts) + code.arguments[1]).store(safe.value)

    def _write_products(self, code: Step) -> None:
        sizes, width = self._sizes, self._width
        halved = Sizes(1, self._pairs, 1, self._half, sizes.columns // 2)
        tall, _, _, wide = choose_blocks(halved, Dense(code.isa, FLOAT32, 1), self._build.machine, len(_PRODUCTS))
        pairs, columns = code.divide((self._pairs, sizes.columns), (tall, 2 * wide))
        pairs = Span(code.index(pairs.start).at_most(code.size(self._pairs - code.isa.tile_rows)), pairs.stop)
        count, stride = pairs.stop - pairs.start, code.size(wide)
        table, room = code.scratch(ADDRESS, tall), code.scratch(FLOAT32, self._half * width)
        sums = [code.scratch(FLOAT32, spread(tall * wide)) for _ in _PRODUCTS]
        with code.loop(*pairs) as pair:
            row = code.pointer(self._factors) + pair * code.size(self._row_stride)
            (table + (pair - pairs.start)).store(row.address)
        with code.loop(0, code.size(self._blocks)) as block:
            for number, home in enumerate(sums):
                product = Product(table, count, code.size(self._half), room, home, stride)
                product = product._replace(offset=self._factor(code, block, number), accumulate=block)
                self._multiply(code, product, number, block, columns)
        self._write_results(code, sums, wide, pairs, columns)

    def _write_results(self, code: Step, sums: list[Pointer], wide: int, pairs: Span, columns: Span) -> None:
        """Put two rows of the result together from the seven products, and run the epilogue over them."""
        sizes, width, stride, lines = self._sizes, self._width, code.size(wide), code.scratch(FLOAT32, 4 * wide)
        with code.loop(*pairs) as pair:
            with code.loop(0, columns.stop - columns.start, 2 * width) as column:
                results = [(home + (pair - pairs.start) * stride + (column >> 1)).load(width) for home in sums]
                for row, side in np.ndindex(2, 2):
                    terms = [
                        (term.sign, result)
                        for result, recipe in zip(results, _PRODUCTS, strict=True)
                        for term in recipe.results
                        if (term.row, term.column) == (row, side)
                    ]
                    (lines + stride * (2 * row) + column + side * width).store(_signed_sum(terms))
            rows = Span(pair * 2, (pair * 2 + 2).at_most(code.size(sizes.rows)))
            gemm.write_sums(self._build, lines, stride * 2, (Span(0, 1), rows, columns), sizes, self._locate)

    def _multiply(self, code: Step, product: Product, number: int, block: Value, columns: Span) -> None:
        """One of the seven products, for each pair of panels among `columns`."""
        isa, width, half, depth = code.isa, self._width, product.depth, code.size(self._sizes.depth)
        weights, terms = self._weights(code).to(FLOAT32), _PRODUCTS[number].right

        def panel(term: Term, block: Value, column: Index) -> Pointer:
            return weights + ((column + term.column * width) * depth + (block * 2 + term.row) * half * width)

        # After the last pair come the next product, the next block of k, and most likely the next task.
        next_terms, next_block, restart = _PRODUCTS[(number + 1) % len(_PRODUCTS)].right, block, columns.start
        if number == len(_PRODUCTS) - 1:
            deeper = block + 1 < code.size(self._blocks)
            next_task = code.index(columns.stop) % code.size(self._sizes.columns)
            next_block, restart = deeper.select(block + 1, 0), deeper.select(restart, next_task)
        with code.loop(*columns, 2 * width) as column:
            more, ahead = column + 2 * width < columns.stop, []
            for end in (0, -1):
                beside = panel(terms[end], block, column + 2 * width)
                after = panel(next_terms[end], next_block, restart)
                ahead.append(Pointer(more.select(beside.address, after.address), FLOAT32))
            rest = product._replace(sums=product.sums + ((column - columns.start) >> 1))
            panels = [panel(term, block, column) for term in terms]
            if len(terms) == 1:
                rest = rest._replace(panel=panels[0])
            else:
                code.call(code.routine(_first_tile(isa, terms[1].sign)), *rest, *panels)
                rest = rest.without_rows(isa.tile_rows)
            rest = rest.fetching(ahead[0], ahead[1], half * (width * FLOAT32.itemsize))
            code.call(code.routine(microkernel(isa, FLOAT32, isa.tile_vectors)), *rest)
