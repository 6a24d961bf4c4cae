"""Gradients of pooling, and of other sliding windows."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from devfw.ir import Node, ops
from devfw.ir.dtypes import BOOL, INT32, Array
from devfw.lowering.aten.backward.taps import Readers
from devfw.lowering.aten.common import Ints, aten, equal, iota, per_axis, positions
from devfw.lowering.aten.pooling import adaptive_lengths, adaptive_places, covered
from devfw.lowering.aten.resizing import MOST_FUSED_TAPS
from devfw.lowering.aten.views import flatten, unsqueeze


def _sliding(_size: int, count: int, window: int, stride: int, padding: int, dilation: int) -> tuple[Array, float]:
    return positions(count)[:, None] * stride - padding + positions(window) * dilation, 1.0


def _averaging(size: int, count: int, window: int, stride: int, padding: int, margin: int) -> tuple[Array, Array]:
    places, _ = _sliding(size, count, window, stride, padding, 1)
    return places, 1 / covered(count, size, window, stride, padding, margin)[:, None]


def _adaptive(size: int, count: int) -> tuple[Array, Array]:
    places, lengths = adaptive_places(size, count), adaptive_lengths(size, count)[:, None]
    return places, (positions(places.shape[1]) < lengths) / lengths


_SLIDING, _AVERAGING, _ADAPTIVE = Readers(_sliding), Readers(_averaging), Readers(_adaptive)


def _average_pool(
    rank: int,
    grad: Node,
    x: Node,
    window: Ints,
    stride: Ints,
    padding: Ints,
    _ceil_mode: bool,
    count_padding: bool,
    divisor: int | None,
) -> Node:
    axes = zip(*(per_axis(values, rank) for values in (window, stride or window, padding)), strict=True)
    for axis, (extent, step, width) in enumerate(axes, x.ndim - rank):
        readers, last = (_SLIDING, 1) if divisor else (_AVERAGING, width if count_padding else 0)
        grad = readers.gradient(grad, axis, x.shape[axis], grad.shape[axis], extent, step, width, last)
    return ops.cast(grad / (divisor or 1), x.dtype)


def _adaptive_average_pool(rank: int, grad: Node, x: Node) -> Node:
    if math.prod(grad.shape[-rank:]) == 1:
        return ops.expand(ops.cast(ops.widen(grad) / math.prod(x.shape[-rank:]), x.dtype), x.shape)
    for axis in range(x.ndim - rank, x.ndim):
        grad = _ADAPTIVE.gradient(grad, axis, x.shape[axis], grad.shape[axis])
    return ops.cast(grad, x.dtype)


def _to_winners(grad: Node, x: Node, winners: Node, readers: Readers, windows: Sequence[Sequence[Any]]) -> Node:
    """Each pixel sums the gradients of those windows over it in which it won. `windows` describes each axis."""
    rank = len(windows)
    sizes, counts = x.shape[-rank:], grad.shape[-rank:]
    geometries = [(size, count, *window) for size, count, window in zip(sizes, counts, windows, strict=True)]
    grad, winners = flatten(ops.widen(grad), -rank), flatten(winners, -rank)

    def term(slots: Sequence[int | None]) -> Node:
        """[..., pixels, the candidates among `slots`]."""
        index, real = ops.constant(0, INT32), ops.constant(True)
        for axis, (slot, geometry) in enumerate(zip(slots, geometries, strict=True)):
            shape = [1] * 2 * rank
            shape[axis], shape[rank + axis] = sizes[axis], -1
            places, used = (ops.reshape(table, shape) for table in readers.tables(slot, BOOL, *geometry))
            index, real = index * counts[axis] + places, real & used
        index, real = (ops.reshape(table, (math.prod(sizes), -1)) for table in (index, real))
        won = real & equal(ops.cast(ops.gather(winners, index, -1), INT32), unsqueeze(iota(math.prod(sizes)), 1))
        return ops.where(won, ops.gather(grad, index, -1), 0)

    most = [readers.most(*geometry) for geometry in geometries]
    if math.prod(most) > MOST_FUSED_TAPS:
        total = ops.reduce(term([None] * rank), "sum", [-1])
    else:
        first, *others = map(term, itertools.product(*map(range, most)))
        total = sum(others, first)
    return ops.cast(ops.reshape(total, x.shape), x.dtype)


def _max_pool(
    rank: int, grad: Node, x: Node, window: Ints, stride: Ints, padding: Ints, dilation: Ints, _ceil: bool, won: Node
) -> Node:
    windows = zip(*(per_axis(values, rank) for values in (window, stride or window, padding, dilation)), strict=True)
    return _to_winners(grad, x, won, _SLIDING, list(windows))


def _adaptive_max_pool(rank: int, grad: Node, x: Node, winners: Node) -> Node:
    return _to_winners(grad, x, winners, _ADAPTIVE, [()] * rank)


for _rank in (2, 3):
    aten(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_pool, _rank))
    aten(f"adaptive_max_pool{_rank}d_backward")(functools.partial(_adaptive_max_pool, _rank))
    aten(f"avg_pool{_rank}d_backward")(functools.partial(_average_pool, _rank))
    aten(f"_adaptive_avg_pool{_rank}d_backward")(functools.partial(_adaptive_average_pool, _rank))


def _unfolding(size: int, count: int, window: int, step: int) -> tuple[Array, float]:
    return _sliding(size, count, window, step, 0, 1)[0].reshape(-1, 1), 1.0


_UNFOLDING = Readers(_unfolding)


@aten("unfold_backward")
def unfold(grad: Node, shape: Ints, dim: int, window: int, step: int) -> Node:
    if not shape:
        return ops.reduce(grad, "sum", [0])
    axis = dim % len(shape)
    entries = flatten(ops.move_axis(grad, -1, axis + 1), axis, axis + 1)
    return ops.cast(_UNFOLDING.gradient(entries, axis, shape[axis], grad.shape[axis], window, step), grad.dtype)
