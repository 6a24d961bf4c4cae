"""Ops that show the same elements in another arrangement."""

import math
from collections.abc import Sequence

from devfw.ir.node import Node, Shape
from devfw.ir.ops.basic import checked_axis, full, integers, make, origin, require, scalar_value
from devfw.sizes import always


def _view(op: str, x: Node, shape: Shape, **attrs: object) -> Node:
    if x.op == "expand" and (value := scalar_value(x)) is not None:
        return full(shape, value, x.dtype)
    return make(op, (x,), shape, x.dtype, **attrs)


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """The same elements in row-major order. One size may be -1."""
    shape = integers(shape)
    if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
        shape = tuple(x.size // known if size == -1 else size for size in shape)
    require(
        math.prod(shape) == x.size and all(size >= 0 for size in shape), "reshape", "the sizes do not fit", x, shape
    )
    if origin(x).op == "reshape" and not always(shape, x.shape):
        x = origin(x).inputs[0]
    return x if always(shape, x.shape) else _view("reshape", x, shape)


def permute(x: Node, axes: Sequence[int]) -> Node:
    """Axis `i` of the result is axis `axes[i]` of `x`."""
    axes = tuple(checked_axis("permute", axis, x) for axis in axes)
    require(sorted(axes) == list(range(x.ndim)), "permute", "each axis must appear once", x, axes)
    if (inner := origin(x)).op == "permute":
        x, axes = inner.inputs[0], tuple(inner.attrs["axes"][axis] for axis in axes)
    return x if axes == tuple(range(x.ndim)) else _view("permute", x, tuple(x.shape[a] for a in axes), axes=axes)


def move_axis(x: Node, source: int, destination: int) -> Node:
    axes = list(range(x.ndim))
    axes.insert(checked_axis("permute", destination, x), axes.pop(checked_axis("permute", source, x)))
    return permute(x, axes)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if size != 1:
                require(result[axis] in (1, size), "broadcast", "the shapes do not match", *shapes)
                result[axis] = size
    return tuple(result)


def expand(x: Node, shape: Sequence[int]) -> Node:
    """Broadcast to `shape`. The node's input has the result's rank."""
    shape = integers(shape)
    require(broadcast_shapes(x.shape, shape) == shape, "expand", "the shape cannot be reached", x, shape)
    if x.op == "expand" and shape != x.shape:
        x = x.inputs[0]
    x = reshape(x, (1,) * (len(shape) - x.ndim) + x.shape)
    return x if shape == x.shape else make("expand", (x,), shape, x.dtype)


def strided_slice(x: Node, axis: int, start: int, count: int, step: int = 1) -> Node:
    """The op `slice`: `count` entries of one axis, from `start`, `step` apart. The step may be negative."""
    axis = checked_axis("slice", axis, x)
    start, count, step = integers((start, count, step if count > 1 else 1))
    size, last = x.shape[axis], start + (count - 1) * step
    inside = count == 0 or (count > 0 and step != 0 and 0 <= start < size and 0 <= last < size)
    require(inside, "slice", "the range leaves the axis", x, axis, start, count, step)
    if always((count, step), (size, 1)):
        return x
    return _view("slice", x, (*x.shape[:axis], count, *x.shape[axis + 1 :]), axis=axis, start=start, step=step)


def narrow(x: Node, axis: int, start: int, count: int) -> Node:
    return strided_slice(x, axis, start, count)


def flip(x: Node, axis: int) -> Node:
    size = x.shape[checked_axis("slice", axis, x)]
    return strided_slice(x, axis, size - 1, size, -1)
