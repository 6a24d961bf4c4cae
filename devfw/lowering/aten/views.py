"""Ops that rearrange, repeat or cut up one tensor."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import INT32, INT64, Array
from devfw.lowering.aten.common import (
    Ints,
    along,
    at_least_1d,
    aten,
    axis_of,
    iota,
    pieces,
    positions,
    replaced,
    require,
    select,
)
from devfw.sizes import always, now, varies


def _in_terms_of(x: Node, shape: Ints) -> list[int]:
    """A model may work out a size of `x` in a way of its own. Using the expression that `x` has lets the two cancel."""
    others = [size for size in x.shape if varies(size) and not any(always(size, wanted) for wanted in shape)]

    def aligned(size: int) -> int:
        is_foreign = varies(size) and not any(always(size, own) for own in x.shape)
        return next((own for own in others if is_foreign and now(own) == now(size) and own == size), size)

    return list(map(aligned, shape))


@aten("view", "reshape", "_unsafe_view")
def view(x: Node, shape: Ints) -> Node:
    return ops.reshape(x, _in_terms_of(x, shape) if varies(x.size) else shape)


@aten("view_as", "reshape_as")
def view_as(x: Node, other: Node) -> Node:
    return ops.reshape(x, other.shape)


@aten("flatten.using_ints")
def flatten(x: Node, start: int = 0, end: int = -1) -> Node:
    start, end = axis_of(x, start), axis_of(x, end) + 1
    return ops.reshape(x, (*x.shape[:start], math.prod(x.shape[start:end]), *x.shape[end:]))


@aten("unflatten.int")
def unflatten(x: Node, dim: int, sizes: Ints) -> Node:
    axis = axis_of(x, dim)
    sizes = [x.shape[axis] // -math.prod(sizes) if size == -1 else size for size in sizes]
    return ops.reshape(x, replaced(x.shape, axis, *sizes))


@aten("unsqueeze")
def unsqueeze(x: Node, dim: int) -> Node:
    axis = axis_of(x, dim, extra=1)
    return ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


@aten("squeeze", "squeeze.dim", "squeeze.dims")
def squeeze(x: Node, dims: Ints | int | None = None) -> Node:
    dims = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = {axis_of(x, dim) for dim in dims}
    return ops.reshape(x, [size for axis, size in enumerate(x.shape) if size != 1 or axis not in axes])


aten("permute")(ops.permute)


@aten("transpose.int", "t")
def transpose(x: Node, first: int = 0, second: int = -1) -> Node:
    swap = {axis_of(x, first): axis_of(x, second), axis_of(x, second): axis_of(x, first)}
    return ops.permute(x, [swap.get(axis, axis) for axis in range(x.ndim)])


@aten("expand")
def expand(x: Node, sizes: Ints, *_: object) -> Node:
    return ops.expand(x, [x.shape[axis] if size == -1 else size for axis, size in enumerate(sizes, -len(sizes))])


@aten("expand_as")
def expand_as(x: Node, other: Node) -> Node:
    return ops.expand(x, other.shape)


@aten("repeat")
def repeat(x: Node, repeats: Ints) -> Node:
    shape = (1,) * (len(repeats) - x.ndim) + x.shape
    pairs = list(zip(repeats, shape, strict=True))
    spaced = ops.reshape(x, [size for _, extent in pairs for size in (1, extent)])
    return ops.reshape(ops.expand(spaced, [size for pair in pairs for size in pair]), list(map(math.prod, pairs)))


def repeat_each(x: Node, axis: int, count: int) -> Node:
    """Every entry of one axis, `count` times in a row."""
    size = x.shape[axis]
    copies = ops.expand(unsqueeze(x, axis + 1), replaced(x.shape, axis, size, count))
    return ops.reshape(copies, replaced(x.shape, axis, size * count))


@aten("repeat_interleave.self_int")
def repeat_interleave(x: Node, count: int, dim: int | None = None, *_: object) -> Node:
    x = flatten(x) if dim is None else at_least_1d(x)
    return repeat_each(x, axis_of(x, dim or 0), count)


def sliced_range(size: int, start: int | None, end: int | None, step: int) -> tuple[int, int]:
    """The first entry that a slice takes, and how many."""
    require(step > 0, "the step of a slice must be positive")

    def clamped(bound: int) -> int:
        if bound < 0:
            return bound + size if bound + size >= 0 else 0
        return bound if bound <= size else size

    first, stop = clamped(0 if start is None else start), size if end is None else clamped(end)
    return first, (stop - first + step - 1) // step if stop > first else 0


@aten("slice.Tensor")
def slice_axis(x: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Node:
    return ops.strided_slice(x, dim, *sliced_range(x.shape[dim], start, end, step), step)


@aten("narrow")
def narrow(x: Node, dim: int, start: int, length: int) -> Node:
    return ops.narrow(x, dim, start + x.shape[dim] if start < 0 else start, length)


@aten("select.int")
def select_entry(x: Node, dim: int, index: int) -> Node:
    return select(x, dim, index + x.shape[dim] if index < 0 else index)


@aten("split_with_sizes", "split.sizes", "unsafe_split_with_sizes")
def split_with_sizes(x: Node, sizes: Ints, dim: int = 0) -> list[Node]:
    require(sum(sizes) == x.shape[dim], f"the sizes {list(sizes)} do not add up to axis {dim} of {x}")
    starts = itertools.accumulate(sizes, initial=0)
    return [ops.narrow(x, dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@aten("split.Tensor", "unsafe_split.Tensor")
def split(x: Node, size: int, dim: int = 0) -> list[Node]:
    count = -(-x.shape[dim] // size) if x.shape[dim] else 1
    return [slice_axis(x, dim, index * size, (index + 1) * size) for index in pieces(count)]


@aten("chunk")
def chunk(x: Node, chunks: int, dim: int = 0) -> list[Node]:
    return split(x, -(-x.shape[dim] // chunks), dim) if x.shape[dim] else [x for _ in pieces(chunks)]


@aten("unbind.int")
def unbind(x: Node, dim: int = 0) -> list[Node]:
    return [select(x, dim, index) for index in pieces(x.shape[dim])]


@aten("flip")
def flip(x: Node, dims: Ints) -> Node:
    return functools.reduce(ops.flip, dims, x) if x.ndim else x


def take(x: Node, axis: int, indices: np.ndarray[tuple[int, ...], np.dtype[np.integer]]) -> Node:
    """A gather whose indices are known now."""
    return ops.gather(x, ops.constant(indices, INT32 if x.shape[axis] < 2**31 else INT64), axis)


def take_by(x: Node, axis: int, shape: Ints, indices: Callable[..., Array], *arguments: object) -> Node:
    """The same for `indices(*arguments)`, which has `shape`, where the arguments may be sizes that vary."""
    return ops.gather(x, ops.table(shape, INT32 if x.shape[axis] < 2**31 else INT64, indices, *arguments), axis)


def _rolled(size: int, shift: int) -> Array:
    return (positions(size) - shift) % size


@aten("roll")
def roll(x: Node, shifts: Ints, dims: Ints = ()) -> Node:
    if not dims:
        return ops.reshape(roll(flatten(x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        if x.size > 1 and shift % x.shape[dim]:
            x = take_by(x, dim, [x.shape[dim]], _rolled, x.shape[dim], shift)
    return x


@aten("diagonal")
def diagonal(x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    first, second = axis_of(x, dim1), axis_of(x, dim2)
    matrices = ops.permute(x, [*(axis for axis in range(x.ndim) if axis not in (first, second)), first, second])
    rows, columns = matrices.shape[-2:]
    row, column = max(-offset, 0), max(offset, 0)
    count = max(min(rows - row, columns - column), 0)
    return ops.strided_slice(flatten(matrices, -2), -1, row * columns + column, count, columns + 1)


def windows(x: Node, axis: int, size: int, step: int, dilation: int = 1) -> Node:
    """One axis as two: the place of a sliding window, and the place in it."""
    count = (x.shape[axis] - dilation * (size - 1) - 1) // step + 1
    if size == step and dilation == 1:
        return ops.reshape(ops.narrow(x, axis, 0, count * size), replaced(x.shape, axis, count, size))
    return ops.gather(x, along(iota(count) * step, 0, 2) + iota(size) * dilation, axis)


@aten("unfold")
def unfold(x: Node, dim: int, size: int, step: int) -> Node:
    if not x.ndim:
        return ops.narrow(at_least_1d(x), 0, 0, size)
    axis = axis_of(x, dim)
    return ops.move_axis(windows(x, axis, size, step), axis + 1, -1)


def strided_positions(x: Node, sizes: Ints, strides: Ints, offset: int | None) -> Node:
    """Where each element of a strided view lies in `x`, which is taken to be the whole storage, in row-major order."""
    dtype = INT32 if x.size < 2**31 else INT64
    reach = (offset or 0) + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    require(0 in sizes or 0 <= (offset or 0) <= reach < x.size, f"the view reaches beyond {x}")
    steps = (along(iota(size, dtype) * strides[axis], axis, len(sizes)) for axis, size in enumerate(sizes))
    return sum(steps, ops.constant(offset or 0, dtype))


@aten("as_strided")
def as_strided(x: Node, sizes: Ints, strides: Ints, offset: int | None = None) -> Node:
    return ops.gather(flatten(x), strided_positions(x, sizes, strides, offset), 0)


@aten("pixel_shuffle")
def pixel_shuffle(x: Node, factor: int) -> Node:
    *batch, channels, height, width = x.shape
    channels //= factor * factor
    blocks = ops.reshape(x, (math.prod(batch), channels, factor, factor, height, width))
    return ops.reshape(ops.permute(blocks, (0, 1, 4, 2, 5, 3)), (*batch, channels, height * factor, width * factor))


@aten("pixel_unshuffle")
def pixel_unshuffle(x: Node, factor: int) -> Node:
    *batch, channels, height, width = x.shape
    height, width = height // factor, width // factor
    blocks = ops.reshape(x, (math.prod(batch), channels, height, factor, width, factor))
    return ops.reshape(ops.permute(blocks, (0, 1, 3, 5, 2, 4)), (*batch, channels * factor * factor, height, width))
