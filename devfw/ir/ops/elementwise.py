"""Pointwise ops. Operands broadcast as in numpy and have one type: nothing is promoted here."""

import numpy as np

from devfw.ir import dtypes, opset
from devfw.ir.dtypes import BOOL, DType
from devfw.ir.node import Node, Scalar
from devfw.ir.ops.basic import constant, make, origin, require, scalar_value
from devfw.ir.ops.views import broadcast_shapes, expand

_RIGHT_IDENTITY = {"mul": 1, "div": 1, "sub": 0, "pow": 1}


def _apply(op: str, operands: list[Node], dtype: DType) -> Node:
    # Computing before broadcasting does less work, and lets broadcast constants fold.
    shape = broadcast_shapes(*(x.shape for x in operands))
    operands = [x.inputs[0] if x.op == "expand" else x for x in operands]
    return expand(make(op, operands, broadcast_shapes(*(x.shape for x in operands)), dtype), shape)


def _holds(wide: DType, narrow: DType) -> bool:
    """Whether a cast to `wide` loses nothing, so that the next cast may start from `narrow`."""
    return wide == dtypes.widened(narrow) or (wide == dtypes.FLOAT64 and narrow in dtypes.FLOATS)


def cast(x: Node, dtype: DType) -> Node:
    """Floats round to nearest even, or truncate to an integer; integers wrap; any value but zero is true."""
    dtype = np.dtype(dtype)
    inner = origin(x)
    if dtype != x.dtype and inner.op == "cast" and _holds(x.dtype, inner.inputs[0].dtype):
        x = inner.inputs[0]
    return x if dtype == x.dtype else _apply("cast", [x], dtype)


def widen(x: Node) -> Node:
    """`x` in the type that arithmetic on it uses."""
    return cast(x, dtypes.widened(x.dtype))


def _widened_operands(op: str, operands: tuple[Node | Scalar, ...]) -> tuple[list[Node], DType]:
    types = {x.dtype for x in operands if isinstance(x, Node)}
    require(len(types) == 1, op, "the operands must have one type", *operands)
    (dtype,) = types
    return [widen(x) if isinstance(x, Node) else constant(x, dtypes.widened(dtype)) for x in operands], dtype


def pointwise(op: str, *operands: Node | Scalar) -> Node:
    """One of `opset.UNARY` or `opset.BINARY`. A Python number takes the other operand's type.

    On a storage type this widens, computes and casts back. `maximum` and `minimum` keep NaN; `round` goes to the even
    neighbour; `rem` has the dividend's sign; `shr` keeps the sign. Integer `div` truncates; integer `div` and `rem` by
    zero give zero. Shifts by a negative count, or by the width or more, shift everything out.
    """
    accepted = (opset.UNARY if len(operands) == 1 else opset.BINARY if len(operands) == 2 else {}).get(op, frozenset())
    nodes, dtype = _widened_operands(op, operands)
    require(nodes[0].dtype in accepted, op, "the op is not defined for these operands", *operands)
    if op in opset.PREDICATES:
        return _apply(op, nodes, BOOL)
    if op in _RIGHT_IDENTITY and scalar_value(nodes[1]) == _RIGHT_IDENTITY[op]:
        return expand(cast(nodes[0], dtype), broadcast_shapes(nodes[0].shape, nodes[1].shape))
    return cast(_apply(op, nodes, nodes[0].dtype), dtype)


def maximum(a: Node | Scalar, b: Node | Scalar) -> Node:
    return pointwise("maximum", a, b)


def minimum(a: Node | Scalar, b: Node | Scalar) -> Node:
    return pointwise("minimum", a, b)


def where(condition: Node, a: Node | Scalar, b: Node | Scalar) -> Node:
    """`a` where `condition` holds, else `b`. At least one of the two is a node."""
    require(condition.dtype == BOOL, "where", "the condition must be bool", condition)
    nodes, dtype = _widened_operands("where", (a, b))
    if (known := scalar_value(condition)) is not None:
        shape = broadcast_shapes(condition.shape, *(x.shape for x in nodes))
        return expand(cast(nodes[0 if known else 1], dtype), shape)
    return cast(_apply("where", [condition, *nodes], nodes[0].dtype), dtype)
