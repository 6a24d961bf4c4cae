"""Ops with a size that comes from the data.

Each is written as a call that counts, `ITEM`, which ends the graph and reads the count, and calls that use it as a
size like any other.
"""

import math
from collections.abc import Sequence
from typing import Any

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64
from devfw.lowering.aten.common import along, at_least_1d, aten, axis_of, equal, iota, require, select, truth
from devfw.lowering.aten.ordering import searchsorted
from devfw.lowering.aten.views import flatten
from devfw.lowering.deferred import ITEM, Deferred, written_as
from devfw.lowering.table import lowers
from devfw.program import Argument, Ref
from devfw.program.builder import Builder


def ranks(mask: Node) -> Node:
    """For each element along the first axis, how many are true up to and including it."""
    return ops.scan(ops.cast(mask, INT32), "sum", 0)


def _inverted(order: Node, values: Node) -> Node:
    """The values, each at the place that a permutation of the first axis names."""
    return ops.scatter(ops.full(values.shape, 0, values.dtype), order, values, 0, unique=True)


@lowers("devfw.true_first")
def true_first(x: Node) -> tuple[Node, Node]:
    """How many elements are not zero, and the flat positions of all, with those first and in order."""
    mask = flatten(truth(x))
    rank, place = ranks(mask), iota(mask.size)
    count = ops.reduce(ops.cast(mask, INT32), "sum", [0])
    return count, _inverted(ops.where(mask, rank - 1, count + place - rank), place)


def trimmed(builder: Builder, padded: Ref, size: Argument, axis: Argument = 0) -> Ref:
    return builder.call("aten.narrow.default", padded, axis, 0, size)


@lowers("devfw.coordinates")
def coordinates(places: Node, x: Node) -> Node:
    """A row for each flat position in `x`."""
    if not x.ndim:
        return ops.full((places.size, 0), 0, INT64)
    columns, rest = [], along(places, 0, 2)
    for size in reversed(x.shape[1:]):
        columns.append(ops.pointwise("rem", rest, size))
        rest = rest / size
    return ops.cast(ops.concat([rest, *reversed(columns)], 1), INT64)


@written_as("aten.nonzero.default")
def nonzero(builder: Builder, _op: str, x: Ref) -> list[Ref]:
    count, places = builder.call_for(2, "devfw.true_first", x)
    return [builder.call("devfw.coordinates", trimmed(builder, places, builder.call(ITEM, count)), x)]


@aten("nonzero_static")
def nonzero_static(x: Node, size: int, fill: int = -1) -> Node:
    count, places = true_first(x)
    rows = coordinates(ops.narrow(ops.pad(places, [(0, size)]), 0, 0, size), x)
    return ops.where(along(iota(size) < count, 0, 2), rows, fill)


@lowers("devfw.selected_first")
def selected_first(x: Node, mask: Node) -> tuple[Node, Node]:
    shape = ops.broadcast_shapes(x.shape, mask.shape)
    count, places = true_first(ops.expand(mask, shape))
    return count, ops.gather(flatten(ops.expand(x, shape)), places, 0)


@written_as("aten.masked_select.default")
def masked_select(builder: Builder, _op: str, x: Ref, mask: Ref) -> list[Ref]:
    count, padded = builder.call_for(2, "devfw.selected_first", x, mask)
    return [trimmed(builder, padded, builder.call(ITEM, count))]


def _changes(rows: Node) -> Node:
    """Where an element differs from the one before it along the first axis. NaN always does, as in torch."""
    place = iota(rows.shape[0])
    before = ops.gather(rows, ops.maximum(place - 1, 0), 0)
    return along(equal(place, 0), 0, rows.ndim) | ~equal(rows, before)


def _sort_keys(rows: Node) -> Node:
    """A number for each row that sorts as the row does. Each round ranks the columns, and joins them in pairs."""
    while (width := rows.shape[1]) > 1:
        order = ops.argsort(rows, 0)
        ranked = _inverted(order, ranks(_changes(ops.gather_elements(rows, order, 0))))
        pairs = ops.reshape(ops.pad(ops.cast(ranked, INT64), [(0, 0), (0, width % 2)]), (rows.shape[0], -1, 2))
        rows = select(pairs, 2, 0) * (rows.shape[0] + 1) + select(pairs, 2, 1)
    return flatten(rows)


