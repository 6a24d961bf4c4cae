"""Resizing images, one axis after the other, by gathers with constant positions and weights."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32, FLOATS, Array, DType
from devfw.lowering.aten.common import Ints, along, aten, clip, positions
from devfw.lowering.aten.promotion import floating, for_arithmetic
from devfw.lowering.aten.views import repeat_each, take

Values = TypeVar("Values", Node, Array)
# From (input size, output size, step between outputs, align_corners): positions and weights, each [outputs, taps].
Filter = Callable[[int, int, Any, bool], tuple[Array, Array]]


def cubic_weights(fraction: Values, a: float = -0.75) -> list[Values]:
    """Keys's cubic kernel at the four pixels around a point that lies `fraction` past the second."""
    return [
        _cubic_far(fraction + 1, a),
        _cubic_near(fraction, a),
        _cubic_near(1 - fraction, a),
        _cubic_far(2 - fraction, a),
    ]


def _cubic_near(distance: Values, a: float) -> Values:
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _cubic_far(distance: Values, a: float) -> Values:
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _step(size: int, count: int, scale: float | None, align_corners: bool, dtype: DType) -> Any:
    """The distance between two outputs, in input pixels. It has torch's precision, which decides ties."""
    number = dtype.type
    if align_corners:
        return number(size - 1) / number(count - 1) if count > 1 else number(0)
    return number(1 / scale) if scale else number(size) / number(count)


def _centers(count: int, step: Any, align_corners: bool) -> Array:
    index = positions(count).astype(step.dtype)
    centers: Array = step * index if align_corners else step * (index + 0.5) - 0.5
    return centers


def _linear(size: int, count: int, step: Any, align_corners: bool) -> tuple[Array, Array]:
    if size == count:
        return positions(size)[:, None], np.ones((size, 1))
    centers = np.maximum(_centers(count, step, align_corners), 0)
    left = np.minimum(np.floor(centers), size - 1)
    fraction = np.clip(centers - left, 0, 1)
    return left.astype(int)[:, None] + positions(2), np.stack([1 - fraction, fraction], 1)


def _cubic(size: int, count: int, step: Any, align_corners: bool) -> tuple[Array, Array]:
    centers = _centers(count, step, align_corners)
    left = np.minimum(np.floor(centers), size - 1)
    return left.astype(int)[:, None] + positions(4) - 1, np.stack(cubic_weights(np.clip(centers - left, 0, 1)), 1)


def _antialiased(radius: int, size: int, count: int, step: Any, _align_corners: bool) -> tuple[Array, Array]:
    """The linear (radius 1) or cubic (radius 2) kernel, stretched to cover every input pixel when shrinking."""
    if size == count:
        return _linear(size, count, step, False)
    stretch = max(float(step), 1)
    centers = float(step) * (positions(count)[:, None] + 0.5)
    first = np.maximum((centers - radius * stretch + 0.5).astype(int), 0)
    places = first + positions(min(2 * int(np.ceil(radius * stretch)) + 1, size))
    distance = np.abs(places - centers + 0.5) / stretch
    near, far = (1 - distance, 0) if radius == 1 else (_cubic_near(distance, -0.5), _cubic_far(distance, -0.5))
    weights = np.where((places < size) & (distance < radius), np.where(distance < 1, near, far), 0)
    totals = weights.sum(1, keepdims=True)
    return places, weights / np.where(totals == 0, 1, totals)


_MOST_FUSED_TAPS = 4  # Beyond this a reduction is cheaper than a sum written out.


def _blend(x: Node, axis: int, places: Array, weights: Array) -> Node:
    places = np.clip(places, 0, x.shape[axis] - 1)
    if places.shape[1] > _MOST_FUSED_TAPS:
        factors = ops.constant(weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1)), x.dtype)
        return ops.reduce(take(x, axis, places) * factors, "sum", [axis + 1])
    terms = [
        take(x, axis, tap) * along(ops.constant(weight, x.dtype), axis, x.ndim)
        for tap, weight in zip(places.T, weights.T, strict=True)
    ]
    return sum(terms[1:], terms[0])


def _interpolate(taps: Filter, x: Node, sizes: Ints, align_corners: bool, *scales: float | None) -> Node:
    result = for_arithmetic(x, floating(x.dtype))
    for axis in reversed(range(2, x.ndim)):
        size, count = x.shape[axis], sizes[axis - 2]
        step = _step(size, count, scales[axis - 2] if scales else None, align_corners, result.dtype)
        if size != count or step != 1:
            result = _blend(result, axis, *taps(size, count, step, align_corners))
            if x.dtype not in FLOATS:  # torch stores each pass in the image's type, which clips a cubic's overshoot.
                result = ops.pointwise("floor", clip(result, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) + 0.5)
    return ops.cast(result, x.dtype)


def _nearest(offset: float, x: Node, sizes: Ints, *scales: float | None) -> Node:
    for axis, count in enumerate(sizes, 2):
        size = x.shape[axis]
        step = _step(size, count, scales[axis - 2] if scales else None, False, FLOAT32)
        places = np.minimum(((positions(count).astype(FLOAT32) + offset) * step).astype(int), size - 1)
        whole = count % size == 0 and np.array_equal(places, positions(count) // (count // size))
        x = repeat_each(x, axis, count // size) if whole else take(x, axis, places)
    return x


def _by_size_or_scale(resize: Callable[..., Node], x: Node, sizes: Ints | None, *rest: Any) -> Node:
    """The `vec` overloads, whose last argument lists the scales."""
    *flags, scales = rest
    sizes = sizes or [int(size * scale) for size, scale in zip(x.shape[2:], scales, strict=True)]
    return resize(x, sizes, *flags, *(scales or ()))


_RESIZERS: dict[str, Callable[..., Node]] = {
    **{f"upsample_nearest{rank}d": functools.partial(_nearest, 0.0) for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": functools.partial(_nearest, 0.5) for rank in (1, 2, 3)},
    "upsample_linear1d": functools.partial(_interpolate, _linear),
    "upsample_bilinear2d": functools.partial(_interpolate, _linear),
    "upsample_trilinear3d": functools.partial(_interpolate, _linear),
    "upsample_bicubic2d": functools.partial(_interpolate, _cubic),
    "_upsample_bilinear2d_aa": functools.partial(_interpolate, functools.partial(_antialiased, 1)),
    "_upsample_bicubic2d_aa": functools.partial(_interpolate, functools.partial(_antialiased, 2)),
}
for _name, _resize in _RESIZERS.items():
    aten(_name)(_resize)
    aten(f"{_name}.vec")(functools.partial(_by_size_or_scale, _resize))
