"""Sums, products, quotients, powers and rounding, element by element."""

import functools
import math

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOATS
from devfw.ir.node import Scalar
from devfw.lowering.aten.common import Operand, absolute, aten, equal, floor, isnan, require, sqrt
from devfw.lowering.aten.promotion import elementwise, floating, for_arithmetic, result_type

elementwise("abs")(absolute)
elementwise("neg")(functools.partial(ops.pointwise, "neg"))
elementwise("mul.Tensor", "mul.Scalar", operands=2)(functools.partial(ops.pointwise, "mul"))
elementwise("fmod.Tensor", "fmod.Scalar", operands=2)(functools.partial(ops.pointwise, "rem"))
elementwise("maximum", "max.other", operands=2)(ops.maximum)
elementwise("minimum", "min.other", operands=2)(ops.minimum)


def scaled(x: Node, factor: Scalar) -> Node:
    return x if factor == 1 else x * factor


@elementwise("add.Tensor", "add.Scalar", operands=2)
def add(a: Node, b: Node, alpha: Scalar = 1) -> Node:
    return a + scaled(b, alpha)


@elementwise("sub.Tensor", "sub.Scalar", operands=2)
def sub(a: Node, b: Node, alpha: Scalar = 1) -> Node:
    return a - scaled(b, alpha)


@elementwise("rsub.Tensor", "rsub.Scalar", operands=2)
def rsub(a: Node, b: Node, alpha: Scalar = 1) -> Node:
    return sub(b, a, alpha)


@elementwise("addcmul", operands=3)
def addcmul(x: Node, a: Node, b: Node, value: Scalar = 1) -> Node:
    return x + a * value * b


@elementwise("addcdiv", operands=3)
def addcdiv(x: Node, a: Node, b: Node, value: Scalar = 1) -> Node:
    return x + a * value / b


def _rounds_down(rest: Node, divisor: Node) -> Node:
    """Where the truncated quotient is one more than the floor."""
    return ~equal(rest, 0) & ((rest < 0) ^ (divisor < 0))


@elementwise("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor", operands=2)
def remainder(a: Node, b: Node) -> Node:
    rest = ops.pointwise("rem", a, b)
    return ops.where(_rounds_down(rest, b), rest + b, rest)


@elementwise("floor_divide", "floor_divide.Scalar", operands=2)
def floor_divide(a: Node, b: Node) -> Node:
    rest = ops.pointwise("rem", a, b)
    correction = ops.cast(_rounds_down(rest, b), a.dtype)
    if a.dtype not in FLOATS:
        return a / b - correction
    # floor(a / b) would be one too large where the quotient rounds up to a whole number.
    return ops.where(equal(b, 0), a / b, ops.pointwise("round", (a - rest) / b - correction))


@aten("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode")
def div(a: Operand, b: Operand, rounding: str | None = None) -> Node:
    require(rounding in (None, "floor", "trunc"), f"unknown rounding mode {rounding!r}")
    dtype = result_type(a, b) if rounding else floating(result_type(a, b))
    a, b = for_arithmetic(a, dtype), for_arithmetic(b, dtype)
    if rounding == "floor":
        return ops.cast(floor_divide(a, b), dtype)
    quotient = ops.cast(a / b, dtype)
    return trunc(quotient) if rounding else quotient


@elementwise("reciprocal", to_float=True)
def reciprocal(x: Node) -> Node:
    return 1 / x


@elementwise("pow.Tensor_Tensor", "pow.Scalar", operands=2)
def power(base: Node, exponent: Node) -> Node:
    return ops.pointwise("pow", base, exponent)


@elementwise("pow.Tensor_Scalar", operands=2)
def fixed_power(base: Node, exponent: Node) -> Node:
    """The exponents that torch also treats apart."""
    value = ops.scalar_value(exponent)
    if value in (2, 3):
        return base * base if value == 2 else base * base * base
    if base.dtype in FLOATS and value in (0.5, -0.5):
        return sqrt(base) if value == 0.5 else 1 / sqrt(base)
    if base.dtype in FLOATS and value in (-1, -2):
        return 1 / (base if value == -1 else base * base)
    return power(base, exponent)


@elementwise("clamp", "clamp.Tensor", operands=3)
def clamp(x: Node, low: Operand | None = None, high: Operand | None = None) -> Node:
    x = x if low is None else ops.maximum(x, low)
    return x if high is None else ops.minimum(x, high)


elementwise("clamp_min", "clamp_min.Tensor", operands=2)(ops.maximum)
elementwise("clamp_max", "clamp_max.Tensor", operands=2)(ops.minimum)


@elementwise("fmax", operands=2)
def fmax(a: Node, b: Node) -> Node:
    return ops.where((a > b) | ~equal(b, b), a, b)


@elementwise("fmin", operands=2)
def fmin(a: Node, b: Node) -> Node:
    return ops.where((a < b) | ~equal(b, b), a, b)


@elementwise("sign", "sgn")
def sign(x: Node) -> Node:
    return ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype)


@aten("signbit")
def signbit(x: Node) -> Node:
    x = for_arithmetic(x, x.dtype)
    return (x < 0) | (1 / x < 0) if x.dtype in FLOATS else x < 0


@elementwise("copysign.Tensor", "copysign.Scalar", operands=2, to_float=True)
def copysign(magnitude: Node, signed: Node) -> Node:
    return ops.where(signbit(signed), -absolute(magnitude), absolute(magnitude))


@elementwise("hypot", operands=2, to_float=True)
def hypot(a: Node, b: Node) -> Node:
    a, b = absolute(a), absolute(b)
    large, small = ops.maximum(a, b), ops.minimum(a, b)
    ratio = ops.where(equal(large, 0), 0, small / large)
    return ops.where(equal(a, math.inf) | equal(b, math.inf), math.inf, large * sqrt(1 + ratio * ratio))


@aten("floor")
def round_down(x: Node) -> Node:
    return floor(x) if x.dtype in FLOATS else x


@aten("ceil")
def ceil(x: Node) -> Node:
    return -floor(-x) if x.dtype in FLOATS else x


@aten("trunc")
def trunc(x: Node) -> Node:
    return ops.pointwise("trunc", x) if x.dtype in FLOATS else x


@elementwise("frac")
def frac(x: Node) -> Node:
    return x - trunc(x)


@elementwise("round", "round.decimals")
def round_to_even(x: Node, decimals: int = 0) -> Node:
    if x.dtype not in FLOATS:
        return x
    shift = 10.0 ** abs(decimals)
    return ops.pointwise("round", x * shift) / shift if decimals >= 0 else ops.pointwise("round", x / shift) * shift


@elementwise("lerp.Scalar", "lerp.Tensor", operands=3)
def lerp(start: Node, end: Node, weight: Node) -> Node:
    span = end - start
    return ops.where(absolute(weight) < 0.5, start + weight * span, end - span * (1 - weight))


@elementwise("xlogy.Tensor", "xlogy.Scalar_Self", "xlogy.Scalar_Other", operands=2, to_float=True)
def xlogy(x: Node, y: Node) -> Node:
    return ops.where(equal(x, 0) & ~isnan(y), 0, x * ops.pointwise("log", y))
