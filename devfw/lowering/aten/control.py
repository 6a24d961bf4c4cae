"""Arithmetic on sizes, and checks of them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from devfw.errors import InputError
from devfw.ir import Node
from devfw.ir.node import Scalar
from devfw.lowering.aten.common import aten, require
from devfw.lowering.table import lowers
from devfw.sizes import apply

_LARGEST_EXPONENT = 1024  # Python's integers have no limit, so a damaged exponent would take all memory.


def _power(base: Scalar, exponent: Scalar) -> Any:
    require(abs(exponent) <= _LARGEST_EXPONENT, "the exponent is too large for a size")
    return base**exponent


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    def lower(*numbers: Scalar) -> Any:
        require(all(isinstance(number, int | float) for number in numbers), "the operands must be numbers")
        result = function(*numbers)
        require(not isinstance(result, int) or -(2**64) < result < 2**64, "the result is too large for a size")
        return result

    return lower


_SIZE_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "pos")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "not_", "xor")},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{function.__name__: function for function in (abs, min, max, round)},
    # These would pin a number that varies.
    **{function.__name__: functools.partial(apply, function) for function in (math.sqrt, math.log2, float)},
    "int": math.trunc,
    "pow": _power,
    "lshift": lambda value, count: value * _power(2, count),
    "rshift": operator.rshift,
    "ite": lambda condition, a, b: a if condition else b,
}
for _name, _function in _SIZE_ARITHMETIC.items():
    lowers(f"operator.{_name}")(_on_numbers(_function))


@aten("sym_size.int")
def size(x: Node, dim: int) -> int:
    return x.shape[dim]


@aten("sym_numel")
def numel(x: Node) -> int:
    return x.size


@aten("_assert_scalar")
def assert_scalar(condition: Scalar, message: str) -> tuple[()]:
    if not condition:
        raise InputError(f"the inputs break a condition that held at export: {message}")
    return ()


@lowers("devfw.require")
def require_of_data(condition: Scalar, problem: str) -> tuple[()]:
    if not condition:
        raise InputError(problem)
    return ()
