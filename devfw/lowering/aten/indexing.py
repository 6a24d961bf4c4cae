"""Reading at positions that come from data. A negative index counts from the end only where it does in torch."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from devfw.ir import Node, ops
from devfw.ir.dtypes import BOOL, INT32, INT64, UINT8
from devfw.ir.node import Shape
from devfw.lowering.aten.common import Ints, at_least_1d, aten, axis_of, equal, iota, replaced, require
from devfw.lowering.aten.counted import extent
from devfw.lowering.aten.views import flatten, unsqueeze
from devfw.lowering.deferred import Deferred
from devfw.program import Ref
from devfw.program.builder import Builder

MASK_TYPES = (BOOL, UINT8)


def wrapped(index: Node, size: int) -> Node:
    index = ops.widen(index)
    return ops.where(index < 0, index + size, index)


def combined_index(indices: Sequence[Node], sizes: Ints) -> Node:
    """The row-major position that one index for each axis picks, or -1 where any of them is outside its axis."""
    if len(indices) == 1:
        return indices[0]
    dtype = INT32 if math.prod(sizes) < 2**31 else INT64
    position, inside = ops.cast(indices[0], dtype), (indices[0] >= 0) & (indices[0] < sizes[0])
    for index, size in zip(indices[1:], sizes[1:], strict=True):
        position = position * size + ops.cast(index, dtype)
        inside = inside & (index >= 0) & (index < size)
    return ops.where(inside, position, -1)


def _mask_ranks(x: Node, indices: Sequence[Node | None]) -> list[int]:
    """For each index, the number of axes that it masks."""
    ranks, axis = [], 0
    for index in indices:
        is_mask = index is not None and index.dtype in MASK_TYPES
        shape = index.shape if index is not None and is_mask else ()
        require(not is_mask or () != shape == x.shape[axis : axis + len(shape)], f"the mask {index} does not fit {x}")
        ranks.append(len(shape))
        axis += len(shape) or 1
    return ranks


def without_masks(ranks: Ints, builder: Builder, op: str, x: Ref, indices: Sequence[Any], *rest: Any) -> list[Ref]:
    """A mask stands for the coordinates of its true elements."""
    plain: list[Any] = []
    for index, rank in zip(indices, ranks, strict=True):
        if rank:
            plain += builder.call_for(rank, "aten.unbind.int", builder.call("aten.nonzero.default", index), 1)
        else:
            plain.append(index)
    return [builder.call(op, x, tuple(plain), *rest)]


@dataclass(frozen=True)
class Selection:
    """Advanced indexing as one index into one axis. `merged` has the order `axes`, with the indexed axes joined."""

    merged: Node
    index: Node
    axis: int
    axes: Shape

    @staticmethod
    def of(x: Node, indices: Sequence[Node | None]) -> "Selection":
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        require(len(given) > 0 and len(indices) <= x.ndim, f"the indices do not fit {x}")
        if any(index.dtype in MASK_TYPES for index in given.values()):
            raise Deferred(functools.partial(without_masks, _mask_ranks(x, indices)))
        # Indexed axes that are neighbours keep their place. Otherwise they come first.
        place = min(given) if max(given) - min(given) + 1 == len(given) else 0
        others = [axis for axis in range(x.ndim) if axis not in given]
        axes = (*others[:place], *given, *others[place:])
        sizes = [x.shape[axis] for axis in given]
        index = combined_index(list(map(wrapped, given.values(), sizes)), sizes)
        return Selection(flatten(ops.permute(x, axes), place, place + len(given) - 1), index, place, axes)


@aten("index.Tensor", "_unsafe_index.Tensor")
def index(x: Node, indices: Sequence[Node | None]) -> Node:
    selection = Selection.of(x, indices)
    return ops.gather(selection.merged, selection.index, selection.axis)


@aten("embedding")
def embedding(weight: Node, indices: Node, *_: object) -> Node:
    return ops.gather(weight, indices, 0)


@aten("index_select")
def index_select(x: Node, dim: int, indices: Node) -> Node:
    return ops.gather(x, flatten(indices), dim) if x.ndim else ops.gather(flatten(x), ops.reshape(indices, ()), 0)


@aten("take")
def take(x: Node, indices: Node) -> Node:
    return ops.gather(flatten(x), wrapped(indices, x.size), 0)


def cut_to(x: Node, shape: Shape, *, but: int | None = None) -> Node:
    """The corner of `x` that has `shape`, with the axis `but` left whole."""
    for axis, size in enumerate(shape):
        x = x if axis == but else ops.narrow(x, axis, 0, size)
    return x


@aten("gather")
def gather(x: Node, dim: int, indices: Node, *_: object) -> Node:
    if not indices.size:
        return ops.full(indices.shape, 0, x.dtype)
    axis, places = axis_of(x, dim), at_least_1d(indices)
    rows = cut_to(at_least_1d(x), places.shape, but=axis)
    return ops.reshape(ops.gather_elements(rows, places, axis), indices.shape)


def _with_classes_counted(builder: Builder, op: str, indices: Ref, classes: object) -> list[Ref]:
    require(classes == -1, "the number of classes cannot be negative")
    count = extent(builder, indices, "a class cannot be negative")
    builder.call_for(0, "devfw.require", count, "no number of classes follows from an empty tensor")
    return [builder.call(op, indices, count)]


@aten("one_hot")
def one_hot(indices: Node, classes: int) -> Node:
    if classes == -1:
        raise Deferred(_with_classes_counted)
    checked = ops.gather(iota(classes), indices, 0)
    return ops.cast(equal(unsqueeze(checked, -1), iota(classes)), INT64)


def spread(index: Node, shape: Shape, axis: int) -> Node:
    """A list of positions on one axis, repeated over the other axes of `shape`."""
    column = ops.reshape(index, replaced((1,) * len(shape), axis, index.size))
    return ops.expand(column, replaced(shape, axis, index.size))
