"""Convolution and pooling."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import INT32, INT64, Array
from devfw.lowering.aten.common import Ints, absolute, along, iota, positions, require
from devfw.lowering.aten.convolution import convolution
from devfw.lowering.aten.scatters import put_rows
from devfw.lowering.aten.views import flatten, windows
from devfw.lowering.onnx.arithmetic import ACTIVATIONS
from devfw.lowering.onnx.entry import MICROSOFT, Numbers, onnx

Pairs = list[tuple[int, int]]


@dataclass(frozen=True)
class Sliding:
    """The attributes that every operator with a window has."""

    kernel_shape: Ints = ()
    strides: Ints = ()
    dilations: Ints = ()
    pads: Ints = ()
    auto_pad: str = "NOTSET"

    def over(self, window: Ints) -> "Sliding":
        """With the defaults filled in."""
        require(self.auto_pad in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"), f"unknown {self.auto_pad=}")
        ones = (1,) * len(window)
        pads = self.pads if self.pads and self.auto_pad != "VALID" else (0, 0) * len(window)
        return Sliding(window, self.strides or ones, self.dilations or ones, pads, self.auto_pad)

    @property
    def reaches(self) -> list[int]:
        return [gap * (extent - 1) + 1 for extent, gap in zip(self.kernel_shape, self.dilations, strict=True)]

    @property
    def keeps_size(self) -> bool:
        return self.auto_pad.startswith("SAME")

    def halves(self, total: int) -> tuple[int, int]:
        return (total // 2, total - total // 2) if self.auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)

    def pairs(self, sizes: Ints) -> Pairs:
        if not self.keeps_size:
            return list(zip(self.pads[: len(sizes)], self.pads[len(sizes) :], strict=True))
        triples = zip(sizes, self.strides, self.reaches, strict=True)
        return [self.halves(max(reach - 1 - (size - 1) % step, 0)) for size, step, reach in triples]

    def pairs_to_ceiling(self, sizes: Ints, ceil_mode: int) -> Pairs:
        """`ceil_mode` adds a last, partial window, provided that it does not start in the padding after the image."""
        pairs = []
        for (before, after), size, step, reach in zip(
            self.pairs(sizes), sizes, self.strides, self.reaches, strict=True
        ):
            if ceil_mode and not self.keeps_size:
                last_start = -((reach - size - before - after) // step) * step
                last_start -= step if last_start >= size + before else 0
                after = max(last_start + reach - size - before, 0)
            pairs.append((before, after))
        return pairs


def convolved(x: Node, weight: Node, group: int, sliding: Sliding) -> Node:
    """Channels-last, and in the widened type."""
    sliding = sliding.over(weight.shape[2:])
    image, filters = ops.move_axis(x, 1, -1), ops.move_axis(weight, 1, -1)
    return ops.conv(image, filters, sliding.strides, sliding.pairs(x.shape[2:]), sliding.dilations, group)


@onnx("Conv", MICROSOFT + "FusedConv", also=Sliding)
def conv(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    skip: Node | None = None,
    *,
    group: int = 1,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    **sliding: Any,
) -> Node:
    result = convolved(x, weight, group, Sliding(**sliding))
    result = result if bias is None else result + ops.widen(bias)
    result = result if skip is None else result + ops.widen(ops.move_axis(skip, 1, -1))
    result = ACTIVATIONS[activation](result, *activation_params) if activation else result
    return ops.move_axis(ops.cast(result, x.dtype), -1, 1)


@onnx("CausalConvWithState")
def causal_conv(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    past: Node | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Node]:
    kept = (weight.shape[2] - 1) * dilation
    joined = ops.pad(x, [(0, 0), (0, 0), (kept, 0)]) if past is None else ops.concat([past, x], 2)
    style = {"none": "", "silu": "Swish", "swish": "Swish"}[activation]
    result = conv(joined, weight, bias, group=x.shape[1], activation=style, dilations=[dilation]) if x.size else x
    return [result, ops.narrow(joined, 2, x.shape[2], kept)]


@onnx("ConvTranspose", also=Sliding)
def conv_transpose(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    *,
    group: int = 1,
    output_padding: Ints = (),
    output_shape: Ints = (),
    **attributes: Any,
) -> Node:
    sliding, sizes = Sliding(**attributes).over(weight.shape[2:]), x.shape[2:]
    befores, extras = [], []
    for axis, (size, step, reach) in enumerate(zip(sizes, sliding.strides, sliding.reaches, strict=True)):
        extra = output_padding[axis] if output_padding else 0
        before, after = sliding.pads[axis :: len(sizes)]
        if output_shape or sliding.keeps_size:
            wanted = output_shape[axis - len(sizes)] if output_shape else size * step
            total = (size - 1) * step + reach + extra - wanted
            before, after = sliding.halves(total) if total > 0 else (0, total)
        befores.append(before)
        extras.append(extra + before - after)
    return convolution(x, weight, bias, sliding.strides, befores, sliding.dilations, True, extras, group)


def _pooled(x: Node, kind: str, sliding: Sliding, ceil_mode: int) -> Node:
    sliding = sliding.over(sliding.kernel_shape)
    pairs = sliding.pairs_to_ceiling(x.shape[2:], ceil_mode)
    pooled = ops.pool(ops.move_axis(x, 1, -1), kind, sliding.kernel_shape, sliding.strides, pairs, sliding.dilations)
    return ops.move_axis(pooled, -1, 1)


@onnx("MaxPool", also=Sliding)
def max_pool(x: Node, *, outputs: int = 1, ceil_mode: int = 0, storage_order: int = 0, **sliding: Any) -> list[Node]:
    values = ops.cast(_pooled(x, "max", Sliding(**sliding), ceil_mode), x.dtype)
    if outputs == 1:
        return [values]
    places, sizes = _pooled(x, "argmax", Sliding(**sliding), ceil_mode), x.shape[2:]
    if storage_order:
        column_major = ops.permute(ops.reshape(iota(math.prod(sizes), INT64), sizes[::-1]), range(len(sizes))[::-1])
        places = ops.gather(flatten(column_major), places, 0)
    planes = ops.reshape(iota(math.prod(x.shape[:2]), INT64), (*x.shape[:2], *(1,) * len(sizes)))
    return [values, planes * math.prod(sizes) + places]


def _taps_within(count: int, step: int, extent: int, gap: int, low: int, high: int) -> Array:
    """For each window, how many of its taps lie in [low, high) of the padded axis."""
    starts = positions(count) * step
    first, last = (np.clip(-((starts - bound) // gap), 0, extent) for bound in (low, high))
    return np.asarray(np.maximum(last - first, 1))


@onnx("AveragePool", also=Sliding)
def average_pool(x: Node, *, ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any) -> Node:
    sliding = Sliding(**attributes).over(attributes["kernel_shape"])
    sums = _pooled(x, "sum", sliding, ceil_mode)
    counts: Node | int = 1
    # Where `ceil_mode` hangs a window over the padding, torch and ONNX Runtime do not count that part, and ONNX's
    # reference does. Only dilated windows, which torch lacks, follow the reference.
    counts_overhang = count_include_pad and max(sliding.dilations) > 1
    for axis, (before, after) in enumerate(sliding.pairs(x.shape[2:])):
        count, size, extent = sums.shape[2 + axis], x.shape[2 + axis], sliding.kernel_shape[axis]
        if counts_overhang or (not ceil_mode and (count_include_pad or before == after == 0)):
            counts = counts * extent
        else:
            counted = (0, before + size + after) if count_include_pad else (before, before + size)
            geometry = (count, sliding.strides[axis], extent, sliding.dilations[axis], *counted)
            counts = counts * along(ops.table((count,), sums.dtype, _taps_within, *geometry), 2 + axis, x.ndim)
    return ops.cast(sums / counts, x.dtype)


@onnx("LpPool", also=Sliding)
def lp_pool(x: Node, *, p: int = 2, ceil_mode: int = 0, **sliding: Any) -> Node:
    sums = _pooled(ops.pointwise("pow", absolute(ops.widen(x)), p), "sum", Sliding(**sliding), ceil_mode)
    return ops.cast(ops.pointwise("pow", sums, 1 / p), x.dtype)


@onnx("Col2Im", also=Sliding)
def col2im(x: Node, sizes: Numbers, window: Numbers, **attributes: Any) -> Node:
    """Adds each element to the pixel that its window covers."""
    sliding, rank = Sliding(**attributes).over(window), len(sizes)
    pairs = sliding.pairs(sizes)
    padded = [size + sum(pair) for size, pair in zip(sizes, pairs, strict=True)]
    pixels = ops.reshape(iota(math.prod(padded), INT32), padded)
    for axis in reversed(range(rank)):
        pixels = windows(pixels, axis, window[axis], sliding.strides[axis], sliding.dilations[axis])
    pixels = ops.permute(pixels, (*range(1, 2 * rank, 2), *range(0, 2 * rank, 2)))
    planes = (x.shape[0], x.shape[1] // math.prod(window))
    canvas = ops.full((*planes, math.prod(padded)), 0, x.dtype)
    image = ops.reshape(put_rows(canvas, 2, pixels, ops.reshape(x, planes + pixels.shape), "add"), (*planes, *padded))
    for axis, (size, (before, _)) in enumerate(zip(sizes, pairs, strict=True), 2):
        image = ops.narrow(image, axis, before, size)
    return image
