"""Arithmetic on sizes, checks of them, and conditionals."""

import math
import operator
from collections.abc import Callable
from typing import Any

from devfw.errors import InputError
from devfw.ir import Node, ops
from devfw.ir.dtypes import BOOL
from devfw.ir.graph import attribute
from devfw.ir.node import Scalar, ancestors
from devfw.lowering.aten.common import Operand, aten, require, truth
from devfw.lowering.table import lowers

_LARGEST_EXPONENT = 1024  # Python's integers have no limit, so a damaged exponent would take all memory.


def _power(base: Scalar, exponent: Scalar) -> Any:
    require(abs(exponent) <= _LARGEST_EXPONENT, "the exponent is too large for a size")
    return base**exponent


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    def lower(*numbers: Scalar) -> Any:
        require(all(isinstance(number, int | float) for number in numbers), "the operands must be numbers")
        result = function(*numbers)
        require(not isinstance(result, int) or result.bit_length() <= 64, "the result is too large for a size")
        return result

    return lower


_SIZE_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "pos")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_", "not_", "xor")},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt", "log2")},
    **{function.__name__: function for function in (abs, min, max, round, float, int)},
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


def _lower_guarded(branch: Callable[[], list[Operand]], taken: Node) -> list[Operand]:
    """The branch's results, with every index zero unless `taken`, so that only the branch that counts can fail."""
    start = ops.placeholder((), BOOL).serial
    results = branch()
    guarded: dict[Node, Node] = {}
    roots = [result for result in results if isinstance(result, Node)]
    for node in ancestors(roots, lambda node: node.inputs if node.serial > start else ()):
        if node.serial < start or not node.inputs:
            continue
        inputs = [guarded.get(operand, operand) for operand in node.inputs]
        if node.op in ("gather", "gather_elements", "scatter") and not ops.is_fixed(inputs[1]):
            inputs[1] = ops.where(taken, inputs[1], 0)
        guarded[node] = ops.rebuild(node, inputs)
        attribute([guarded[node]], node.source)
    return [guarded.get(result, result) if isinstance(result, Node) else result for result in results]


def _either(taken: Node, a: Operand, b: Operand) -> Operand:
    if isinstance(a, Node) and isinstance(b, Node) and a.shape == b.shape:
        return ops.where(taken, a, b)
    require(a == b, f"the branches give {a} and {b}, but a choice made by data needs results of one shape")
    return a


@lowers("higher_order.cond")
def cond(
    predicate: Operand, if_true: Callable[[], list[Operand]], if_false: Callable[[], list[Operand]]
) -> list[Operand]:
    """A choice made by sizes lowers one branch. A choice made by data computes both, and selects."""
    known = ops.scalar_value(predicate) if isinstance(predicate, Node) else predicate
    if known is not None or not isinstance(predicate, Node):
        return if_true() if known else if_false()
    taken = ops.reshape(truth(predicate), ())
    pairs = zip(_lower_guarded(if_true, taken), _lower_guarded(if_false, ~taken), strict=True)
    return [_either(taken, a, b) for a, b in pairs]