@lowers("devfw.distinct_first")
def distinct_first(x: Node, dim: int | None, sort: bool) -> list[Node]:
    """How many entries are distinct, all entries with those first, which of them each entry is, and their counts."""
    entries, axis = (flatten(x), 0) if dim is None else (at_least_1d(x), axis_of(x, dim))
    size = entries.shape[axis]
    inverse_shape = x.shape if dim is None else (size,)
    if not x.size:
        require(size == 0, "the entries of an empty tensor cannot be told apart")
        return [ops.constant(0, INT32), entries, ops.full(inverse_shape, 0, INT64), ops.full((0,), 0, INT64)]
    moved = ops.move_axis(entries, axis, 0)
    rows = ops.reshape(moved, (size, math.prod(moved.shape[1:])))
    order = ops.argsort(_sort_keys(rows), 0) if sort else iota(size)
    starts = ops.reduce(_changes(ops.gather(rows, order, 0)), "max", [1])
    count, places = true_first(starts)
    following = iota(size) + 1
    ends = ops.where(following < count, ops.gather(places, ops.minimum(following, size - 1), 0), size)
    inverse = ops.reshape(_inverted(order, ranks(starts) - 1), inverse_shape)
    values = ops.gather(entries, ops.gather(order, places, 0), axis)
    return [count, values, ops.cast(inverse, INT64), ops.cast(ends - places, INT64)]


def _distinct(builder: Builder, x: Ref, dim: Argument, *, sort: bool) -> list[Ref]:
    """The inverse and the counts cost nothing unless they are read, so the flags that ask for them are ignored."""
    count, values, inverse, counts = builder.call_for(4, "devfw.distinct_first", x, dim, sort)
    size = builder.call(ITEM, count)
    return [trimmed(builder, values, size, dim or 0), inverse, trimmed(builder, counts, size)]


@written_as("aten._unique.default", "aten._unique2.default")
def unique(builder: Builder, _op: str, x: Ref, *_: object) -> list[Ref]:
    return _distinct(builder, x, None, sort=True)


@written_as("aten.unique_dim.default", "aten.unique_dim_consecutive.default")
def unique_along(builder: Builder, op: str, x: Ref, dim: int, *_: object) -> list[Ref]:
    return _distinct(builder, x, dim, sort="consecutive" not in op)


@written_as("aten.unique_consecutive.default")
def unique_consecutive(builder: Builder, _op: str, x: Ref, _inverse: bool, _counts: bool, dim: Any = None) -> list[Ref]:
    return _distinct(builder, x, dim, sort=False)


@lowers("devfw.summary")
def summary(x: Node) -> Sequence[Node]:
    """Of integers: the least, one more than the greatest, and the sum. All are 0 if there are none."""
    require(x.dtype not in FLOATS, f"{x} must hold integers")
    if not x.size:
        return [ops.constant(0, INT64)] * 3
    least, greatest, total = (ops.reduce(ops.cast(flatten(x), INT64), kind, [0]) for kind in ("min", "max", "sum"))
    return least, greatest + 1, total


def _summarized(builder: Builder, x: Ref, if_negative: str) -> Sequence[Ref]:
    least, *others = builder.call_for(3, "devfw.summary", x)
    builder.call_for(0, "devfw.require", builder.call("operator.ge", builder.call(ITEM, least), 0), if_negative)
    return others


def extent(builder: Builder, indices: Ref, if_negative: str) -> Ref:
    """The least size that these indices fit in."""
    return builder.call(ITEM, _summarized(builder, indices, if_negative)[0])


@lowers("devfw.binned")
def binned(x: Node, weights: Node | None, bins: int) -> Node:
    if weights is None or not x.size:
        weights, dtype = ops.full(x.shape, 1, INT32), INT64
    else:
        dtype = FLOAT32 if weights.dtype == FLOAT32 else FLOAT64
        weights = ops.cast(weights, dtype)
    return ops.cast(ops.scatter(ops.full((bins,), 0, weights.dtype), ops.widen(x), weights, 0, "add"), dtype)


@written_as("aten.bincount.default")
def bincount(builder: Builder, _op: str, x: Ref, weights: Argument = None, least: Argument = 0) -> list[Ref]:
    bins = builder.call("operator.max", extent(builder, x, "a bin cannot be negative"), least)
    return [builder.call("devfw.binned", x, weights, bins)]


def _with_size_counted(builder: Builder, op: str, repeats: Ref, _size: None = None) -> list[Ref]:
    _, total = _summarized(builder, repeats, "a number of repeats cannot be negative")
    return [builder.call(op, repeats, builder.call(ITEM, total))]


@aten("repeat_interleave.Tensor")
def repeated_positions(repeats: Node, size: Any = None) -> Node:
    """Each position, as often as `repeats` says. If they do not add up to `size`, an index is out of range."""
    if size is None:
        raise Deferred(_with_size_counted)
    least, _, total = summary(repeats)
    found = searchsorted(ops.scan(ops.cast(repeats, INT64), "sum", 0), iota(size, INT64), True, True)
    fits = (least >= 0) & equal(total, size)
    return ops.gather(iota(repeats.size, repeats.dtype), ops.where(fits, found, -1), 0)
