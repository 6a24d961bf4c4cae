"""Ops in which the order along an axis matters: running totals, sorting and searching."""

import functools
import math
from collections.abc import Callable
from typing import Any

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOATS, INT32, INT64, DType
from devfw.lowering.aten.common import along, at_least_1d, aten, axis_of, equal, exp, iota, isnan, log
from devfw.lowering.aten.promotion import as_tensor, result_type
from devfw.lowering.aten.reductions import accumulating
from devfw.lowering.aten.views import flatten, squeeze, unsqueeze
from devfw.sizes import bucket, varies

Pair = tuple[Node, Node]

# Where a row is shorter, or its groups would be smaller, sorting all of it is as quick as selecting.
_LEAST_SELECTED, _LEAST_GROUP = 256, 4


def _also_on_scalars(function: Callable[..., Pair]) -> Callable[..., Pair]:
    """A tensor without axes is its own answer, at position 0."""
    return lambda x, *args: function(x, *args) if x.ndim else (x, ops.constant(0, INT64))


def _running(kind: str, x: Node, dim: int, dtype: DType | None = None) -> Node:
    return ops.reshape(ops.scan(at_least_1d(accumulating(x, dtype)), kind, dim), x.shape)


def _running_extreme(kind: str, x: Node, dim: int) -> Pair:
    """The position is the latest at which the extreme so far was met."""
    values = ops.scan(x, kind, dim)
    met = ops.where(equal(x, values) | ~equal(x, x), along(iota(x.shape[dim]), dim, x.ndim), 0)
    return values, ops.cast(ops.scan(met, "max", dim), INT64)


aten("cumsum")(functools.partial(_running, "sum"))
aten("cumprod")(functools.partial(_running, "prod"))
aten("cummax")(_also_on_scalars(functools.partial(_running_extreme, "max")))
aten("cummin")(_also_on_scalars(functools.partial(_running_extreme, "min")))


@aten("logcumsumexp")
def logcumsumexp(x: Node, dim: int) -> Node:
    """No one shift keeps every partial sum in range, so this doubles its reach in each of several steps.

    Each sum is kept apart from its shift, so that large logarithms are rounded once.
    """
    axis, top = axis_of(x, dim), ops.widen(at_least_1d(x))
    size, total = top.shape[axis], ops.full(top.shape, 1, top.dtype)
    for bit in range(max(size - 1, 0).bit_length()):
        widths = [(2**bit if other == axis else 0, 0) for other in range(top.ndim)]
        earlier = [ops.pad(ops.narrow(a, axis, 0, size - 2**bit), widths, b) for a, b in ((top, -math.inf), (total, 0))]
        parts, top = ((top, total), earlier), ops.maximum(top, earlier[0])
        first, second = (ops.where(equal(shift, top), part, part * exp(shift - top)) for shift, part in parts)
        total = first + second
    return ops.cast(ops.reshape(top + log(total), x.shape), x.dtype)


def _ranked(x: Node, dim: int, start: int, count: int, *, descending: bool = False) -> Pair:
    order = ops.narrow(ops.argsort(x, dim, descending=descending), dim, start, count)
    return ops.gather_elements(x, order, dim), order


@aten("sort")
@_also_on_scalars
def sort(x: Node, dim: int = -1, descending: bool = False) -> Pair:
    return _ranked(x, dim, 0, x.shape[dim], descending=descending)


@aten("sort.stable")
def stable_sort(x: Node, _stable: bool | None, dim: int = -1, descending: bool = False) -> Pair:
    return sort(x, dim, descending)


def _best_of_groups(groups: Node, largest: bool) -> Node:
    """The element of each that sorts first. NaN is the largest, so it is the least only among its like."""
    if largest or groups.dtype not in FLOATS:
        return ops.reduce(groups, "max" if largest else "min", [-1])
    groups = ops.widen(groups)
    # The two tests for NaN are unlike, so that each fuses into its reduction and neither is stored.
    least = ops.reduce(ops.where(isnan(groups), math.inf, groups), "min", [-1])
    return ops.where(ops.reduce(equal(groups, groups), "max", [-1]), least, math.nan)


