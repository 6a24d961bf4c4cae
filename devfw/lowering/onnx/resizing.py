"""Resizing, one axis after the other, by gathers whose positions and weights are tables."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from devfw import sizes as varying
from devfw.ir import Node, ops
from devfw.ir.dtypes import BOOL, FLOAT32, FLOATS, Array
from devfw.lowering.aten.common import Ints, along, clip, positions, require
from devfw.lowering.aten.views import repeat_each, take_by
from devfw.lowering.onnx.entry import Numbers, onnx

_MOST_FUSED_TAPS = 4  # Beyond this a reduction is cheaper than a sum written out.
_RADII = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2}
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


class _Axis(NamedTuple):
    """All that the tables of one axis depend on. A `scale` of 0 is that of the sizes, and no `rounding` opset 10's."""

    size: int
    count: int  # type: ignore[assignment]
    scale: float
    start: float
    end: float
    transformation: str
    radius: int
    rounding: str
    cubic_a: float
    antialias: int
    exclude_outside: int

    @property
    def factor(self) -> Any:
        return np.float32(self.scale) if self.scale else np.float32(self.count) / np.float32(self.size)


def _centers(axis: _Axis) -> Array:
    """Where each output lies in the input. It has ONNX Runtime's precision, which decides ties."""
    index, factor, last = positions(axis.count).astype(FLOAT32), axis.factor, axis.size - 1
    match axis.transformation:
        case "asymmetric":
            centers = index / factor
        case "align_corners":
            centers = index * last / max(axis.count - 1, 1)
        case "tf_half_pixel_for_nn":
            centers = (index + 0.5) / factor
        case "tf_crop_and_resize":
            share = index * (axis.end - axis.start) * last / (axis.count - 1) if axis.count > 1 else None
            centers = axis.start * last + (index + (axis.end - axis.start) * last / 2 if share is None else share)
        case "half_pixel_symmetric":
            centers = axis.size / 2 * (1 - axis.count / (factor * axis.size)) + (index + 0.5) / factor - 0.5
        case other:
            require(other in ("half_pixel", "pytorch_half_pixel"), f"unknown coordinate transformation {other!r}")
            centers = index if other != "half_pixel" and axis.count == 1 else (index + 0.5) / factor - 0.5
    return np.asarray(centers)


@functools.lru_cache(maxsize=32)
def _taps(*geometry: Any) -> tuple[Array, Array]:
    """Positions and weights, each [outputs, taps]."""
    axis = _Axis(*geometry)
    centers = _centers(axis)[:, None]
    if not axis.radius:
        rounding = axis.rounding or ("ceil" if axis.factor < 1 else "floor")
        return _ROUNDINGS[rounding](centers).astype(int).clip(0, axis.size - 1), np.ones(centers.shape)
    squeeze = min(float(axis.factor), 1) if axis.antialias else 1
    reach = math.ceil(axis.radius / squeeze)
    places = np.floor(centers).astype(int) + positions(2 * reach) - reach + 1
    distance, a = np.abs(places - centers) * squeeze, axis.cubic_a
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    weights = np.where(
        distance < axis.radius, 1 - distance if axis.radius == 1 else np.where(distance < 1, near, far), 0
    )
    inside = places.clip(0, axis.size - 1)
    weights = np.where(places == inside, weights, 0) if axis.exclude_outside else weights
    totals = weights.sum(1, keepdims=True)
    return inside, weights / np.where(totals == 0, 1, totals)


def _tap_count(*geometry: Any) -> int:
    return int(_taps(*geometry)[0].shape[1])


def _tap_table(part: int, tap: int | None, *geometry: Any) -> Array:
    table = _taps(*geometry)[part]
    return table if tap is None else table[:, tap]


def _repeats_pixels(*geometry: Any) -> bool:
    """Whether each pixel is only repeated, or kept as it is."""
    axis, (places, weights) = _Axis(*geometry), _taps(*geometry)
    wanted = positions(axis.count)[:, None] // (axis.count // axis.size)
    return bool(((places == wanted) | (weights == 0)).all())


