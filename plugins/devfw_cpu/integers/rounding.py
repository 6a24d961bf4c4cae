"""Shortening the epilogues that turn a product's sums into bytes.

A model scales the sums, adds a bias, clips, divides by the next scale, rounds, adds a zero point and clips again. That
is one multiply-add and one clip, once the constants have been multiplied out. The expressions gain two ops:

- "multiply_add" of three floats;
- "nearest": the int32 that is nearest to a float, after a clip between two literals which takes NaN to the lower.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np

from devfw.ir import Constant, Node, ops
from devfw.ir.dtypes import FLOAT32, INT32
from devfw.kit import Buffer, Expr, Kernel, Layout, load, varies, walk
from devfw_cpu.rewrites import by_channel

Number: TypeAlias = float | Node  # One for all channels, or a constant with one for each.
_LIMIT = 2.0**22  # Of the whole numbers that are handled as floats.


@dataclasses.dataclass(eq=False)
class Clip:
    """A sum between two bounds, and then perhaps rounded."""

    inner: Sum
    low: float = -math.inf
    high: float = math.inf
    is_rounded: bool = False


class Sum(NamedTuple):
    """A constant plus multiples of some terms."""

    terms: Mapping[Expr | Clip, Number]
    constant: Number = 0.0

    def plus(self, other: Sum) -> Sum:
        added = {term: self.terms[term] + k if term in self.terms else k for term, k in other.terms.items()}
        return Sum({**self.terms, **added}, self.constant + other.constant)

    def times(self, factor: Number) -> Sum:
        is_zero = isinstance(self.constant, float) and self.constant == 0
        return Sum({term: k * factor for term, k in self.terms.items()}, 0.0 if is_zero else self.constant * factor)

    def as_clip(self) -> Clip:
        """A clip that is scaled and shifted is a clip of what is scaled and shifted."""
        clip, factor, shift = self._lone_clip()
        if clip is None or factor <= 0 or clip.is_rounded:
            return Clip(self)
        return Clip(
            clip.inner.times(factor).plus(Sum({}, shift)), clip.low * factor + shift, clip.high * factor + shift
        )

    def as_steps(self) -> tuple[Clip, float] | None:
        """A rounded clip and a whole number, if this is their sum."""
        clip, factor, shift = self._lone_clip()
        return (clip, shift) if clip and clip.is_rounded and factor == 1 and _is_whole(shift) else None

    def _lone_clip(self) -> tuple[Clip | None, float, float]:
        (term, factor), *others = self.terms.items() or [(None, 0.0)]
        if not others and isinstance(term, Clip) and isinstance(factor, float) and isinstance(self.constant, float):
            return term, factor, self.constant
        return None, 0.0, 0.0

    def clipped(self, low: float, high: float) -> Sum:
        steps = self.as_steps()
        is_on_steps = all(_is_whole(bound) or math.isinf(bound) for bound in (low, high))
        clip, shift = steps if steps and is_on_steps else (self.as_clip(), 0.0)
        new_low, new_high = (min(max(bound, low - shift), high - shift) for bound in (clip.low, clip.high))
        return Sum({dataclasses.replace(clip, low=new_low, high=new_high): 1.0}, shift)

    def rounded(self) -> Sum:
        clip = self.as_clip()
        return Sum({Clip(clip.inner, float(np.rint(clip.low)), float(np.rint(clip.high)), is_rounded=True): 1.0})

    def is_whole_within(self, low: float, high: float) -> bool:
        steps = self.as_steps()
        return steps is not None and low <= steps[0].low + steps[1] and steps[0].high + steps[1] <= high


def _is_whole(number: float) -> bool:
    return abs(number) <= _LIMIT and number == round(number)


def _literal(value: float) -> Expr:
    return Expr("literal", FLOAT32, value=value)


def _number(expr: Expr) -> float | None:
    is_number = expr.op == "literal" and not varies(expr.value) and abs(expr.value) <= np.finfo(FLOAT32).max
    return float(expr.value) if is_number else None


def shorten_rounding(kernel: Kernel) -> Kernel:
    """Only an integer product's constants are multiplied out. Any other kernel rounds exactly what it did before."""
    expressions = walk(write.value for write in kernel.writes)
    if not any(expr.op == "round" for expr in expressions):
        return kernel
    anchor = kernel.anchor
    shortener = _Shortener(anchor if anchor is not None and "integer" in anchor.attrs else None)
    for expr in expressions:
        shortener.visit(expr)
    return dataclasses.replace(kernel, writes=[w._replace(value=shortener.new[w.value]) for w in kernel.writes])


