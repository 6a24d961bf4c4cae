"""`grid_sample`: reading an image at coordinates that come from data."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

from devfw.ir import Node, ops
from devfw.ir.dtypes import INT32, INT64
from devfw.lowering.aten.common import absolute, along, aten, clip, equal, floor, iota, isnan, require
from devfw.lowering.aten.resizing import cubic_weights
from devfw.lowering.aten.views import unbind, unsqueeze

LINEAR, NEAREST, CUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


def folded(place: Node, size: int, padding: int, align_corners: bool) -> Node:
    """A coordinate outside the image, brought back as the padding mode says."""
    if padding == REFLECTION and size > 1:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        travelled = ops.pointwise("rem", absolute(place - low), 2 * span)
        place = ops.where(travelled < span, travelled, 2 * span - travelled) + low
    return place if padding == ZEROS else clip(ops.where(isnan(place), 0, place), 0, size - 1)


def in_pixels(coordinate: Node, size: int, align_corners: bool) -> Node:
    return (coordinate + 1) * ((size - 1) / 2) if align_corners else (coordinate + 1) * (size / 2) - 0.5


def _taps(coordinate: Node, size: int, mode: int, padding: int, align_corners: bool) -> list[tuple[Node, Node]]:
    """The pixels on one axis that a coordinate in [-1, 1] draws on, with their weights."""
    place = in_pixels(coordinate, size, align_corners)
    if mode == CUBIC:
        left = floor(place)
        weights = enumerate(cubic_weights(place - left), -1)
        return [(folded(left + offset, size, padding, align_corners), weight) for offset, weight in weights]
    place = folded(place, size, padding, align_corners)
    if mode == NEAREST:
        return [(ops.pointwise("round", place), ops.constant(1, place.dtype))]
    left = floor(place)
    return [(left, 1 - (place - left)), (left + 1, place - left)]


class Corner(NamedTuple):
    """One of the pixels that each point draws on. `row` is its place in `pixel_rows`, and `weights` has one an axis."""

    row: Node
    inside: Node
    weights: list[Node]

    def read(self, pixels: Node) -> Node:
        return ops.where(unsqueeze(self.inside, -1), ops.gather(pixels, self.row, 0), 0)

    @property
    def weight(self) -> Node:
        return unsqueeze(functools.reduce(operator.mul, self.weights), -1)


def pixel_rows(x: Node) -> Node:
    return ops.reshape(ops.move_axis(ops.widen(x), 1, -1), (math.prod((x.shape[0], *x.shape[2:])), x.shape[1]))


def corners(x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> Iterator[Corner]:
    """In row-major order."""
    require(mode in range(3) and padding in range(3), "unknown mode of interpolation or padding")
    batch, _, *sizes = x.shape
    coordinates = reversed(unbind(ops.widen(grid), -1))
    axes = [_taps(at, size, mode, padding, align_corners) for at, size in zip(coordinates, sizes, strict=True)]
    for corner in itertools.product(*axes):
        index = along(iota(batch, INT32 if batch * math.prod(sizes) < 2**31 else INT64), 0, grid.ndim - 1)
        inside: Node = ops.constant(True)
        for (place, _), size in zip(corner, sizes, strict=True):
            within = equal(place, clip(place, 0, size - 1))
            index, inside = index * size + ops.cast(ops.where(within, place, 0), index.dtype), inside & within
        yield Corner(index, inside, [weight for _, weight in corner])


@aten("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def grid_sample(x: Node, grid: Node, mode: int, padding: int, align_corners: bool) -> Node:
    pixels = pixel_rows(x)
    terms = [corner.read(pixels) * corner.weight for corner in corners(x, grid, mode, padding, align_corners)]
    return ops.move_axis(ops.cast(sum(terms[1:], terms[0]), x.dtype), -1, 1)
