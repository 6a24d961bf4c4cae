"""Convolutions, and the unfolding of images into columns. The IR's images are channels-last."""

import math

from devfw.ir import Node, ops
from devfw.ir.node import Shape
from devfw.lowering.aten.common import Ints, aten, iota, per_axis, replaced, require
from devfw.lowering.aten.scatters import put_rows
from devfw.lowering.aten.views import flatten, squeeze, unsqueeze, windows


def _pad_end(x: Node, axis: int, count: int) -> Node:
    return ops.pad(x, [(0, count if other == axis else 0) for other in range(x.ndim)])


def _split_phases(weight: Node, axis: int, stride: int, dilation: int) -> Node:
    """One axis of a transposed filter as two: its taps, last first, and the output phase that they feed."""
    if dilation > 1:
        reach = (weight.shape[axis] - 1) * dilation + 1
        spaced = flatten(_pad_end(unsqueeze(weight, axis + 1), axis + 1, dilation - 1), axis, axis + 1)
        weight = ops.narrow(spaced, axis, 0, reach)
    weight = _pad_end(weight, axis, -weight.shape[axis] % stride)
    return ops.flip(ops.reshape(weight, replaced(weight.shape, axis, weight.shape[axis] // stride, stride)), axis)


def _transposed(
    image: Node, weight: Node, stride: Shape, padding: Shape, dilation: Shape, extra: Shape, groups: int
) -> Node:
    """One plain convolution gives every phase of the output as further channels, which a view then interleaves."""
    rank, outputs = len(stride), weight.shape[1]
    filters = ops.reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    gaps = [gap if step == 1 else 1 for step, gap in zip(stride, dilation, strict=True)]
    pairs, crops = [], []
    for axis, step in enumerate(stride):
        filters = _split_phases(filters, 3 + 2 * axis, step, dilation[axis] // gaps[axis])
        overlap, size = (filters.shape[3 + 2 * axis] - 1) * gaps[axis], image.shape[1 + axis]
        length = (size - 1) * step - 2 * padding[axis] + dilation[axis] * (weight.shape[2 + axis] - 1) + extra[axis] + 1
        skipped = min(padding[axis] // step, overlap)
        pairs.append((overlap - skipped, max((padding[axis] + length - 1) // step - (size - 1), 0)))
        crops.append((padding[axis] - skipped * step, length))
    taps, phases = range(3, 3 + 2 * rank, 2), range(4, 4 + 2 * rank, 2)
    filters = flatten(ops.permute(filters, (0, *phases, 2, *taps, 1)), 0, rank + 1)
    result = ops.conv(image, filters, (1,) * rank, pairs, gaps, groups)
    blocks = ops.reshape(result, (*result.shape[:-1], groups, *stride, outputs))
    interleaved = [axis for spatial in range(1, rank + 1) for axis in (spatial, spatial + rank + 1)]
    sizes = [size * step for size, step in zip(result.shape[1:-1], stride, strict=True)]
    result = ops.permute(blocks, (0, *interleaved, rank + 1, 2 * rank + 2))
    result = ops.reshape(result, (image.shape[0], *sizes, groups * outputs))
    for axis, (start, length) in enumerate(crops, 1):
        result = ops.narrow(result, axis, start, length)
    return result


def _pairs(padding: Ints | str, window: Shape, dilation: Shape) -> list[tuple[int, int]]:
    if not isinstance(padding, str):
        return [(width, width) for width in per_axis(padding, len(window))]
    require(padding in ("same", "valid"), f"unknown padding {padding!r}")
    totals = [gap * (extent - 1) if padding == "same" else 0 for extent, gap in zip(window, dilation, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


@aten("convolution", "_convolution")
def convolution(
    x: Node,
    weight: Node,
    bias: Node | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *_: object,
) -> Node:
    rank, batched = weight.ndim - 2, x.ndim == weight.ndim
    image = ops.move_axis(x if batched else unsqueeze(x, 0), 1, -1)
    weight = ops.cast(weight, x.dtype)
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    pairs = _pairs(padding, weight.shape[2:], dilation)
    if transposed:
        widths = tuple(before for before, _ in pairs)
        result = _transposed(image, weight, stride, widths, dilation, per_axis(output_padding, rank), groups)
    else:
        result = ops.conv(image, ops.move_axis(weight, 1, -1), stride, pairs, dilation, groups)
    result = result if bias is None else result + ops.cast(bias, result.dtype)
    result = ops.move_axis(ops.cast(result, x.dtype), -1, 1)
    return result if batched else squeeze(result, 0)


@aten("conv1d", "conv2d", "conv3d", "conv1d.padding", "conv2d.padding", "conv3d.padding")
def conv(
    x: Node, weight: Node, bias: Node | None, stride: Ints, padding: Ints | str, dilation: Ints, groups: int
) -> Node:
    return convolution(x, weight, bias, stride, padding, dilation, False, (0,), groups)


@aten("conv_transpose1d", "conv_transpose2d.input", "conv_transpose3d.input")
def conv_transpose(
    x: Node, weight: Node, bias: Node | None, stride: Ints, padding: Ints, extra: Ints, groups: int, dilation: Ints
) -> Node:
    return convolution(x, weight, bias, stride, padding, dilation, True, extra, groups)


@aten("im2col")
def im2col(x: Node, window: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Node:
    window, dilation, padding, stride = (per_axis(values, 2) for values in (window, dilation, padding, stride))
    patches = ops.pad(flatten(x, 0, -3), [(0, 0), *((width, width) for width in padding)])
    for axis in (1, 0):
        patches = windows(patches, 1 + axis, window[axis], stride[axis], dilation[axis])
    shape = (*x.shape[:-3], x.shape[-3] * math.prod(window), patches.shape[1] * patches.shape[3])
    return ops.reshape(ops.permute(patches, (0, 2, 4, 1, 3)), shape)


@aten("col2im")
def col2im(x: Node, size: Ints, window: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Node:
    """Adds each element to the pixel from which `im2col` would have read it."""
    size, window, padding = (per_axis(values, 2) for values in (size, window, padding))
    padded = [extent + 2 * width for extent, width in zip(size, padding, strict=True)]
    pixels = im2col(ops.reshape(iota(math.prod(padded)), (1, *padded)), window, dilation, (0,), stride)
    planes = (*x.shape[:-2], x.shape[-2] // math.prod(window))
    canvas = ops.full((*planes, math.prod(padded)), 0, x.dtype)
    image = put_rows(canvas, len(planes), pixels, ops.reshape(x, (*planes, *pixels.shape)), "add")
    image = ops.reshape(image, (*planes, *padded))
    return ops.narrow(ops.narrow(image, -2, padding[0], size[0]), -1, padding[1], size[1])