def _is_inside(*geometry: Any) -> Array:
    centers = _centers(_Axis(*geometry))
    return np.asarray((centers >= 0) & (centers <= geometry[0] - 1))


def _resized(x: Node, dim: int, axis: _Axis) -> Node:
    if not x.size or not axis.count:
        return ops.full((*x.shape[:dim], axis.count, *x.shape[dim + 1 :]), 0, x.dtype)
    if varying.always(axis.count % axis.size, 0) and varying.apply(_repeats_pixels, *axis):
        return repeat_each(x, dim, axis.count // axis.size)
    if not axis.radius:
        return take_by(x, dim, (axis.count,), _tap_table, 0, 0, *axis)

    def term(tap: int | None, shape: Ints) -> Node:
        weights = ops.table((*shape, *(1,) * (x.ndim - dim - 1)), x.dtype, _tap_table, 1, tap, *axis)
        return take_by(x, dim, shape, _tap_table, 0, tap, *axis) * weights

    if (taps := varying.apply(_tap_count, *axis)) > _MOST_FUSED_TAPS:
        return ops.reduce(term(None, (axis.count, taps)), "sum", [dim + 1])
    return functools.reduce(Node.__add__, (term(tap, (axis.count,)) for tap in range(taps)))


def _floor_of_product(size: int, scale: float) -> int:
    return int(np.float32(size) * np.float32(scale))


def _scaled(size: int, scale: float) -> int:
    """A whole multiple stays a plain product, which a size that varies can be divided out of again."""
    require(0 < scale < math.inf, "a scale must be positive")
    is_whole = not varying.varies(scale) and scale == int(scale)
    return size * int(scale) if is_whole else varying.apply(_floor_of_product, size, scale)


@onnx("Resize")
def resize(
    x: Node,
    roi: Numbers | None = None,
    scales: Numbers | None = None,
    sizes: Numbers | None = None,
    *,
    axes: Ints = (),
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Node:
    dims = [axis % x.ndim for axis in axes or range(x.ndim)]
    if not sizes:
        sizes = [_scaled(x.shape[dim], scale) for dim, scale in zip(dims, scales or (), strict=True)]
    elif keep_aspect_ratio_policy == "stretch":
        scales = [0.0] * len(dims)
    else:
        choose = {"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy]
        scales = [choose(count / x.shape[dim] for dim, count in zip(dims, sizes, strict=True))] * len(dims)
        sizes = [math.floor(scales[0] * x.shape[dim] + 0.5) for dim in dims]
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    bounds = roi if crops and roi else [0.0] * len(dims) + [1.0] * len(dims)
    style = (coordinate_transformation_mode, _RADII[mode], nearest_mode, cubic_coeff_a, antialias, exclude_outside)
    result = x if mode == "nearest" else ops.widen(x) if x.dtype in FLOATS else ops.cast(x, FLOAT32)
    inside = ops.constant(True)
    for index, (dim, count, scale) in reversed(list(enumerate(zip(dims, sizes, scales or (), strict=True)))):
        axis = _Axis(x.shape[dim], count, scale, *bounds[index :: len(dims)], *style)  # type: ignore[call-arg]
        if crops or not (varying.always(count, axis.size) and scale in (0, 1)):
            result = _resized(result, dim, axis)
        if crops:
            inside = inside & along(ops.table((count,), BOOL, _is_inside, *axis), dim, x.ndim)
    if result.dtype != x.dtype and x.dtype not in FLOATS:
        result = ops.pointwise("round", clip(result, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max))
    return ops.cast(ops.where(inside, result, extrapolation_value) if crops else result, x.dtype)


@onnx("Upsample")
def upsample(x: Node, scales: Numbers, *, mode: str = "nearest") -> Node:
    """Also the `Resize` of opset 10."""
    return resize(x, None, scales, mode=mode, nearest_mode="", coordinate_transformation_mode="asymmetric")
