"""Kernels along the last axis: reductions, scans, softmax and norms."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from devfw.ir import Scalar
from devfw.ir.dtypes import FLOAT64, FLOATS, INT64, DType
from devfw.kit import Buffer, Expr, Layout, Place, always, ceil_div, load, now, places
from devfw_cpu.codegen import elementary
from devfw_cpu.codegen.convert import convert
from devfw_cpu.codegen.pointwise import OPS
from devfw_cpu.codegen.values import Index, Value
from devfw_cpu.kernels.access import Cursor, evaluate, finish, store
from devfw_cpu.kernels.step import Build, Span, lanes_dividing
from devfw_cpu.memory import CACHE_LINE

COMBINE = {"sum": OPS["add"], "prod": OPS["mul"], "max": OPS["maximum"], "min": OPS["minimum"]}

# A row is combined in runs of this many vectors. They overlap in the processor, and a float32 sum of so few terms loses
# little before it is added in float64.
_RUN = 16
_PIECE = 1 << 14  # Of a long row, so that threads can share it. Whatever their number, the result is the same.

Element = Callable[[Value, Value], Value]  # Of the count and the position that `Step.vectors` gives.


def identity(kind: str, dtype: DType) -> Scalar:
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype in FLOATS:
        return -math.inf if kind == "max" else math.inf
    return np.iinfo(dtype).min if kind == "max" else np.iinfo(dtype).max


def exact_type(kind: str, dtype: DType) -> DType:
    return FLOAT64 if dtype in FLOATS and kind in ("sum", "prod") else dtype


def _neighbouring_rows(operand: Expr, rows: int, length: int) -> int:
    """How many rows lie side by side in memory, as those of a channels-last image's mean do. At least 1."""
    main = max(places([operand]), key=lambda place: now(place.buffer.size), default=None)
    axes = main.layout.split((rows, length)) if main else None
    return axes[0][-1][0] if axes and axes[0] and axes[0][-1][1] == 1 else 1