def _top_positions(x: Node, count: int, largest: bool) -> Node:
    """Along the last axis. The `count` best elements lie in the `count` groups of neighbours whose best are best."""
    size = x.shape[-1]
    if size < _LEAST_SELECTED or size < _LEAST_GROUP**2 * count:
        return ops.narrow(ops.argsort(x, -1, descending=largest), -1, 0, count)
    # This leaves as many groups as elements in the chosen ones, and so the least to sort.
    width = 1 << math.isqrt(bucket(size) // bucket(count)).bit_length() - 1
    whole = (size - 2 if varies(size) else size) // width  # A rest of 0 or 1 would be a plan of its own.
    groups = ops.reshape(ops.narrow(x, -1, 0, whole * width), (*x.shape[:-1], whole, width))
    chosen = ops.cast(_top_positions(_best_of_groups(groups, largest), count, largest), INT32)
    chosen = ops.gather_elements(chosen, ops.argsort(chosen, -1), -1)  # Ties keep their order.
    inside = ops.reshape(unsqueeze(chosen, -1) * width + iota(width), (*x.shape[:-1], count * width))
    rest = ops.expand(iota(size - whole * width) + whole * width, (*x.shape[:-1], size - whole * width))
    places = ops.concat([inside, rest], -1)
    order = ops.argsort(ops.gather_elements(x, places, -1), -1, descending=largest)
    return ops.cast(ops.gather_elements(places, ops.narrow(order, -1, 0, count), -1), INT64)


@aten("topk")
@_also_on_scalars
def topk(x: Node, count: int, dim: int = -1, largest: bool = True, *_: object) -> Pair:
    if count == 1 and largest:
        best = ops.reduce(x, "argmax", [dim], keep=True)
        return ops.gather_elements(x, best, dim), best
    if not count or not x.size:
        return _ranked(x, dim, 0, count)
    best = ops.move_axis(_top_positions(ops.move_axis(x, dim, -1), count, largest), -1, dim)
    return ops.gather_elements(x, best, dim), best


def _dropped(pair: Pair, dim: int, keep: bool) -> Pair:
    return pair if keep else (squeeze(pair[0], dim), squeeze(pair[1], dim))


@aten("kthvalue")
@_also_on_scalars
def kthvalue(x: Node, rank: int, dim: int = -1, keep: bool = False) -> Pair:
    return _dropped(_ranked(x, dim, rank - 1, 1), dim, keep)


@aten("mode")
@_also_on_scalars
def mode(x: Node, dim: int = -1, keep: bool = False) -> Pair:
    """The end of the first longest run among the sorted values."""
    values, order = sort(x, dim)
    place = along(iota(x.shape[dim]), dim, x.ndim)
    continues = equal(values, ops.gather(values, ops.maximum(iota(x.shape[dim]) - 1, 0), dim))
    best = ops.reduce(place - ops.scan(ops.where(continues, 0, place), "max", dim), "argmax", [dim], keep=True)
    return _dropped((ops.gather_elements(values, best, dim), ops.gather_elements(order, best, dim)), dim, keep)


def _median(x: Node, dim: int, keep: bool = False, *, skip_nan: bool) -> Pair:
    """NaN sorts last, so the count of numbers says where both the middle and the first NaN are."""
    size = x.shape[dim]
    numbers = ops.reduce(ops.cast(equal(x, x), INT32), "sum", [dim], keep=True)
    rank = (numbers - 1) / 2 if skip_nan else ops.where(numbers < size, numbers, (size - 1) // 2)
    place = ops.gather_elements(ops.argsort(x, dim), rank, dim)
    return _dropped((ops.gather_elements(x, place, dim), place), dim, keep)


def _median_of_all(x: Node, *, skip_nan: bool) -> Node:
    return _median(flatten(x), 0, skip_nan=skip_nan)[0] if x.size else ops.constant(math.nan, x.dtype)


for _name, _skip_nan in (("median", False), ("nanmedian", True)):
    aten(_name)(functools.partial(_median_of_all, skip_nan=_skip_nan))
    aten(f"{_name}.dim")(_also_on_scalars(functools.partial(_median, skip_nan=_skip_nan)))


@aten("searchsorted.Tensor", "searchsorted.Scalar")
def searchsorted(
    edges: Node, values: Any, narrow: bool = False, right: bool = False, side: str | None = None, sorter: Any = None
) -> Node:
    """A binary search, with one gather for each bit of the answer."""
    dtype = result_type(edges, values)
    edges, values = ops.cast(edges, dtype), as_tensor(values, dtype)
    if sorter is not None:
        edges = ops.gather_elements(edges, sorter, -1)
    wanted, size = flatten(values) if edges.ndim == 1 else values, edges.shape[-1]
    passed = ops.full(wanted.shape, 0, INT32)
    for bit in reversed(range(size.bit_length())):
        trial = ops.minimum(passed + 2**bit, size)
        edge = ops.gather_elements(edges, trial - 1, -1)
        passed = ops.where(edge > wanted if right or side == "right" else edge >= wanted, passed, trial)
    return ops.cast(ops.reshape(passed, values.shape), INT32 if narrow else INT64)


@aten("bucketize.Tensor", "bucketize.Scalar")
def bucketize(values: Any, edges: Node, narrow: bool = False, right: bool = False) -> Node:
    return searchsorted(edges, values, narrow, right)
