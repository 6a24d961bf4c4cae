"""Roots, exponentials, logarithms, and the circular and hyperbolic functions."""

import functools
import math

import numpy as np

from devfw.ir import Node, ops
from devfw.lowering.aten.common import absolute, cos, equal, exp, isnan, log, log1p, sin, sqrt, tanh
from devfw.lowering.aten.promotion import elementwise

_LN2 = math.log(2)
_HUGE = 1e9  # From here on x * x + 1 equals x * x in every float type, and further on it would overflow.

for _op in ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf"):
    elementwise(_op, to_float=True)(functools.partial(ops.pointwise, _op))


@elementwise("rsqrt", to_float=True)
def rsqrt(x: Node) -> Node:
    return 1 / sqrt(x)


@elementwise("exp2", to_float=True)
def exp2(x: Node) -> Node:
    return ops.pointwise("pow", 2, x)


@elementwise("log2", to_float=True)
def log2(x: Node) -> Node:
    return _logarithm(x, 2)


@elementwise("log10", to_float=True)
def log10(x: Node) -> Node:
    return _logarithm(x, 10)


def _logarithm(x: Node, base: int) -> Node:
    """Models take the floor of these, so a power of the base must not come out a rounding error short."""
    value = log(x) / math.log(base)
    whole = ops.pointwise("round", value)
    rounding_error = absolute(whole) * (2 * float(np.finfo(x.dtype).eps))
    return ops.where(absolute(value - whole) < rounding_error, whole, value)


@elementwise("logaddexp", operands=2, to_float=True)
def logaddexp(a: Node, b: Node) -> Node:
    gap = ops.where(equal(a, b), 0, absolute(a - b))  # Equal infinities have no difference.
    return ops.maximum(a, b) + log1p(exp(-gap))


@elementwise("logaddexp2", operands=2, to_float=True)
def logaddexp2(a: Node, b: Node) -> Node:
    return logaddexp(a * _LN2, b * _LN2) / _LN2


@elementwise("tan", to_float=True)
def tan(x: Node) -> Node:
    return sin(x) / cos(x)


@elementwise("atan2", operands=2, to_float=True)
def atan2(y: Node, x: Node) -> Node:
    return ops.pointwise("atan2", y, x)


@elementwise("atan", to_float=True)
def atan(x: Node) -> Node:
    return ops.pointwise("atan2", x, 1)


@elementwise("asin", to_float=True)
def asin(x: Node) -> Node:
    return atan2(x, sqrt((1 - x) * (1 + x)))


@elementwise("acos", to_float=True)
def acos(x: Node) -> Node:
    return atan2(sqrt((1 - x) * (1 + x)), x)


@elementwise("sinh", to_float=True)
def sinh(x: Node) -> Node:
    return tanh(x) * cosh(x)


@elementwise("cosh", to_float=True)
def cosh(x: Node) -> Node:
    root = exp(absolute(x) / 2)  # exp(x) itself overflows before cosh(x) does.
    return 0.5 * root * root + 0.5 / (root * root)


@elementwise("asinh", to_float=True)
def asinh(x: Node) -> Node:
    size = absolute(x)
    value = ops.where(size > _HUGE, log(size) + _LN2, log1p(size + size * size / (1 + sqrt(1 + size * size))))
    return ops.where(x < 0, -value, value)


@elementwise("acosh", to_float=True)
def acosh(x: Node) -> Node:
    return ops.where(x > _HUGE, log(x) + _LN2, log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1)))


@elementwise("atanh", to_float=True)
def atanh(x: Node) -> Node:
    return 0.5 * (log1p(x) - log1p(-x))


@elementwise("ldexp.Tensor", operands=2, to_float=True)
def ldexp(x: Node, exponent: Node) -> Node:
    return x * exp2(exponent)


@elementwise("angle", to_float=True)
def angle(x: Node) -> Node:
    return ops.where(isnan(x), x, ops.cast(x < 0, x.dtype) * math.pi)
