"""Operators of detectors: non-maximum suppression, and reading images at positions that come from data."""

import math
from typing import Any

from devfw.ir import Node, ops
from devfw.ir.dtypes import BOOL, FLOAT32, INT32, INT64
from devfw.lowering.aten.arithmetic import ceil
from devfw.lowering.aten.common import along, clip, equal, floor, iota, require, select
from devfw.lowering.aten.counted import coordinates
from devfw.lowering.aten.sampling import grid_sample
from devfw.lowering.aten.views import flatten, unbind, unsqueeze
from devfw.lowering.deferred import ITEM
from devfw.lowering.onnx.entry import call, onnx, written
from devfw.lowering.onnx.windows import Sliding
from devfw.lowering.table import lowers
from devfw.program import Argument, Ref
from devfw.program.builder import Builder

Taps = list[tuple[Node, Node]]

_MODES = {"linear": 0, "bilinear": 0, "nearest": 1, "cubic": 2, "bicubic": 2}
_PADDINGS = {"zeros": 0, "border": 1, "reflection": 2}


@lowers("devfw.scores_above")
def scores_above(scores: Node, threshold: Node | None) -> Node:
    return flatten(ops.full(scores.shape, True, BOOL) if threshold is None else scores > ops.reshape(threshold, ()))


@lowers("devfw.candidates")
def candidates(boxes: Node, scores: Node, places: Node, is_centered: int, threshold: Node | None) -> list[Node]:
    """The corners and the class of the boxes at these flat places of the scores, their scores, and the threshold."""
    require(boxes.shape == (scores.shape[0], scores.shape[2], 4), f"the boxes {boxes} do not fit the scores {scores}")
    places, (_, classes, count) = ops.cast(flatten(places), INT32), scores.shape
    group = places / max(count, 1)
    picked = ops.gather(flatten(boxes, 0, 1), places - (group - group / max(classes, 1)) * count, 0)
    a, b = ops.narrow(picked, 1, 0, 2), ops.narrow(picked, 1, 2, 2)
    corners = [a - b / 2, a + b / 2] if is_centered else [ops.minimum(a, b), ops.maximum(a, b)]
    limit = ops.constant(0, boxes.dtype) if threshold is None else ops.reshape(threshold, ())
    classed = ops.concat([*corners, along(ops.cast(group, boxes.dtype), 0, 2)], 1)
    return [classed, ops.gather(flatten(scores), places, 0), limit]


@lowers("devfw.best_of_each_class")
def best_of_each_class(scores: Node, places: Node, kept: Node, most: Node | None) -> list[Node]:
    """The coordinates of the kept boxes by image, class and score, and whether each is in its class's best `most`."""
    places = ops.gather(flatten(places), kept, 0)
    places = ops.gather(places, ops.argsort(places / max(scores.shape[2], 1), 0), 0)
    group, index = places / max(scores.shape[2], 1), iota(places.size, INT64)
    starts = ops.where(equal(group, ops.gather(group, ops.maximum(index - 1, 0), 0)), 0, index)
    rank = index - ops.scan(starts, "max", 0)
    return [coordinates(places, scores), rank < (0 if most is None else ops.reshape(most, ()))]


@written("NonMaxSuppression")
def suppress(
    builder: Builder,
    boxes: Argument,
    scores: Argument,
    most: Argument = None,
    overlap: Argument = None,
    least_score: Argument = None,
    *,
    center_point_box: int = 0,
) -> list[Ref]:
    places = builder.call("aten.nonzero.default", builder.call("devfw.scores_above", scores, least_score))
    found = builder.call_for(3, "devfw.candidates", boxes, scores, places, center_point_box, overlap)
    kept = builder.call("torchvision.nms.default", *found)
    return [
        call(builder, "Compress", *builder.call_for(2, "devfw.best_of_each_class", scores, places, kept, most), axis=0)
    ]


@onnx("GridSample", "com.microsoft.GridSample")
def sample(x: Node, grid: Node, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0) -> Node:
    grid = ops.cast(grid, ops.widen(x).dtype)
    return grid_sample(x, grid, _MODES[mode], _PADDINGS[padding_mode], bool(align_corners))


def _neighbours(place: Node, size: int) -> Taps:
    """The two pixels around a place on one axis, with their weights. One outside the image has none."""
    low = floor(place)
    pairs = (low, 1 - (place - low)), (low + 1, place - low)
    inside = [(at >= 0) & (at < size) for at, _ in pairs]
    return [
        (ops.cast(ops.where(is_inside, at, 0), INT32), ops.where(is_inside, weight, 0))
        for (at, weight), is_inside in zip(pairs, inside, strict=True)
    ]


def _bilinear_terms(x: Node, images: Node, rows: Taps, columns: Taps) -> list[Node]:
    """What each of four corners adds to samples of five axes, the first of which goes with `images`. Channels last."""
    pixels = ops.reshape(ops.move_axis(x, 1, -1), (-1, x.shape[1]))
    first_row = along(images, 0, 5) * x.shape[2]
    return [
        ops.gather(pixels, (first_row + row) * x.shape[3] + column, 0) * unsqueeze(down * across, -1)
        for row, down in rows
        for column, across in columns
    ]


