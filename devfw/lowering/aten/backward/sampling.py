"""Gradients of `grid_sample`, and of distances."""

import itertools
import math

from devfw.ir import Node, ops
from devfw.lowering.aten.arithmetic import fixed_power, sign
from devfw.lowering.aten.common import absolute, along, aten, equal, floor, iota
from devfw.lowering.aten.joins import stack
from devfw.lowering.aten.sampling import CUBIC, NEAREST, REFLECTION, ZEROS, corners, folded, in_pixels, pixel_rows
from devfw.lowering.aten.scatters import put_rows
from devfw.lowering.aten.views import unbind, unsqueeze


def _cubic_slopes(gap: Node) -> tuple[Node, Node]:
    """The derivative of Keys's kernel at the distances `gap + 1` and `gap`."""
    return (3 - 2.25 * gap) * gap - 0.75, (3.75 * gap - 4.5) * gap


def _slopes(coordinate: Node, size: int, mode: int, padding: int, align_corners: bool) -> list[Node]:
    """How the weight of each pixel on one axis changes with the coordinate."""
    place, rate = in_pixels(coordinate, size, align_corners), ops.constant((size - align_corners) / 2, coordinate.dtype)
    if mode == NEAREST:
        return [rate * 0]
    if mode == CUBIC:
        before = place - floor(place)
        return [*(rate * s for s in _cubic_slopes(before)), *(rate * -s for s in reversed(_cubic_slopes(1 - before)))]
    if padding == REFLECTION and size > 1:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        rate = ops.where((place < low) ^ (ops.pointwise("rem", absolute(place - low), 2 * span) >= span), -rate, rate)
    if padding != ZEROS:
        place = folded(place, size, padding, align_corners)
        rate = ops.where((place > 0) & (place < size - 1), rate, 0)
    return [-rate, rate]


@aten("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def grid_sample(
    grad: Node, x: Node, grid: Node, mode: int, padding: int, align_corners: bool, *_: object
) -> tuple[Node, Node]:
    grad, pixels, sizes = ops.move_axis(ops.widen(grad), 1, -1), pixel_rows(x), x.shape[2:]
    around = list(corners(x, grid, mode, padding, align_corners))
    shares = stack([ops.where(unsqueeze(corner.inside, -1), grad * corner.weight, 0) for corner in around])
    rows = put_rows(ops.full(pixels.shape, 0, pixels.dtype), 0, stack([c.row for c in around]), shares, "add")
    input_grad = ops.move_axis(ops.reshape(rows, (x.shape[0], *sizes, x.shape[1])), -1, 1)

    coordinates = zip(reversed(unbind(ops.widen(grid), -1)), sizes, strict=True)
    axes = [_slopes(at, size, mode, padding, align_corners) for at, size in coordinates]
    totals = [ops.full(grid.shape[:-1], 0, grad.dtype)] * len(sizes)
    for corner, slopes in zip(around, itertools.product(*axes), strict=True):
        pull = ops.reduce(corner.read(pixels) * grad, "sum", [-1])
        for axis, slope in enumerate(slopes):
            totals[axis] += math.prod((slope, *corner.weights[:axis], *corner.weights[axis + 1 :]), start=pull)
    return ops.cast(input_grad, x.dtype), ops.cast(stack(totals[::-1], -1), grid.dtype)


@aten("_cdist_backward")
def cdist(grad: Node, a: Node, b: Node, order: float, distances: Node) -> Node:
    gaps = ops.widen(unsqueeze(a, -2)) - ops.widen(unsqueeze(b, -3))
    grad, distances = ops.widen(unsqueeze(grad, -1)), ops.widen(unsqueeze(distances, -1))
    if order == 0 or math.isinf(order):
        share = ops.cast(equal(absolute(gaps), distances), gaps.dtype) * bool(order)
    else:
        share = fixed_power(absolute(gaps) / distances, ops.constant(order - 1, gaps.dtype))
    return ops.cast(ops.reduce(ops.where(equal(gaps, 0), 0, grad * sign(gaps) * share), "sum", [-2]), a.dtype)


@aten("_pdist_backward")
def pdist(grad: Node, x: Node, order: float, distances: Node) -> Node:
    count = x.shape[0]
    if not grad.size:
        return ops.full(x.shape, 0, x.dtype)
    rows, columns = along(iota(count), 0, 2), iota(count)
    first, second = ops.minimum(rows, columns), ops.maximum(rows, columns)
    pair = ops.where(equal(first, second), 0, first * (2 * count - 3 - first) / 2 + second - 1)
    return cdist(ops.gather(grad, pair, 0), x, x, order, ops.gather(distances, pair, 0))