class Rows:
    """A walk over the operand's rows. Lanes lie along a row, or across rows where memory has those side by side."""

    def __init__(self, build: Build, *, along: bool = True, cost: int = 1, partials: Buffer | None = None) -> None:
        """The rows of `partials`, which `fold_pieces` has filled, stand in for the operand's."""
        self._build, self.code, source = build, build.step(), build.anchor.inputs[0]
        count, self.dtype = source.size // source.shape[-1], source.dtype
        self._operand = load(partials) if partials else build.kernel.operands[0]
        self.length = ceil_div(source.shape[-1], _PIECE) if partials else source.shape[-1]
        width = _neighbouring_rows(self._operand, count, self.length)
        self._shape, self._cost = (count // width, width), cost
        self._across = width > 1 or not along
        self.lanes = self.code.lanes_for(width if self._across else self.length, self.dtype)
        if self._across and self.length > _RUN:
            # Each step down a row leaps through memory, so it should use whole cache lines.
            self.lanes = max(self.lanes, lanes_dividing(width, 2 * CACHE_LINE // self.dtype.itemsize))
        self._step = 1 if self._across else self.lanes
        self._row: tuple[Index, Index] = (0, 0)

    @contextmanager
    def each(self, pieces: int = 1) -> Iterator[Value]:
        """Gives the number of the piece."""
        code, lanes, grid = self.code, self.lanes if self._across else 1, (pieces, *self._shape)
        blocks = self._build.blocks(grid, self.length // pieces * self._cost, unit=lanes)
        piece_span, outer_span, inner_span = code.divide(grid, blocks)
        with (
            code.loop(*piece_span if pieces > 1 else Span(0, 1)) as piece,
            code.loop(*outer_span) as outer,
            code.vectors(inner_span if self._shape[1] > 1 else Span(0, 1), self._shape[1], lanes) as (_, inner),
        ):
            self._row = (outer, inner)
            yield piece

    @contextmanager
    def elements(self, span: Span | None = None) -> Iterator[tuple[Value, Value]]:
        with self.code.vectors(span or Span(0, self.code.size(self.length)), self.length, self._step) as found:
            yield found

    def _cursor(self, position: Value) -> Cursor:
        return Cursor((*self._shape, self.length), (*self._row, position), self.lanes, 1 if self._across else 2)

    def read(self, count: Value, position: Value) -> Value:
        return evaluate(self.code, self._operand, self._cursor(position))

    def positions(self, position: Value) -> Value:
        return position + self.code.vector([0 if self._across else lane for lane in range(self.lanes)], INT64)

    def kept(self, element: Element) -> tuple[Element, Element]:
        """`element`, now also keeping its values, and a function that gives them again in a later pass."""
        room = self.code.scratch(self.dtype, (self.length + self._step) * (self.lanes // self._step))

        def compute(count: Value, position: Value) -> Value:
            value = element(count, position)
            (room + count * (self.lanes // self._step)).store(value)
            return value

        return compute, lambda count, _: (room + count * (self.lanes // self._step)).load(self.lanes)

    def read_twice(self) -> tuple[Element, Element]:
        return (self.read, self.read) if self._operand.plain else self.kept(self.read)

    def fold(self, kind: str, element: Element, dtype: DType | None = None, span: Span | None = None) -> Value:
        """Combine `element` over the row, or a `span` of it that starts at a whole run."""
        code, combine, dtype = self.code, COMBINE[kind], dtype or self.dtype
        neutral, wide = identity(kind, dtype), exact_type(kind, dtype)
        run_type = wide if kind == "prod" else dtype
        total, length = code.variable(code.constant(neutral, wide, self.lanes)), code.size(self.length)
        with code.loop(*span or Span(0, length), _RUN * self._step) as start:
            run = code.variable(code.constant(neutral, run_type, self.lanes))
            with self.elements(Span(start, (start + _RUN * self._step).at_most(length))) as (count, position):
                value = element(count, position)
                if not always(self.length % self._step, 0) and kind in ("sum", "prod"):
                    value = (self.positions(position) >= count).select(value, neutral)
                run.value = combine(run.value, convert(value, run_type))
            total.value = combine(total.value, convert(run.value, wide))
        return convert(total.value if self._across else total.value.fold(combine), dtype)

    def piece_span(self, piece: Value) -> Span:
        return Span(piece * _PIECE, (piece * _PIECE + _PIECE).at_most(self.code.size(self.length)))

    def at_piece(self, piece: Value) -> Cursor:
        shape = (*self._shape, ceil_div(self.length, _PIECE))
        return Cursor(shape, (*self._row, piece), self.lanes if self._across else 1, 1)

    def fold_pieces(self, kind: str) -> Buffer:
        """Combine each piece of each row apart."""
        pieces = ceil_div(self.length, _PIECE)
        partials = self._build.workspace(self.dtype, math.prod(self._shape) * pieces)
        with self.each(pieces) as piece:
            total = self.fold(kind, self.read, span=self.piece_span(piece))
            store(self.code, Place(partials, Layout.contiguous(partials.size)), self.at_piece(piece), total)
        return partials

    def write(self, position: Value, result: Value) -> None:
        finish(self.code, self._build.kernel.writes, self._cursor(position), result)

    def write_one(self, result: Value) -> None:
        at = Cursor(self._shape, self._row, self.lanes if self._across else 1)
        finish(self.code, self._build.kernel.writes, at, result)


def generate_reduce(build: Build) -> None:
    rows, kind = Rows(build), build.anchor.attrs["kind"]
    if kind in ("sum", "max", "min") and rows.length >= 4 * _PIECE:
        rows = Rows(build, partials=rows.fold_pieces(kind))
    with rows.each():
        if kind in COMBINE:
            rows.write_one(rows.fold(kind, rows.read))
            return
        first, again = rows.read_twice()
        best = rows.fold(kind.removeprefix("arg"), first)

        def candidate(count: Value, position: Value) -> Value:
            value = again(count, position)
            return (value.equals(best) | value.is_nan()).select(rows.positions(position), identity("min", INT64))

        rows.write_one(rows.fold("min", candidate, INT64))


def generate_scan(build: Build) -> None:
    """Threads share a long row of integers, such as the ranks of a mask. Floats would depend on the division."""
    node, kind = build.anchor, build.anchor.attrs["kind"]
    is_shared = node.dtype not in FLOATS and build.machine.threads > 1 and node.shape[-1] >= 4 * _PIECE
    partials = Rows(build).fold_pieces(kind) if is_shared else None
    rows = Rows(build, along=False, cost=4)
    code, wide = rows.code, exact_type(kind, rows.dtype)
    with rows.each(ceil_div(rows.length, _PIECE) if partials else 1) as piece:
        total = code.variable(code.constant(identity(kind, wide), wide, rows.lanes))
        if partials:
            with code.loop(0, piece) as earlier:
                total.value = COMBINE[kind](total.value, evaluate(code, load(partials), rows.at_piece(earlier)))
        with rows.elements(rows.piece_span(piece) if partials else None) as (count, position):
            total.value = COMBINE[kind](total.value, convert(rows.read(count, position), wide))
            rows.write(position, convert(total.value, rows.dtype))


def generate_softmax(build: Build) -> None:
    rows = Rows(build, cost=4)
    with rows.each():
        first, again = rows.read_twice()
        top = rows.fold("max", first)

        def weight(count: Value, position: Value) -> Value:
            return elementary.exp(again(count, position) - top)

        if build.anchor.attrs["log"]:
            shift = elementary.log(rows.fold("sum", weight))
            with rows.elements() as (count, position):
                rows.write(position, again(count, position) - top - shift)
        else:
            compute, recall = rows.kept(weight)
            scale = 1.0 / rows.fold("sum", compute)
            with rows.elements() as (count, position):
                rows.write(position, recall(count, position) * scale)


def generate_norm(build: Build) -> None:
    rows, attrs = Rows(build, cost=3), build.anchor.attrs
    length, eps = (rows.code.number(number, rows.dtype) for number in (rows.length, attrs["eps"]))
    with rows.each():
        first, again = rows.read_twice()
        mean = rows.fold("sum", first) / length if attrs["center"] else None

        def square(count: Value, position: Value) -> Value:
            value = first(count, position) if mean is None else again(count, position) - mean
            return value * value

        scale = 1.0 / (rows.fold("sum", square) / length + eps).intrinsic("sqrt")
        with rows.elements() as (count, position):
            value = again(count, position)
            rows.write(position, (value if mean is None else value - mean) * scale)