def _regions(rois: Node, scale: float, mode: str) -> list[tuple[Node, Node]]:
    """The start and the extent of each region, down and then across."""
    left, top, right, bottom = unbind(ops.cast(rois, FLOAT32) * scale - (0.5 if mode == "half_pixel" else 0), 1)
    extents = [bottom - top, right - left]
    return [(at, n if mode == "half_pixel" else ops.maximum(n, 1)) for at, n in zip((top, left), extents, strict=True)]


@lowers("devfw.most_samples")
def most_samples(rois: Node, scale: float, mode: str, bins: tuple[int, int]) -> Node:
    counts = [ceil(extent / count) for (_, extent), count in zip(_regions(rois, scale, mode), bins, strict=True)]
    return ops.cast(ops.reduce(ops.pad(ops.concat(counts, 0), [(0, 1)], 1), "max", [0]), INT32)


@lowers("devfw.aligned_regions")
def aligned_regions(
    x: Node, rois: Node, images: Node, scale: float, mode: str, bins: Any, ratio: int, samples: int, is_max: bool
) -> Node:
    """Each bin has room for `samples` squared points. With no `ratio`, a region uses as many as it has pixels."""
    taps, used = [], []
    for axis, ((start, extent), count) in enumerate(zip(_regions(rois, scale, mode), bins, strict=True)):
        size, step = x.shape[2 + axis], along(extent / count, 0, 5)
        points = ops.full(step.shape, ratio, FLOAT32) if ratio > 0 else ceil(step)
        point = along(iota(samples, FLOAT32), 3 + axis, 5)
        place = along(start, 0, 5) + along(iota(count, FLOAT32), 1 + axis, 5) * step + (point + 0.5) * step / points
        is_inside = (point < points) & (place >= -1) & (place <= size)
        taps.append(_neighbours(ops.where(is_inside, clip(place, 0, size - 1), -1), size))
        used.append((point < points, points))
    terms = _bilinear_terms(ops.cast(x, FLOAT32), ops.cast(images, INT32), *taps)
    if is_max:
        best = ops.maximum(ops.maximum(*terms[:2]), ops.maximum(*terms[2:]))
        result = ops.reduce(ops.where(unsqueeze(used[0][0] & used[1][0], -1), best, -math.inf), "max", [3, 4])
        result = ops.where(equal(result, -math.inf), 0, result)
    else:
        result = ops.reduce(sum(terms[1:], terms[0]), "sum", [3, 4]) / ops.maximum(
            select(used[0][1] * used[1][1], 4, 0), 1
        )
    return ops.cast(ops.move_axis(result, -1, 1), x.dtype)


@written("RoiAlign")
def roi_align(
    builder: Builder,
    x: Argument,
    rois: Argument,
    images: Argument,
    *,
    opset: int,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "",
) -> list[Ref]:
    transformation = coordinate_transformation_mode or ("half_pixel" if opset >= 16 else "output_half_pixel")
    style = spatial_scale, transformation, (output_height, output_width)
    samples = (
        sampling_ratio if sampling_ratio > 0 else builder.call(ITEM, builder.call("devfw.most_samples", rois, *style))
    )
    return [builder.call("devfw.aligned_regions", x, rois, images, *style, sampling_ratio, samples, mode == "max")]


@onnx("DeformConv", also=Sliding)
def deform_conv(
    x: Node,
    weight: Node,
    offsets: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    **attributes: Any,
) -> Node:
    """Samples a column for each output pixel, and multiplies by the filters."""
    require(x.ndim == 4, "only images of two dimensions can be deformed")
    sliding, (batch, _, *counts) = Sliding(**attributes).over(weight.shape[2:]), offsets.shape
    moves = ops.reshape(ops.widen(offsets), (batch * offset_group, *sliding.kernel_shape, 2, *counts))
    taps = []
    for axis, size in enumerate(x.shape[2:]):
        reach = along(iota(sliding.kernel_shape[axis], moves.dtype), 1 + axis, 5) * sliding.dilations[axis]
        starts = along(iota(counts[axis], moves.dtype), 3 + axis, 5) * sliding.strides[axis] - sliding.pads[axis]
        taps.append(_neighbours(starts + reach + select(moves, 3, axis), size))
    planes = ops.reshape(ops.widen(x), (batch * offset_group, -1, *x.shape[2:]))
    terms = _bilinear_terms(planes, iota(planes.shape[0]), *taps)
    columns = ops.move_axis(sum(terms[1:], terms[0]), -1, 1)
    if mask is not None:
        columns = columns * ops.reshape(ops.widen(mask), (planes.shape[0], 1, *columns.shape[2:]))
    filters = ops.reshape(ops.widen(weight), (group, weight.shape[0] // group, -1))
    result = ops.matmul(filters, ops.reshape(columns, (batch, group, -1, math.prod(counts))))
    result = ops.reshape(result, (batch, weight.shape[0], *counts))
    return ops.cast(result if bias is None else result + along(ops.widen(bias), 1, 4), x.dtype)
