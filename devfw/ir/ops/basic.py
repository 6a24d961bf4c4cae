"""Leaves, and the one place where nodes are made."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from devfw import sizes
from devfw.errors import ProgramError
from devfw.ir import dtypes
from devfw.ir.dtypes import INT64, Array, DType
from devfw.ir.node import Constant, Node, Scalar, Shape

PRECISE = "precise "  # Begins the key of a constant that no `precision` may round, nor what is multiplied by it.


def require(condition: bool, op: str, problem: str, *operands: object) -> None:
    if not condition:
        raise ProgramError(f"{op}: {problem}" + (f" (got {', '.join(map(repr, operands))})" if operands else ""))


def integers(values: Iterable[int]) -> Shape:
    return tuple(
        [value if isinstance(value, int) and not isinstance(value, bool) else operator.index(value) for value in values]
    )


def checked_axis(op: str, axis: int, x: Node) -> int:
    require(-x.ndim <= axis < x.ndim, op, "the axis is out of range", axis, x)
    return operator.index(axis) % x.ndim


def placeholder(shape: Sequence[int], dtype: DType, name: str = "") -> Node:
    """An `input` of a graph."""
    return Node("input", (), {"name": name}, integers(shape), np.dtype(dtype))


def constant(value: Array | Scalar | Sequence[Any], dtype: DType | None = None, *, key: str | None = None) -> Node:
    """A `constant`. Give a weight a `key`, which spares hashing it. A number that varies between calls is data."""
    if sizes.is_size(value) and sizes.may_shape(value):
        size = Node("size", (Constant(np.zeros((), INT64)),), {"value": value}, (), INT64)
        return size if dtype in (None, INT64) else Node("cast", (size,), {}, (), np.dtype(dtype))
    if issubclass(type(value), sizes.Number):
        return table((), np.asarray(sizes.now(value)).dtype if dtype is None else dtype, np.array, value)
    array = np.asarray(value)
    return Constant(array if dtype is None else dtypes.convert(array, dtype), key)


class Table(NamedTuple):
    """An input of a graph that the runtime itself fills, from the sizes of each call."""

    node: Node
    function: Callable[..., Array]
    arguments: tuple[Any, ...]

    def present_value(self) -> Array:
        array = dtypes.convert(self.function(*sizes.now(self.arguments)), self.node.dtype)
        return np.asarray(array.reshape(sizes.now(self.node.shape)), order="C")


def table(shape: Sequence[int], dtype: DType, function: Callable[..., Array], *arguments: Any) -> Node:
    """The constant `function(*arguments)`, in that shape and type. If an argument varies, it is an input instead."""
    varying = next((number for number in arguments if sizes.varies(number)), None)
    if varying is None or varying.symbols.tables is None:
        return constant(function(*sizes.pinned(arguments)).reshape(shape), dtype)
    made = Table(placeholder(shape, dtype), function, arguments)
    node: Node = varying.symbols.tables.setdefault((function, repr((arguments, shape, dtype))), made).node
    return node


def full(shape: Sequence[int], value: Scalar, dtype: DType) -> Node:
    """`value` repeated, at no cost in memory."""
    shape = integers(shape)
    if 0 in shape:
        Node("constant", (), {}, shape, dtype)  # Refuses an absurd shape before numpy sees it.
        return Constant(np.empty(shape, dtype))
    if sizes.varies(value):
        one = constant(value, dtype)
        one = Node("reshape", (one,), {}, (1,) * len(shape), one.dtype) if shape else one
    else:
        one = constant(np.full((1,) * len(shape), value), dtype)
    return one if one.shape == shape else Node("expand", (one,), {}, shape, dtype)


def is_fixed(x: Node) -> bool:
    """Whether `x` is known before the run. A broadcast constant is, but stays a node so as not to be written out."""
    return isinstance(x.inputs[0], Constant) and not x.varies if x.op == "expand" else isinstance(x, Constant)


def scalar_value(x: Node) -> Scalar | None:
    """The number that `x` repeats, if it is a constant of one element or a broadcast of one."""
    base = x.inputs[0] if x.op == "expand" else x
    if not isinstance(base, Constant) or base.size != 1:
        return None
    value: Scalar = dtypes.convert(base.value, dtypes.widened(base.dtype)).item()
    return value


def origin(x: Node) -> Node:
    """The op that gave `x`, even where it has been folded into a constant."""
    return x.recipe if isinstance(x, Constant) and x.recipe is not None else x


def make(op: str, inputs: Sequence[Node], shape: Shape, dtype: DType, /, **attrs: Any) -> Node:
    """A node, or a constant in its place. No op that a backend sees has an empty result."""
    if math.prod(shape) == 0:
        return full(shape, 0, dtype)
    if sizes.is_recording():
        attrs = {name: value if sizes.may_shape(value) else sizes.pinned(value) for name, value in attrs.items()}
    node = Node(op, tuple(inputs), attrs, shape, dtype)
    return Constant(node) if op != "expand" and all(map(is_fixed, inputs)) and not node.varies else node


def rebuild(node: Node, inputs: Sequence[Node]) -> Node:
    """`node` on other inputs of the same shapes."""
    if all(new is old for new, old in zip(inputs, node.inputs, strict=True)):
        return node
    return make(node.op, inputs, node.shape, node.dtype, **node.attrs)
