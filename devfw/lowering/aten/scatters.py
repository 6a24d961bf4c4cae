"""Writing into a copy of a tensor."""

import math
from collections.abc import Sequence

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import BOOL, FLOATS, INT32
from devfw.ir.node import Scalar
from devfw.lowering.aten.arithmetic import div, scaled
from devfw.lowering.aten.common import (
    Ints,
    Operand,
    at_least_1d,
    aten,
    axis_of,
    equal,
    iota,
    progression,
    replaced,
    require,
    truth,
)
from devfw.lowering.aten.creation import copy
from devfw.lowering.aten.indexing import MASK_TYPES, Selection, cut_to, spread, wrapped
from devfw.lowering.aten.promotion import as_tensor, for_arithmetic
from devfw.lowering.aten.reductions import vector_norm
from devfw.lowering.aten.views import diagonal, flatten, sliced_range, strided_positions, unsqueeze
from devfw.sizes import always

_COMBINE = {
    None: "replace",
    "add": "add",
    "sum": "add",
    "mean": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "maximum",
    "amin": "minimum",
}


def put_rows(x: Node, axis: int, index: Node, rows: Node, combine: str = "replace", *, unique: bool = False) -> Node:
    """Write whole entries of one axis. `rows` broadcasts to the shape that `ops.gather` would give."""
    places = spread(index, x.shape, axis)
    rows = copy(ops.full(replaced(x.shape, axis, *index.shape), 0, x.dtype), rows)
    return ops.scatter(x, places, ops.reshape(rows, places.shape), axis, combine, unique=unique or index.size == 1)


def rank_among_true(mask: Node) -> Node:
    """For each true element, how many come before it. Zero elsewhere."""
    counts = ops.reshape(ops.scan(ops.cast(flatten(mask), INT32), "sum", 0), mask.shape)
    return ops.where(mask, counts - 1, 0)


def _put_by_mask(x: Node, axis: int, mask: Node, values: Node, accumulate: bool) -> Node:
    trailing = x.ndim - axis - mask.ndim
    values = ops.reshape(values, ((1,) * x.ndim + values.shape)[-(axis + 1 + trailing) :])
    if not values.size:
        return x
    if values.shape[axis] == 1:
        values = ops.reshape(values, replaced(values.shape, axis, *(1,) * mask.ndim))
    else:
        values = ops.gather(values, rank_among_true(mask), axis)
    if accumulate:
        values = ops.cast(for_arithmetic(x, x.dtype) + for_arithmetic(values, x.dtype), x.dtype)
    return ops.where(ops.reshape(mask, mask.shape + (1,) * trailing), values, x)


