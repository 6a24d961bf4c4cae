"""Ops on each row of a tensor.

Their nodes work along the last axis, on int32, int64, float32 or float64. The constructors take any axis and any type,
and put views and casts around the node.
"""

import math
from collections.abc import Sequence

from devfw.ir.dtypes import BOOL, FLOATS, INT32, INT64, DType
from devfw.ir.node import Node
from devfw.ir.ops.basic import checked_axis, full, make, require
from devfw.ir.ops.elementwise import cast, widen
from devfw.ir.ops.views import move_axis, permute, reshape

_EMPTY_RESULT = {"sum": 0, "prod": 1}


def _numeric(x: Node) -> Node:
    return cast(x, INT32) if x.dtype == BOOL else widen(x)


def reduce(x: Node, kind: str, axes: Sequence[int], *, keep: bool = False) -> Node:
    """Combine over `axes` by sum, prod, max, min, argmax or argmin. The node keeps its last axis, with size 1.

    NaN wins a max and a min. The arg kinds give, as int64, the first winner's row-major position within `axes`.
    """
    require(kind in ("sum", "prod", "max", "min", "argmax", "argmin"), "reduce", "unknown kind", kind)
    reduced = sorted({checked_axis("reduce", axis, x) for axis in axes})
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    outer, length = tuple(x.shape[axis] for axis in kept), math.prod(x.shape[axis] for axis in reduced)
    shape = tuple(1 if axis in reduced else size for axis, size in enumerate(x.shape)) if keep else outer
    positional = kind.startswith("arg")
    if length == 0:
        require(kind in _EMPTY_RESULT or 0 in outer, "reduce", f"an empty axis has no {kind}", x)
        return full(shape, _EMPTY_RESULT.get(kind, 0), INT64 if positional else x.dtype)
    if length == 1:
        return full(shape, 0, INT64) if positional else reshape(x, shape)
    rows = reshape(permute(_numeric(x), kept + reduced), (*outer, length))
    result = make("reduce", (rows,), (*outer, 1), INT64 if positional else rows.dtype, kind=kind)
    return reshape(result if positional else cast(result, x.dtype), shape)


def _along(op: str, x: Node, axis: int, dtype: DType | None = None, **attrs: object) -> Node:
    rows = move_axis(_numeric(x), axis, -1)
    return move_axis(cast(make(op, (rows,), rows.shape, dtype or rows.dtype, **attrs), dtype or x.dtype), -1, axis)


def scan(x: Node, kind: str, axis: int) -> Node:
    """The running sum, prod, max or min, each element included in its own result."""
    require(kind in ("sum", "prod", "max", "min"), "scan", "unknown kind", kind)
    return _along("scan", x, axis, kind=kind)


def argsort(x: Node, axis: int, *, descending: bool = False) -> Node:
    """The int64 positions that sort the axis. Equal elements keep their order, and NaN is the largest."""
    return _along("argsort", x, axis, INT64, descending=bool(descending))


def softmax(x: Node, axis: int, *, log: bool = False) -> Node:
    require(x.dtype in FLOATS, "softmax", "the operand must be float", x)
    return _along("softmax", x, axis, log=bool(log))


def norm(x: Node, eps: float, *, center: bool) -> Node:
    """`y / sqrt(mean(y * y) + eps)` over the last axis, where `y` is `x`, less its mean if `center`."""
    require(x.dtype in FLOATS, "norm", "the operand must be float", x)
    return _along("norm", x, -1, eps=float(eps), center=bool(center))
