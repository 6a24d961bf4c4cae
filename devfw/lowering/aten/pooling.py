"""Max and average pooling, with fixed and adaptive windows."""

import functools
import math
from typing import Any

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import INT32, INT64, Array
from devfw.lowering.aten.common import Ints, along, aten, iota, per_axis, positions, require
from devfw.lowering.aten.reductions import mean
from devfw.lowering.aten.views import flatten, take_by
from devfw.sizes import always, apply


def _channels_last(x: Node, rank: int) -> Node:
    require(x.ndim - rank in (1, 2), f"{x} is no image of {rank} dimensions")
    return ops.move_axis(x if x.ndim == rank + 2 else ops.reshape(x, (1, *x.shape)), 1, -1)


def _channels_first(pooled: Node, x: Node) -> Node:
    """`pooled` in the layout of `x`, which may have no batch axis."""
    result = ops.move_axis(pooled, -1, 1)
    return ops.reshape(result, result.shape[result.ndim - x.ndim :])


def _padding_pairs(
    image: Node, window: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> list[tuple[int, int]]:
    """`ceil_mode` adds a last, partial window, provided that it starts within the image."""
    pairs = []
    for size, extent, step, width, gap in zip(image.shape[1:-1], window, stride, padding, dilation, strict=True):
        last_start = size + 2 * width - gap * (extent - 1) - 1
        extra = -last_start % step
        pairs.append((width, width + extra if ceil_mode and last_start + extra < size + width else width))
    return pairs


def _max_pool(
    rank: int, x: Node, window: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool = False
) -> tuple[Node, Node]:
    image = _channels_last(x, rank)
    window, stride, padding, dilation = (per_axis(v, rank) for v in (window, stride or window, padding, dilation))
    pairs = _padding_pairs(image, window, stride, padding, dilation, ceil_mode)
    values, places = (ops.pool(image, kind, window, stride, pairs, dilation) for kind in ("max", "argmax"))
    return _channels_first(ops.cast(values, x.dtype), x), _channels_first(places, x)


def _average_pool(
    rank: int,
    x: Node,
    window: Ints,
    stride: Ints,
    padding: Ints,
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Node:
    image, dense = _channels_last(x, rank), (1,) * rank
    window, stride, padding = (per_axis(values, rank) for values in (window, stride or window, padding))
    sums = ops.pool(
        image, "sum", window, stride, _padding_pairs(image, window, stride, padding, dense, ceil_mode), dense
    )
    counts: Node | int = divisor or 1
    for axis in range(0 if divisor else rank):
        count, size, margin = sums.shape[1 + axis], image.shape[1 + axis], padding[axis] if count_padding else 0
        if margin == padding[axis] and not ceil_mode:
            counts = counts * window[axis]
        else:
            geometry = (count, size, window[axis], stride[axis], padding[axis], margin)
            counts = counts * along(ops.table((count,), sums.dtype, covered, *geometry), 1 + axis, sums.ndim)
    return _channels_first(ops.cast(sums / counts, x.dtype), x)


def covered(count: int, size: int, window: int, stride: int, padding: int, margin: int) -> Array:
    """How much of each window lies on the image, or within `margin` of it."""
    starts = positions(count) * stride - padding
    return np.minimum(starts + window, size + margin) - np.maximum(starts, -margin)


def adaptive_lengths(size: int, count: int) -> Array:
    return -(-(positions(count) + 1) * size // count) - positions(count) * size // count


def _longest_window(size: int, count: int) -> int:
    return int(adaptive_lengths(size, count).max(initial=1))


def adaptive_places(size: int, count: int) -> Array:
    """The positions in each window, with the last repeated to make all as long."""
    steps = np.minimum(positions(_longest_window(size, count)), adaptive_lengths(size, count)[:, None] - 1)
    places: Array = (positions(count) * size // count)[:, None] + steps
    return places


def _adaptive_windows(x: Node, axis: int, count: int) -> Node:
    """One axis as two: the window, and the place in it."""
    size = x.shape[axis]
    return take_by(x, axis, (count, apply(_longest_window, size, count)), adaptive_places, size, count)


def _regular_window(x: Node, counts: Ints) -> list[int] | None:
    """The window of a plain pool that does the same, if there is one."""
    pairs = list(zip(x.shape[-len(counts) :], counts, strict=True))
    return (
        [size // count for size, count in pairs]
        if all(count and always(size % count, 0) for size, count in pairs)
        else None
    )


def _adaptive_average_pool(rank: int, x: Node, counts: Ints) -> Node:
    counts = per_axis(counts, rank)
    if all(count == 1 for count in counts):
        return mean(x, range(-rank, 0), keep=True)
    if window := _regular_window(x, counts):
        return _average_pool(rank, x, window, window, (0,))
    result = ops.widen(x)
    for axis, count in enumerate(counts, x.ndim - rank):
        windows = _adaptive_windows(result, axis, count)
        lengths = ops.table((count,), INT32, adaptive_lengths, x.shape[axis], count)
        counted = along(iota(windows.shape[axis + 1]), axis + 1, windows.ndim) < along(lengths, axis, windows.ndim)
        sums = ops.reduce(ops.where(counted, windows, 0), "sum", [axis + 1])
        result = sums / along(ops.cast(lengths, sums.dtype), axis, x.ndim)
    return ops.cast(result, x.dtype)


def _adaptive_max_pool(rank: int, x: Node, counts: Ints) -> tuple[Node, Node]:
    counts = per_axis(counts, rank)
    if window := _regular_window(x, counts):
        return _max_pool(rank, x, window, window, (0,), (1,))
    pixels = ops.reshape(iota(math.prod(x.shape[-rank:])), x.shape[-rank:])
    for axis in reversed(range(rank)):
        pixels = _adaptive_windows(pixels, axis, counts[axis])
    pixels = flatten(ops.permute(pixels, (*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))), rank)
    patches = ops.gather(flatten(x, -rank), pixels, -1)
    best = ops.reduce(patches, "argmax", [-1], keep=True)
    places = ops.gather_elements(ops.expand(pixels, patches.shape), best, -1)
    return ops.reduce(patches, "max", [-1]), ops.cast(ops.reshape(places, patches.shape[:-1]), INT64)


def _values_only(rank: int, *args: Any) -> Node:
    return _max_pool(rank, *args)[0]


for _rank in (1, 2, 3):
    aten(f"max_pool{_rank}d")(functools.partial(_values_only, _rank))
    aten(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    aten(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    aten(f"adaptive_avg_pool{_rank}d")(functools.partial(_adaptive_average_pool, _rank))
    aten(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))
for _rank in (2, 3):
    aten(f"_adaptive_avg_pool{_rank}d")(functools.partial(_adaptive_average_pool, _rank))
