"""Gradients of resizing and of padding with an image's own pixels."""

import functools

from devfw.ir import Node, ops
from devfw.ir.dtypes import Array
from devfw.lowering.aten.backward.taps import Readers
from devfw.lowering.aten.common import Ints, aten
from devfw.lowering.aten.joins import padded_axes, padded_positions
from devfw.lowering.aten.resizing import INTERPOLATIONS, NEAREST, filter_taps, nearest_places


def _interpolating(size: int, kind: str, *geometry: object) -> tuple[Array, Array]:
    return filter_taps(kind, size, *geometry)


def _picking(size: int, offset: float, count: int, scale: float | None) -> tuple[Array, float]:
    return nearest_places(offset, size, count, scale)[:, None], 1.0


def _padding(size: int, mode: str, before: int, after: int) -> tuple[Array, float]:
    return padded_positions(mode, size, before, after)[:, None], 1.0


_INTERPOLATING, _PICKING, _PADDING = Readers(_interpolating), Readers(_picking), Readers(_padding)


def _interpolate(kind: str, grad: Node, _sizes: Ints, shape: Ints, align_corners: bool, *scales: float | None) -> Node:
    result = ops.widen(grad)
    for axis, scale in enumerate(scales, 2):
        geometry = (kind, grad.shape[axis], scale, align_corners, result.dtype.name)
        result = _INTERPOLATING.gradient(result, axis, shape[axis], *geometry)
    return ops.cast(result, grad.dtype)


def _nearest(offset: float, grad: Node, _sizes: Ints, shape: Ints, *scales: float | None) -> Node:
    result = grad
    for axis, scale in enumerate(scales, 2):
        result = _PICKING.gradient(result, axis, shape[axis], offset, grad.shape[axis], scale)
    return ops.cast(result, grad.dtype)


def _pad(mode: str, grad: Node, x: Node, widths: Ints) -> Node:
    for axis, before, after in padded_axes(x, widths):
        if before or after:
            grad = _PADDING.gradient(grad, axis, x.shape[axis], mode, before, after)
    return ops.cast(grad, x.dtype)


for _name, _kind in INTERPOLATIONS.items():
    aten(f"{_name}_backward")(functools.partial(_interpolate, _kind))
for _name, _offset in NEAREST.items():
    aten(f"{_name}_backward")(functools.partial(_nearest, _offset))
for _rank in (1, 2, 3):
    aten(f"reflection_pad{_rank}d_backward")(functools.partial(_pad, "reflect"))
    aten(f"replication_pad{_rank}d_backward")(functools.partial(_pad, "replicate"))
