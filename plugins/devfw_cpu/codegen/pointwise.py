"""The IR's pointwise ops on values, and the two that `integers/rounding.py` adds."""

import operator
from collections.abc import Callable
from functools import partial

from devfw_cpu.codegen import elementary, integers
from devfw_cpu.codegen.values import Value


def maximum(a: Value, b: Value) -> Value:
    return b.is_nan().select(b, a.at_least(b)) if a.is_real else a.at_least(b)


def minimum(a: Value, b: Value) -> Value:
    return b.is_nan().select(b, a.at_most(b)) if a.is_real else a.at_most(b)


def _harmless_divisor(b: Value) -> Value:
    """Dividing by 0 traps, and so does dividing the lowest integer by -1."""
    return (b.equals(0) | b.equals(-1)).select(1, b)


def _div(a: Value, b: Value) -> Value:
    if a.is_real:
        return a / b
    return b.equals(0).select(0, b.equals(-1).select(-a, a / _harmless_divisor(b)))


def _rem(a: Value, b: Value) -> Value:
    return elementary.from_library("fmod", a, b) if a.is_real else a.binary("srem", _harmless_divisor(b))


def _pow(a: Value, b: Value) -> Value:
    if a.is_real:
        return elementary.power(a, b)
    code, base = a.code, b.like(a)
    product, square = code.variable(base.like(1)), code.variable(base)
    remaining = code.variable((b < 0).select(b & 1, b))
    with code.repeat_while(lambda: remaining.value.fold(operator.or_).nonzero()):
        product.value = (remaining.value & 1).nonzero().select(product.value * square.value, product.value)
        square.value *= square.value
        remaining.value >>= 1
    return ((b >= 0) | a.equals(1) | a.equals(-1)).select(product.value, 0)


def _shl(a: Value, b: Value) -> Value:
    width = a.dtype.itemsize * 8
    return b.within(width).select(a << (b & (width - 1)), 0)


def _shr(a: Value, b: Value) -> Value:
    width = a.dtype.itemsize * 8
    return a >> b.within(width).select(b, width - 1)


OPS: dict[str, Callable[..., Value]] = {
    **{op: getattr(operator, op) for op in ("neg", "add", "sub", "mul", "lt", "le", "xor")},
    **{op: getattr(elementary, op) for op in ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")},
    "atan2": partial(elementary.from_library, "atan2"),
    **{op: partial(Value.intrinsic, name=op) for op in ("floor", "trunc", "sqrt")},
    "round": partial(Value.intrinsic, name="rint"),
    "abs": lambda x: x.intrinsic("fabs") if x.is_real else x.at_least(-x),
    "isnan": Value.is_nan,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "eq": Value.equals,
    "where": Value.select,
    "maximum": maximum,
    "minimum": minimum,
    "div": _div,
    "rem": _rem,
    "pow": _pow,
    "shl": _shl,
    "shr": _shr,
    "multiply_add": Value.multiply_add,
    "nearest": integers.nearest,
}

# Cheaper forms for a float op whose second operand is a known number, by the op, or by the op and the number.
WITH_NUMBER: dict[str, Callable[[Value, Value], Value]] = {"maximum": Value.at_least, "minimum": Value.at_most}
POWERS: dict[float, Callable[[Value], Value]] = {
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (x * x) * (x * x),
    -1: lambda x: 1.0 / x,
}
