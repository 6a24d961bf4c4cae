"""Embedding bags: rows of a table, combined in groups. Their gradients too."""

import math

import numpy as np

from devfw.ir import Constant, Node, ops
from devfw.ir.dtypes import INT32
from devfw.lowering.aten.backward.indexing import embedding
from devfw.lowering.aten.common import aten, equal, iota, positions, require
from devfw.lowering.aten.ordering import searchsorted
from devfw.lowering.aten.scatters import put_rows
from devfw.lowering.aten.views import flatten, unsqueeze
from devfw.sizes import varies

_SUM, _MEAN, _MAX = range(3)


@aten("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Node,
    indices: Node,
    offsets: Node,
    _scale_gradient: bool,
    mode: int,
    _sparse: bool,
    sample_weights: Node | None,
    include_last_offset: bool,
    padding_index: int,
) -> tuple[Node, ...]:
    """The bags. Then, for the backward pass: each index's bag, each bag's size, and the rows of its maxima."""
    require(mode in (_SUM, _MEAN, _MAX), f"unknown mode {mode}")
    count = offsets.size - include_last_offset
    bag, sizes = _membership(indices, offsets, count, padding_index)
    rows = _weighted(ops.gather(weight, indices, 0), sample_weights)
    start, winners = -math.inf if mode == _MAX else 0, ops.full((0,), 0, INT32)
    if padding_index < 0 and _are_alike(offsets, count, indices.size):
        sizes = ops.pad(ops.full((count, 1), indices.size // count, INT32), [(0, 1), (0, 0)])
        stacked = ops.reshape(rows, (count, indices.size // count, weight.shape[1]))
        bags = ops.pad(ops.reduce(stacked, "max" if mode == _MAX else "sum", [1]), [(0, 1), (0, 0)], start)
    else:
        empty = ops.full((count + 1, weight.shape[1]), start, rows.dtype)
        bags = put_rows(empty, 0, bag, rows, "maximum" if mode == _MAX else "add")
    if mode == _MAX:
        places = ops.where(equal(rows, ops.gather(bags, bag, 0)), unsqueeze(iota(indices.size), 1), indices.size)
        first = put_rows(ops.full(bags.shape, indices.size, INT32), 0, bag, places, "minimum")
        winners = ops.gather(ops.pad(indices, [(0, 1)], -1), ops.narrow(first, 0, 0, count), 0)
    if mode != _SUM:
        bags = ops.where(equal(sizes, 0), 0, bags if mode == _MAX else bags / ops.cast(sizes, bags.dtype))
    notes = bag, ops.narrow(flatten(sizes), 0, 0, offsets.size), winners
    return ops.cast(ops.narrow(bags, 0, 0, count), weight.dtype), *(ops.cast(x, indices.dtype) for x in notes)


def _are_alike(offsets: Node, count: int, total: int) -> bool:
    """Whether the bags are known to have one size, as those of a matrix of indices have. They need no scatter."""
    if not isinstance(offsets, Constant) or varies((count, total)) or not 0 < count <= total or total % count:
        return False
    return np.array_equal(offsets.value, positions(offsets.size) * (total // count))


def _membership(indices: Node, offsets: Node, count: int, padding_index: int) -> tuple[Node, Node]:
    """Each index's bag, and a column of their sizes. Padding, and what lies past the last offset, make one more."""
    bag = searchsorted(offsets, iota(indices.size), narrow=True, right=True) - 1
    bag = ops.where(equal(indices, padding_index), count, bag) if count else ops.full(bag.shape, 0, INT32)
    return bag, put_rows(ops.full((count + 1, 1), 0, INT32), 0, bag, ops.constant(1, INT32), "add")


def _weighted(rows: Node, sample_weights: Node | None) -> Node:
    return ops.widen(rows) if sample_weights is None else ops.widen(rows) * unsqueeze(ops.widen(sample_weights), 1)


def _of_each_index(grad: Node, indices: Node, offsets: Node, mode: int, padding_index: int) -> Node:
    bag, sizes = _membership(indices, offsets, grad.shape[0], padding_index)
    grad = ops.pad(ops.widen(grad), [(0, 1), (0, 0)])
    return ops.gather(grad / ops.cast(ops.maximum(sizes, 1), grad.dtype) if mode == _MEAN else grad, bag, 0)


@aten("_embedding_bag_backward")
def embedding_bag_backward(
    grad: Node,
    indices: Node,
    offsets: Node,
    _bag: Node,
    sizes: Node,
    winners: Node,
    count: int,
    by_frequency: bool,
    mode: int,
    _sparse: bool,
    sample_weights: Node | None,
    padding_index: int = -1,
) -> Node:
    if mode == _MAX:
        zeros = ops.full((count, grad.shape[1]), 0, grad.dtype)
        is_empty = unsqueeze(equal(ops.narrow(sizes, 0, 0, grad.shape[0]), 0), 1)
        return ops.scatter(zeros, ops.maximum(winners, 0), ops.where(is_empty, 0, grad), 0, "add")
    rows = _weighted(_of_each_index(grad, indices, offsets, mode, padding_index), sample_weights)
    return ops.cast(embedding(rows, indices, count, -1, by_frequency), grad.dtype)


@aten("_embedding_bag_per_sample_weights_backward")
def sample_weights_backward(
    grad: Node, weight: Node, indices: Node, offsets: Node, _bag: Node, mode: int, padding_index: int = -1
) -> Node:
    rows = _of_each_index(grad, indices, offsets, mode, padding_index) * ops.widen(ops.gather(weight, indices, 0))
    return ops.cast(ops.reduce(rows, "sum", [1]), grad.dtype)
