"""Operators that read or write at positions which come from data. A negative position counts from the end."""

import math
from collections.abc import Sequence

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOATS, INT32, INT64
from devfw.lowering.aten import indexing, ordering, scatters
from devfw.lowering.aten.common import along, at_least_1d, axis_of, equal, iota, replaced, require, select
from devfw.lowering.aten.indexing import combined_index, wrapped
from devfw.lowering.aten.views import flatten, unbind, unsqueeze
from devfw.lowering.onnx import host
from devfw.lowering.onnx.entry import Number, Numbers, onnx, written
from devfw.lowering.table import lowers
from devfw.program import Argument, Ref
from devfw.program.builder import Builder

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}

lowers("devfw.wrapped")(wrapped)


@onnx("Gather")
def gather(x: Node, indices: Node, *, axis: int = 0) -> Node:
    known = host.numbers(indices) if indices.size == 1 else None
    if known is None or not -x.shape[axis] <= known[0] < x.shape[axis]:
        return host.settled(ops.gather(x, wrapped(indices, x.shape[axis]), axis))
    entry = ops.narrow(x, axis, known[0] + x.shape[axis] if known[0] < 0 else known[0], 1)
    return host.settled(ops.reshape(entry, replaced(x.shape, axis_of(x, axis), *indices.shape)))


@onnx("GatherElements")
def gather_elements(x: Node, indices: Node, *, axis: int = 0) -> Node:
    return indexing.gather(x, axis, wrapped(indices, x.shape[axis]))


def _rows_and_places(x: Node, indices: Node, batch_axes: int = 0) -> tuple[Node, Node]:
    """`x` with the axes that the indices pick from as its first, and the places on that axis."""
    count = batch_axes + indices.shape[-1]
    require(count <= x.ndim, f"the indices {indices} do not fit {x}")
    batch = [along(iota(x.shape[axis]), axis, indices.ndim - 1) for axis in range(batch_axes)]
    picked = list(map(wrapped, unbind(indices, -1), x.shape[batch_axes:]))
    places = combined_index([*batch, *picked], x.shape[:count]) if count else ops.constant(0, INT32)
    return ops.reshape(x, (math.prod(x.shape[:count]), *x.shape[count:])), ops.expand(places, indices.shape[:-1])


@onnx("GatherND")
def gather_nd(x: Node, indices: Node, *, batch_dims: int = 0) -> Node:
    return ops.gather(*_rows_and_places(x, indices, batch_dims), 0)


@onnx("ScatterElements", "Scatter")
def scatter_elements(x: Node, indices: Node, updates: Node, *, axis: int = 0, reduction: str = "none") -> Node:
    places = wrapped(indices, x.shape[axis])
    if reduction == "none":
        return scatters.scatter(x, axis, places, updates)
    return scatters.scatter_reduce(x, axis, places, updates, _REDUCTIONS[reduction])


@onnx("ScatterND")
def scatter_nd(x: Node, indices: Node, updates: Node, *, reduction: str = "none") -> Node:
    rows, places = _rows_and_places(x, indices)
    places = indexing.spread(places, rows.shape, 0)
    updates = ops.reshape(updates, places.shape)
    if reduction == "none":  # ONNX then forbids repeated places, which lets a GPU write them all at once.
        return ops.reshape(ops.scatter(rows, places, updates, 0, unique=True), x.shape)
    return ops.reshape(scatters.scatter_reduce(rows, 0, places, updates, _REDUCTIONS[reduction]), x.shape)


@onnx("TensorScatter")
def tensor_scatter(x: Node, update: Node, starts: Node | None = None, *, axis: int = -2, mode: str = "linear") -> Node:
    places = along(iota(update.shape[axis]), axis, x.ndim)
    places = places if starts is None else places + along(ops.cast(starts, INT32), 0, x.ndim)
    places = ops.pointwise("rem", places, x.shape[axis]) if mode == "circular" else places
    return ops.scatter(x, ops.expand(places, update.shape), update, axis, unique=True)


@onnx("MaxUnpool")
def max_unpool(
    x: Node,
    indices: Node,
    shape: Numbers | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Node:
    rank = len(kernel_shape)
    spatial = [
        (size - 1) * (strides[axis] if strides else 1) + kernel_shape[axis] - sum(pads[axis::rank])
        for axis, size in enumerate(x.shape[2:])
    ]
    shape = shape or (*x.shape[:2], *spatial)
    return ops.reshape(ops.scatter(ops.full((math.prod(shape),), 0, x.dtype), flatten(indices), flatten(x), 0), shape)


@onnx("OneHot")
def one_hot(indices: Node, depth: Number, values: Node, *, axis: int = -1) -> Node:
    depth, axis = math.trunc(depth), axis_of(indices, axis, extra=1)
    classes = wrapped(ops.cast(indices, INT64) if indices.dtype in FLOATS else indices, depth)
    is_hot = equal(unsqueeze(classes, axis), along(iota(depth, classes.dtype), axis, indices.ndim + 1))
    return ops.where(is_hot, select(values, 0, 1), select(values, 0, 0))


@onnx("ReverseSequence")
def reverse_sequence(x: Node, lengths: Node, *, batch_axis: int = 1, time_axis: int = 0) -> Node:
    time, ends = along(iota(x.shape[time_axis]), time_axis, x.ndim), along(ops.cast(lengths, INT32), batch_axis, x.ndim)
    return ops.gather_elements(x, ops.expand(ops.where(time < ends, ends - 1 - time, time), x.shape), time_axis)


@onnx("TopK", ignores=("sorted",))
def top_k(x: Node, k: Number, *, outputs: int, axis: int = -1, largest: int = 1) -> Sequence[Node]:
    return ordering.topk(x, k, axis, bool(largest))[:outputs]


@written("NonZero")
def nonzero(builder: Builder, x: Ref) -> list[Ref]:
    places = builder.call("aten.nonzero.default", builder.call("devfw.at_least_1d", x))
    return [builder.call("aten.t.default", places)]


lowers("devfw.at_least_1d")(at_least_1d)


@written("Compress")
def compress(builder: Builder, x: Ref, condition: Ref, *, axis: int | None = None) -> list[Ref]:
    entries = builder.call("aten.flatten.using_ints", x) if axis is None else x
    return [
        builder.call("aten.index_select.default", entries, axis or 0, builder.call("aten.nonzero.default", condition))
    ]


@lowers("devfw.first_occurrences")
def first_occurrences(values: Node, inverse: Node, counts: Node, axis: int, keeps_order: bool) -> list[Node]:
    """The four results of `Unique`, from the distinct values in sorted order."""
    inverse = flatten(inverse)
    first = ops.scatter(ops.full(counts.shape, inverse.size, INT64), inverse, iota(inverse.size, INT64), 0, "minimum")
    if not keeps_order:
        return [values, first, inverse, counts]
    order = ops.argsort(first, 0)
    inverse = ops.gather(ops.argsort(order, 0), inverse, 0)
    return [ops.gather(values, order, axis), ops.gather(first, order, 0), inverse, ops.gather(counts, order, 0)]


@written("Unique")
def unique(builder: Builder, x: Ref, *, axis: Argument = None, sorted: int = 1) -> Sequence[Ref]:
    found = builder.call_for(3, "aten._unique2.default" if axis is None else "aten.unique_dim.default", x, axis)
    return builder.call_for(4, "devfw.first_occurrences", *found, axis or 0, not sorted)
