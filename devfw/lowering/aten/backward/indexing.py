"""Gradients of slices, embeddings and masks."""

import math

from devfw.ir import Node, ops
from devfw.ir.dtypes import INT32
from devfw.lowering.aten.common import Ints, along, aten, equal, iota, truth
from devfw.lowering.aten.scatters import diagonal_scatter, put_rows, rank_among_true, scatter, slice_scatter
from devfw.lowering.aten.views import flatten, sliced_range, unsqueeze


@aten("slice_backward")
def slice_axis(grad: Node, shape: Ints, dim: int, start: int, end: int, step: int) -> Node:
    if step != 1:
        return slice_scatter(ops.full(shape, 0, grad.dtype), grad, dim, start, end, step)
    first, count = sliced_range(shape[dim], start, end, step)
    widths = [(0, 0)] * grad.ndim
    widths[dim] = (first, shape[dim] - first - count)
    return ops.pad(grad, widths)


@aten("select_backward")
def select(grad: Node, shape: Ints, dim: int, index: int) -> Node:
    chosen = equal(iota(shape[dim]), index + shape[dim] if index < 0 else index)
    return ops.where(along(chosen, dim, len(shape)), unsqueeze(grad, dim), 0)


@aten("diagonal_backward")
def diagonal(grad: Node, shape: Ints, offset: int, dim1: int, dim2: int) -> Node:
    return diagonal_scatter(ops.full(shape, 0, grad.dtype), grad, offset, dim1, dim2)


@aten("masked_scatter_backward")
def masked_scatter(grad: Node, mask: Node, shape: Ints) -> Node:
    mask, size = flatten(ops.expand(truth(mask), grad.shape)), math.prod(shape)
    places = ops.where(mask, rank_among_true(mask), iota(grad.size) + size)  # The rest go past the end.
    written = put_rows(ops.full((size + grad.size,), 0, grad.dtype), 0, places, flatten(grad), unique=True)
    return ops.reshape(ops.narrow(written, 0, 0, size), shape)


@aten("embedding_dense_backward")
def embedding(grad: Node, indices: Node, count: int, padding_index: int, by_frequency: bool) -> Node:
    total = put_rows(ops.full((count, grad.shape[-1]), 0, ops.widen(grad).dtype), 0, indices, grad, "add")
    if by_frequency:
        uses = put_rows(ops.full((count, 1), 0, INT32), 0, indices, ops.constant(1, INT32), "add")
        total = total / ops.cast(ops.maximum(uses, 1), total.dtype)
    if padding_index >= 0:
        total = ops.where(unsqueeze(equal(iota(count), padding_index), 1), 0, total)
    return ops.cast(total, grad.dtype)


@aten("fractional_max_pool2d_backward", "fractional_max_pool3d_backward")
def fractional_max_pool(grad: Node, x: Node, window: Ints, _counts: Ints, winners: Node) -> Node:
    canvas, winners, grad = (flatten(part, -len(window)) for part in (ops.full(x.shape, 0, x.dtype), winners, grad))
    return ops.reshape(scatter(canvas, -1, winners, grad, "add"), x.shape)
