"""Resizing images, one axis after the other, by gathers whose positions and weights are tables."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32, FLOATS, Array, DType
from devfw.lowering.aten.common import Ints, aten, clip, positions
from devfw.lowering.aten.promotion import floating, for_arithmetic
from devfw.lowering.aten.views import repeat_each, take_by
from devfw.sizes import always, apply, varies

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


_FILTERS: dict[str, Filter] = {
    "linear": _linear,
    "cubic": _cubic,
    "smooth linear": functools.partial(_antialiased, 1),
    "smooth cubic": functools.partial(_antialiased, 2),
}
MOST_FUSED_TAPS = 4  # Beyond this a reduction is cheaper than a sum written out.


@functools.lru_cache(maxsize=32)
def filter_taps(
    kind: str, size: int, count: int, scale: float | None, align_corners: bool, dtype: str
) -> tuple[Array, Array]:
    step = _step(size, count, scale, align_corners, np.dtype(dtype))
    places, weights = _FILTERS[kind](size, count, step, align_corners)
    return np.clip(places, 0, size - 1), weights


def _tap_count(*geometry: Any) -> int:
    return int(filter_taps(*geometry)[0].shape[1])


def _tap_table(part: int, tap: int | None, *geometry: Any) -> Array:
    """The places or the weights, of one tap or of all."""
    table = filter_taps(*geometry)[part]
    return table if tap is None else table[:, tap]


def _blend(x: Node, axis: int, kind: str, count: int, scale: float | None, align_corners: bool) -> Node:
    geometry = (kind, x.shape[axis], count, scale, align_corners, x.dtype.name)

    def term(tap: int | None, shape: Ints) -> Node:
        weights = ops.table((*shape, *(1,) * (x.ndim - axis - 1)), x.dtype, _tap_table, 1, tap, *geometry)
        return take_by(x, axis, shape, _tap_table, 0, tap, *geometry) * weights

    if (taps := apply(_tap_count, *geometry)) > MOST_FUSED_TAPS:
        return ops.reduce(term(None, (count, taps)), "sum", [axis + 1])
    terms = [term(tap, (count,)) for tap in range(taps)]
    return sum(terms[1:], terms[0])


def _keeps_pixels(size: int, count: int, scale: float | None, align_corners: bool, dtype: str) -> bool:
    return bool(size == count and _step(size, count, scale, align_corners, np.dtype(dtype)) == 1)


def _interpolate(kind: str, x: Node, sizes: Ints, align_corners: bool, *scales: float | None) -> Node:
    result = for_arithmetic(x, floating(x.dtype))
    for axis in reversed(range(2, x.ndim)):
        count, scale = sizes[axis - 2], scales[axis - 2] if scales else None
        if not apply(_keeps_pixels, x.shape[axis], count, scale, align_corners, result.dtype.name):
            result = _blend(result, axis, kind, count, scale, align_corners)
            if x.dtype not in FLOATS:  # torch stores each pass in the image's type, which clips a cubic's overshoot.
                result = ops.pointwise("floor", clip(result, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) + 0.5)
    return ops.cast(result, x.dtype)


def nearest_places(offset: float, size: int, count: int, scale: float | None) -> Array:
    step = _step(size, count, scale, False, FLOAT32)
    places: Array = ((positions(count).astype(FLOAT32) + offset) * step).astype(int)
    return places.clip(max=size - 1)


def _repeats_pixels(offset: float, size: int, count: int, scale: float | None) -> bool:
    return np.array_equal(nearest_places(offset, size, count, scale), positions(count) // (count // size))


def _nearest(offset: float, x: Node, sizes: Ints, *scales: float | None) -> Node:
    for axis, count in enumerate(sizes, 2):
        size = x.shape[axis]
        geometry = (offset, size, count, scales[axis - 2] if scales else None)
        whole = always(count % size, 0) and apply(_repeats_pixels, *geometry)
        x = repeat_each(x, axis, count // size) if whole else take_by(x, axis, (count,), nearest_places, *geometry)
    return x


def _scaled(size: int, scale: float) -> int:
    """A whole multiple stays a plain product, which a size that varies can be divided out of again."""
    return size * int(scale) if not varies(scale) and scale == int(scale) else math.trunc(size * scale)


def _by_size_or_scale(resize: Callable[..., Node], x: Node, sizes: Ints | None, *rest: Any) -> Node:
    """The `vec` overloads, whose last argument lists the scales."""
    *flags, scales = rest
    sizes = sizes or [_scaled(size, scale) for size, scale in zip(x.shape[2:], scales, strict=True)]
    return resize(x, sizes, *flags, *(scales or ()))


NEAREST = {  # With the point of an output pixel that picks its source.
    **{f"upsample_nearest{rank}d": 0.0 for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": 0.5 for rank in (1, 2, 3)},
}
INTERPOLATIONS = {
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
    "_upsample_bilinear2d_aa": "smooth linear",
    "_upsample_bicubic2d_aa": "smooth cubic",
}
_RESIZERS: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(_nearest, offset) for name, offset in NEAREST.items()},
    **{name: functools.partial(_interpolate, kind) for name, kind in INTERPOLATIONS.items()},
}
for _name, _resize in _RESIZERS.items():
    aten(_name)(_resize)
    aten(f"{_name}.vec")(functools.partial(_by_size_or_scale, _resize))
