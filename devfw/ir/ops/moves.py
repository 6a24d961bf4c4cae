"""Ops that copy elements to new places.

Indices are int32 or int64 and lie in [0, size). Any other index, a negative one too, raises `InputError` at run time.
"""

from collections.abc import Sequence

from devfw import sizes
from devfw.errors import index_out_of_range
from devfw.ir.dtypes import BOOL, INT32, INT64
from devfw.ir.node import Node, Scalar, Shape
from devfw.ir.ops.basic import checked_axis, constant, full, integers, make, require, scalar_value
from devfw.ir.ops.elementwise import cast, widen


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def concat(parts: Sequence[Node], axis: int) -> Node:
    require(len(parts) > 0, "concat", "there is nothing to join")
    first = parts[0]
    axis = checked_axis("concat", axis, first)
    kinds = [(part.dtype, part.ndim, _without(part.shape, axis)) for part in parts]
    require(
        kinds.count(kinds[0]) == len(kinds),
        "concat",
        "the parts must agree in type and on every other axis",
        *parts[:8],
    )
    parts = [part for part in parts if part.shape[axis]] or [first]
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    return parts[0] if len(parts) == 1 else make("concat", parts, shape, first.dtype, axis=axis)


def pad(x: Node, widths: Sequence[Sequence[int]], value: Scalar = 0) -> Node:
    """Surround `x` with `value`. `widths` has a (before, after) pair for every axis, none negative."""
    pairs = tuple(integers(pair) for pair in widths)
    valid = len(pairs) == x.ndim and all(len(pair) == 2 and pair[0] >= 0 and pair[1] >= 0 for pair in pairs)
    require(valid, "pad", "each axis needs two widths, neither negative", x, pairs)
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    if x.size == 0:
        return full(shape, value, x.dtype)
    if shape == x.shape:
        return x
    value = scalar_value(constant(sizes.pinned(value), x.dtype)) or 0
    return make("pad", (x,), shape, x.dtype, widths=pairs, value=value)


def _indexed_axis(op: str, x: Node, indices: Node, axis: int, *, aligned: bool) -> int:
    axis = checked_axis(op, axis, x)
    require(indices.dtype in (INT32, INT64), op, "indices must be int32 or int64", indices)
    if aligned:
        same = indices.ndim == x.ndim and _without(indices.shape, axis) == _without(x.shape, axis)
        require(same, op, "the indices must match the data on every other axis", x, indices)
    if x.shape[axis] == 0 and indices.size:
        raise index_out_of_range(op, 0)
    return axis


def gather(x: Node, indices: Node, axis: int) -> Node:
    """numpy's `take`: the axes of `indices` replace `axis`."""
    axis = _indexed_axis("gather", x, indices, axis, aligned=False)
    return make("gather", (x, indices), x.shape[:axis] + indices.shape + x.shape[axis + 1 :], x.dtype, axis=axis)


def gather_elements(x: Node, indices: Node, axis: int) -> Node:
    """numpy's `take_along_axis`, without broadcasting."""
    axis = _indexed_axis("gather_elements", x, indices, axis, aligned=True)
    return make("gather_elements", (x, indices), indices.shape, x.dtype, axis=axis)


def scatter(
    x: Node, indices: Node, updates: Node, axis: int, combine: str = "replace", *, unique: bool = False
) -> Node:
    """A copy of `x` with `updates` put where `gather_elements` would read. Expand the indices to move whole rows.

    `combine` is replace, add, mul, maximum or minimum. Updates of one element apply in order, unless `unique` promises
    that there are none, which lets them all run at once. A node that combines has an arithmetic type, and a backend may
    combine in any order.
    """
    axis = _indexed_axis("scatter", x, indices, axis, aligned=True)
    require((updates.shape, updates.dtype) == (indices.shape, x.dtype), "scatter", "the updates do not fit", x, updates)
    require(combine in ("replace", "add", "mul", "maximum", "minimum"), "scatter", "unknown way to combine", combine)
    if indices.size == 0:
        return x
    dtype = x.dtype
    if combine != "replace":
        x, updates = (cast(part, INT32) if dtype == BOOL else widen(part) for part in (x, updates))
    attrs = {"axis": axis, "combine": combine, "unique": bool(unique)}
    return cast(make("scatter", (x, indices, updates), x.shape, x.dtype, **attrs), dtype)