@aten("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool = False, *_: object) -> Node:
    values = ops.cast(values, x.dtype)
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and given[0][1].dtype in MASK_TYPES:
        return _put_by_mask(x, given[0][0], truth(given[0][1]), values, accumulate)
    selection = Selection.of(x, indices)
    written = put_rows(selection.merged, selection.axis, selection.index, values, "add" if accumulate else "replace")
    unmerged = ops.reshape(written, [x.shape[axis] for axis in selection.axes])
    return ops.permute(unmerged, [selection.axes.index(axis) for axis in range(x.ndim)])


@aten("masked_scatter")
def masked_scatter(x: Node, mask: Node, source: Node) -> Node:
    shape = ops.broadcast_shapes(x.shape, mask.shape)
    x, mask = ops.expand(x, shape), ops.expand(truth(mask), shape)
    return ops.where(mask, ops.gather(flatten(source), rank_among_true(mask), 0), x) if source.size else x


def _put_entries(x: Node, dim: int, index: Node, source: Node, combine: str, *, unique: bool = False) -> Node:
    written = put_rows(at_least_1d(x), axis_of(x, dim), flatten(index), source, combine, unique=unique)
    return ops.reshape(written, x.shape)


@aten("index_copy")
def index_copy(x: Node, dim: int, index: Node, source: Node) -> Node:
    return _put_entries(x, dim, index, source, "replace", unique=True)  # torch leaves repeated indices undefined.


@aten("index_add")
def index_add(x: Node, dim: int, index: Node, source: Node, alpha: Scalar = 1) -> Node:
    return _put_entries(x, dim, index, scaled(for_arithmetic(source, x.dtype), alpha), "add")


@aten("index_fill.int_Scalar", "index_fill.int_Tensor")
def index_fill(x: Node, dim: int, index: Node, value: Operand) -> Node:
    return _put_entries(x, dim, wrapped(index, at_least_1d(x).shape[dim]), as_tensor(value, x.dtype), "replace")


@aten("embedding_renorm")
def embedding_renorm(weight: Node, indices: Node, limit: float, order: float) -> Node:
    """An index that repeats writes the same row again, so the order does not matter."""
    indices = wrapped(indices, weight.shape[0])
    rows = ops.widen(ops.gather(weight, indices, 0))
    norms = vector_norm(rows, order, -1, keep=True)
    return put_rows(weight, 0, indices, ops.where(norms > limit, rows * (limit / (norms + 1e-7)), rows), unique=True)


@aten("put")
def put(x: Node, index: Node, source: Node, accumulate: bool = False) -> Node:
    combine = "add" if accumulate else "replace"
    return ops.reshape(_put_entries(flatten(x), 0, wrapped(index, x.size), flatten(source), combine), x.shape)


@aten("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce")
def scatter(x: Node, dim: int, index: Node, source: Operand, reduce: str | None = None) -> Node:
    if not index.size:
        return x
    axis, whole, index = axis_of(x, dim), at_least_1d(x), at_least_1d(index)
    source = as_tensor(source, x.dtype)
    updates = cut_to(source, index.shape) if source.ndim else ops.expand(source, index.shape)
    corner = ops.scatter(cut_to(whole, index.shape, but=axis), index, updates, axis, _COMBINE[reduce])
    if corner.shape != whole.shape:
        widths = [(0, size - covered) for size, covered in zip(whole.shape, corner.shape, strict=True)]
        corner = ops.where(ops.pad(ops.full(corner.shape, True, BOOL), widths), ops.pad(corner, widths), whole)
    return ops.reshape(corner, x.shape)


@aten("scatter_add")
def scatter_add(x: Node, dim: int, index: Node, source: Node) -> Node:
    return scatter(x, dim, index, source, "add")


def _neutral(reduce: str, x: Node) -> Scalar:
    if reduce not in ("amax", "amin"):
        return int(reduce == "prod")
    if x.dtype in FLOATS:
        return -math.inf if reduce == "amax" else math.inf
    if x.dtype == BOOL:
        return reduce == "amin"
    return int(np.iinfo(x.dtype).min if reduce == "amax" else np.iinfo(x.dtype).max)


@aten("scatter_reduce.two")
def scatter_reduce(x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool = True) -> Node:
    start = x if include_self else scatter(x, dim, index, _neutral(reduce, x))
    total = scatter(start, dim, index, source, reduce)
    if reduce != "mean":
        return total
    counts = ops.maximum(scatter(ops.full(x.shape, int(include_self), INT32), dim, index, 1, "add"), 1)
    return ops.cast(div(total, counts, None if x.dtype in FLOATS else "floor"), x.dtype)


@aten("index_reduce")
def index_reduce(x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool = True) -> Node:
    places = spread(index, at_least_1d(source).shape, axis_of(x, dim))
    return scatter_reduce(x, dim, places, source, reduce, include_self)


@aten("slice_scatter")
def slice_scatter(
    x: Node, source: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Node:
    axis = axis_of(x, dim)
    first, count = sliced_range(x.shape[axis], start, end, step)
    if always(count, x.shape[axis]):
        return copy(x, source)
    index = ops.table((count,), INT32, progression, first, step if count > 1 else 1, count)
    return put_rows(x, axis, index, source, unique=True)


@aten("select_scatter")
def select_scatter(x: Node, source: Node, dim: int, index: int) -> Node:
    axis = axis_of(x, dim)
    require(-x.shape[axis] <= index < x.shape[axis], "the index is outside the axis")
    start = index + x.shape[axis] if index < 0 else index
    return slice_scatter(x, unsqueeze(source, axis), axis, start, start + 1)


def _put_flat(x: Node, places: Node, source: Node, *, unique: bool) -> Node:
    return ops.reshape(put_rows(flatten(x), 0, places, source, unique=unique), x.shape)


@aten("diagonal_scatter")
def diagonal_scatter(x: Node, source: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    return _put_flat(x, diagonal(ops.reshape(iota(x.size), x.shape), offset, dim1, dim2), source, unique=True)


@aten("as_strided_scatter")
def as_strided_scatter(x: Node, source: Node, sizes: Ints, strides: Ints, offset: int | None = None) -> Node:
    return _put_flat(x, strided_positions(x, sizes, strides, offset), source, unique=False)


@aten("histc")
def histc(x: Node, bins: int, low: Operand, high: Operand) -> Node:
    """Equal bounds stand for those of the data."""
    values = flatten(ops.widen(x))
    if low == high and x.size:
        low, high = ops.reduce(values, "min", [0]), ops.reduce(values, "max", [0])
    low, high = as_tensor(low, values.dtype), as_tensor(high, values.dtype)
    margin = ops.cast(equal(low, high), values.dtype)
    low, high = low - margin, high + margin
    inside = (values >= low) & (values <= high)
    index = ops.minimum(ops.cast(ops.where(inside, (values - low) * bins / (high - low), 0), INT32), bins - 1)
    return ops.cast(put_rows(ops.full((bins,), 0, INT32), 0, index, ops.cast(inside, INT32), "add"), x.dtype)
