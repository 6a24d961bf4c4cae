"""`grid_sample`: reading an image at coordinates that come from data."""

import functools
import itertools
import math
import operator

from devfw.ir import Node, ops
from devfw.ir.dtypes import INT32, INT64
from devfw.lowering.aten.common import absolute, along, aten, clip, equal, floor, iota, isnan, require
from devfw.lowering.aten.resizing import cubic_weights
from devfw.lowering.aten.views import unbind, unsqueeze

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _folded(place: Node, size: int, padding: int, align_corners: bool) -> Node:
    """A coordinate outside the image, brought back as the padding mode says."""
    if padding == _REFLECTION and size > 1:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        place = span - absolute(span - ops.pointwise("rem", absolute(place - low), 2 * span)) + low
    return place if padding == _ZEROS else clip(ops.where(isnan(place), 0, place), 0, size - 1)


def _taps(coordinate: Node, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Node, Node]]:
    """The pixels on one axis that a coordinate in [-1, 1] draws on, with their weights."""
    place = (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5
    if mode == _CUBIC:
        left = floor(place)
        weights = enumerate(cubic_weights(place - left), -1)
        return [(_folded(left + offset, size, padding, align_corners), weight) for offset, weight in weights]
    place = _folded(place, size, padding, align_corners)
    if mode == _NEAREST:
        return [(ops.pointwise("round", place), ops.constant(1, place.dtype))]
    left = floor(place)
    return [(left, 1 - (place - left)), (left + 1, place - left)]


@aten("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> Node:
    require(mode in range(3) and padding in range(3), "unknown mode of interpolation or padding")
    batch, channels, *sizes = x.shape
    pixels = ops.reshape(ops.move_axis(ops.widen(x), 1, -1), (batch * math.prod(sizes), channels))
    coordinates = reversed(unbind(ops.widen(grid), -1))
    axes = [_taps(at, size, mode, padding, align_corners) for at, size in zip(coordinates, sizes, strict=True)]
    terms = []
    for corner in itertools.product(*axes):
        index = along(iota(batch, INT32 if pixels.shape[0] < 2**31 else INT64), 0, grid.ndim - 1)
        inside: Node = ops.constant(True)
        for (place, _), size in zip(corner, sizes, strict=True):
            within = equal(place, clip(place, 0, size - 1))
            index, inside = index * size + ops.cast(ops.where(within, place, 0), index.dtype), inside & within
        weight = functools.reduce(operator.mul, (weight for _, weight in corner))
        terms.append(ops.where(unsqueeze(inside, -1), ops.gather(pixels, index, 0), 0) * unsqueeze(weight, -1))
    return ops.move_axis(ops.cast(sum(terms[1:], terms[0]), x.dtype), -1, 1)