class _Shortener:
    def __init__(self, product: Node | None) -> None:
        self._product = product
        self.new: dict[Expr, Expr] = {}
        self._sums: dict[Expr, Sum] = {}
        self._written: dict[Clip, Expr] = {}

    def visit(self, expr: Expr) -> None:
        """What is neither rounded nor on its way to a rounding stays as it is, to the last bit."""
        args = tuple(self.new[arg] for arg in expr.args)
        new = dataclasses.replace(expr, args=args) if args else expr
        found = self._as_sum(expr)
        if found and expr.op == "cast" and expr.dtype == INT32:
            new = dataclasses.replace(self._nearest(found), source=expr.source)
        self.new[expr], self._sums[expr] = new, found or Sum({new: 1.0})

    def _as_sum(self, expr: Expr) -> Sum | None:
        sums = [self._sums[arg] for arg in expr.args]
        if expr.op == "narrow":
            limits = np.iinfo(expr.value) if expr.dtype == INT32 else None
            return sums[0] if limits and sums[0].is_whole_within(limits.min, limits.max) else None
        if expr.op == "cast":
            return sums[0] if expr.dtype in (FLOAT32, INT32) and sums[0].is_whole_within(-_LIMIT, _LIMIT) else None
        if expr.dtype != FLOAT32:
            return None
        if expr.op == "round":
            return sums[0].rounded()
        if expr.op == "where":
            return self._floor(expr)
        if (number := _number(expr)) is not None:
            return Sum({}, number)
        last = _number(expr.args[-1]) if expr.args else None
        if expr.op in ("maximum", "minimum") and last is not None:
            return sums[0].clipped(*((last, math.inf) if expr.op == "maximum" else (-math.inf, last)))
        if self._product is None:
            is_exact = expr.op == "add" and last is not None and _is_whole(last) and sums[0].as_steps()
            return sums[0].plus(sums[1]) if is_exact else None
        if (constant := by_channel(expr, self._product)) is not None:
            return Sum({}, ops.reshape(constant, (-1,)))
        return _arithmetic(expr.op, sums, last)

    def _floor(self, where: Expr) -> Sum | None:
        """`where(low < x, minimum(x, high), low)`, which is how ONNX clips."""
        condition, chosen, other = where.args
        if condition.op != "lt" or chosen.op != "minimum" or chosen.args[0] is not condition.args[1]:
            return None
        low, high = _number(other), _number(chosen.args[1])
        if low is None or high is None or low != _number(condition.args[0]) or low > high:
            return None
        return self._sums[chosen.args[0]].clipped(low, high)

    def _nearest(self, steps: Sum) -> Expr:
        found = steps.as_steps()
        assert found is not None
        clip, shift = found
        # Ties go to the even neighbour, so an odd shift would move them.
        early = shift if self._product is not None and shift % 2 == 0 else 0.0
        inner = self._write(clip.inner.plus(Sum({}, early)))
        nearest = Expr("nearest", INT32, (inner, _literal(clip.low + early), _literal(clip.high + early)))
        late = Expr("literal", INT32, value=int(shift - early))
        return Expr("add", INT32, (nearest, late)) if late.value else nearest

    def _write(self, total: Sum) -> Expr:
        is_zero = isinstance(total.constant, float) and total.constant == 0 and total.terms
        result = None if is_zero else self._write_number(total.constant)
        for term, factor in total.terms.items():
            value = self._write_clip(term) if isinstance(term, Clip) else term
            if isinstance(factor, float) and factor == 1:
                result = Expr("add", FLOAT32, (value, result)) if result else value
            elif result:
                result = Expr("multiply_add", FLOAT32, (value, self._write_number(factor), result))
            else:
                result = Expr("mul", FLOAT32, (value, self._write_number(factor)))
        assert result is not None
        return result

    def _write_clip(self, clip: Clip) -> Expr:
        if clip not in self._written:
            value = self._write(clip.inner)
            for op, bound in (("maximum", clip.low), ("minimum", clip.high)):
                value = value if math.isinf(bound) else Expr(op, FLOAT32, (value, _literal(bound)))
            self._written[clip] = Expr("round", FLOAT32, (value,)) if clip.is_rounded else value
        return self._written[clip]

    def _write_number(self, number: Number) -> Expr:
        if isinstance(number, float):
            return _literal(number)
        assert isinstance(number, Constant) and self._product is not None
        layout = Layout.of([(self._product.size // number.size, 0), (number.size, 1)])
        return load(Buffer("constant", FLOAT32, number.size, number), layout)


def _arithmetic(op: str, sums: list[Sum], last: float | None) -> Sum | None:
    if op in ("add", "sub"):
        return sums[0].plus(sums[1] if op == "add" else sums[1].times(-1.0))
    if op == "mul" and not sums[1].terms:
        return sums[0].times(sums[1].constant)
    return sums[0].times(1 / last) if op == "div" and last else None
