"""Operators that measure, make, rearrange, join or cut tensors."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from devfw import sizes
from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32, FLOATS, Array, DType
from devfw.lowering.aten import creation, views
from devfw.lowering.aten.common import axis_of, equal, pieces, positions, progression, require
from devfw.lowering.onnx import host
from devfw.lowering.onnx.entry import Number, Numbers, onnx
from devfw.lowering.table import lowers


@onnx("Shape")
def shape_of(x: Node, *, start: int = 0, end: int | None = None) -> Node:
    return host.tensor(x.shape[start:end], (len(x.shape[start:end]),))


@onnx("Size")
def size_of(x: Node) -> Node:
    return host.tensor([x.size], ())


@lowers("devfw.condition")
def condition(x: Node) -> Node | bool:
    """The predicate of a branch, as a Python value if the sizes settle it."""
    require(x.size == 1, f"a condition has one element, unlike {x}")
    values = host.numbers(x)
    return x if values is None else bool(values[0])


@lowers("devfw.appended")
def appended(rows: Node, row: Node) -> Node:
    return ops.concat([rows, views.unsqueeze(row, 0)], 0) if rows.shape[0] else views.unsqueeze(row, 0)


lowers("devfw.move_axis")(ops.move_axis)


@onnx("ConstantOfShape")
def constant_of_shape(shape: Numbers, *, value: Node | None = None) -> Node:
    fill = ops.constant(0, FLOAT32) if value is None else ops.reshape(value, ())
    return ops.expand(fill, shape) if all(shape) else ops.full(shape, 0, fill.dtype)


@onnx("Range", ignores=("stash_type",))
def arange(start: Number, limit: Number, delta: Number, *, like: Node) -> Node:
    require(delta != 0, "the step is zero")
    count = max(math.ceil((limit - start) / delta) if like.dtype in FLOATS else -((start - limit) // delta), 0)
    return ops.table((count,), like.dtype, progression, start, delta, count)


@onnx("EyeLike")
def eye_like(x: Node, *, dtype: DType | None = None, k: int = 0) -> Node:
    return ops.cast(equal(creation.diagonal_number(*x.shape), k), x.dtype if dtype is None else dtype)


@onnx("Trilu")
def triangle(x: Node, k: Number = None, *, upper: int = 1) -> Node:
    return (creation.triu if upper else creation.tril)(x, k or 0)


@onnx("Reshape")
def reshape(x: Node, shape: Numbers, *, allowzero: int = 0) -> Node:
    shape = [x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(shape)]
    return views.view(x, shape)


@onnx("Flatten")
def flatten(x: Node, *, axis: int = 1) -> Node:
    require(-x.ndim <= axis <= x.ndim, f"{x} has no axis {axis}")
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@onnx("Squeeze")
def squeeze(x: Node, axes: Numbers | None = None) -> Node:
    require(all(x.shape[axis] == 1 for axis in axes or ()), f"the axes {axes} of {x} are not all of size 1")
    return views.squeeze(x, sizes.pinned(axes) or None)


@onnx("Unsqueeze")
def unsqueeze(x: Node, axes: Numbers) -> Node:
    for axis in sorted(axis_of(x, int(axis), extra=len(axes)) for axis in axes):
        x = views.unsqueeze(x, axis)
    return x


@onnx("Transpose")
def transpose(x: Node, *, perm: Sequence[int] | None = None) -> Node:
    return ops.permute(x, perm or range(x.ndim)[::-1])


@onnx("Expand")
def expand(x: Node, shape: Numbers) -> Node:
    return ops.expand(x, ops.broadcast_shapes(x.shape, tuple(shape)))


@onnx("Tile")
def tile(x: Node, repeats: Numbers) -> Node:
    return views.repeat(x, repeats)


@onnx("Concat")
def concat(*parts: Node, axis: int) -> Node:
    """As in ONNX Runtime, an empty part need not fit the others."""
    return ops.concat([part for part in parts if part.size] or parts, axis)


@onnx("Split")
def split(
    x: Node, split: Numbers | None = None, *, outputs: int, axis: int = 0, num_outputs: int | None = None
) -> list[Node]:
    if split:
        return [host.settled(part) for part in views.split_with_sizes(x, split, axis)]
    size = -(-x.shape[axis] // (num_outputs or outputs))
    return [host.settled(views.slice_axis(x, axis, index * size, (index + 1) * size)) for index in pieces(outputs)]


@onnx("Slice")
def sliced(x: Node, starts: Numbers, ends: Numbers, axes: Numbers | None = None, steps: Numbers | None = None) -> Node:
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        axis, size = int(axis), x.shape[axis]
        if step > 0:
            x = views.slice_axis(x, axis, start, end, step)
        else:
            first = min(max(start + size if start < 0 else start, 0), size - 1)
            stop = min(max(end + size if end < 0 else end, -1), size - 1)
            x = ops.strided_slice(x, axis, first, max(-((first - stop) // step), 0), step)
    return host.settled(x)


def _padded_positions(mode: str, size: int, before: int, after: int) -> Array:
    padded: Array = np.pad(positions(size), (before, after), mode)  # type: ignore[call-overload]
    return padded


@onnx("Pad")
def pad(x: Node, pads: Numbers, value: Number = None, axes: Numbers | None = None, *, mode: str = "constant") -> Node:
    require(mode in ("constant", "reflect", "edge", "wrap"), f"unknown padding mode {mode!r}")
    axes = axes or range(x.ndim)
    triples = list(zip(map(int, axes), pads[: len(axes)], pads[len(axes) :], strict=True))
    if mode == "constant":
        widths = {axis % x.ndim: (max(before, 0), max(after, 0)) for axis, before, after in triples}
        x = ops.pad(x, [widths.get(axis, (0, 0)) for axis in range(x.ndim)], value or 0)
    for axis, before, after in triples:
        x = ops.narrow(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        size, before, after = x.shape[axis], max(before, 0), max(after, 0)
        if mode != "constant" and (before or after):
            require(before + after < 2**28, "the padding is impossibly wide")
            x = views.take_by(x, axis, [size + before + after], _padded_positions, mode, size, before, after)
    return x


@onnx("DepthToSpace")
def depth_to_space(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    if mode == "DCR":
        x = _regrouped(x, blocksize * blocksize, -1)
    return views.pixel_shuffle(x, blocksize)


@onnx("SpaceToDepth")
def space_to_depth(x: Node, *, blocksize: int, mode: str = "DCR") -> Node:
    x = views.pixel_unshuffle(x, blocksize)
    return _regrouped(x, -1, blocksize * blocksize) if mode == "DCR" else x


def _regrouped(x: Node, *channels: Any) -> Node:
    """The channels, taken as a matrix of that shape, transposed."""
    return ops.reshape(views.transpose(views.unflatten(x, 1, channels), 1, 2), x.shape)


def _piece_sizes(x: Node, split: Sequence[int] | None, axis: int, is_step: bool) -> Sequence[int]:
    """`is_step` tells one size for all pieces from a list of one."""
    if split and not is_step:
        return split
    step = split[0] if split else 1
    return [min(step, x.shape[axis] - index * step) for index in pieces(-(-x.shape[axis] // step))]


@onnx("SequenceAt")
def piece(x: Node, position: Number, split: Numbers | None, like: Node | None, *, axis: int, keepdims: int) -> Node:
    """Of the sequence that `SplitToSequence` would make."""
    if like is None:
        entry = views.narrow(x, axis, position, 1)
        return entry if keepdims else views.squeeze(entry, axis)
    lengths = _piece_sizes(x, split, axis, not like.ndim)
    return ops.narrow(x, axis, sum(lengths[:position]), lengths[position])


@onnx("SequenceLength")
def piece_count(x: Node, split: Numbers | None, like: Node | None, *, axis: int) -> Node:
    return host.tensor([x.shape[axis] if like is None else len(_piece_sizes(x, split, axis, not like.ndim))], ())


@onnx("ConcatFromSequence")
def joined_rows(rows: Node, *, axis: int, new_axis: int = 0) -> Node:
    """Of the sequence of the entries of the first axis."""
    axis %= rows.ndim - (not new_axis)
    stacked = ops.move_axis(rows, 0, axis)
    return stacked if new_axis else views.flatten(stacked, axis, axis + 1)
