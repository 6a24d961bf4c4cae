"""The quantized operators of ExecuTorch's Vulkan delegate, computed in float.

The exporter pads the last axis of weights, scales and biases to a multiple of 4 or 8, and adds sums of the weights that
only integer arithmetic needs. "q8ta" marks int8 activations with one scale for the tensor. The names with
"q8to" are those of release 1.1.
"""

from typing import Any

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from devfw.lowering.aten.common import Ints, select
from devfw.lowering.aten.products import linear
from devfw.lowering.executorch import affine
from devfw.lowering.executorch.quantized import grouped_rows, picked_rows
from devfw.lowering.table import TABLE, lowers


def _unpadded(x: Node, size: int) -> Node:
    return ops.narrow(x, -1, 0, size)


def _linear(x: Node, weight: Node, bias: Node | None) -> Node:
    bias = None if bias is None else _unpadded(bias, weight.shape[0])
    return linear(x, ops.cast(_unpadded(weight, x.shape[-1]), x.dtype), bias)


def _per_channel(weight: Node, scales: Node) -> Node:
    return grouped_rows(weight, _unpadded(scales, weight.shape[0]), None)


def _floats(x: Node, scale: float, zero_point: int) -> Node:
    """Of an activation. A constant one would be rounded otherwise if it were packed as a weight."""
    return (ops.cast(x, FLOAT32) - affine.as_float(zero_point)) * affine.as_float(scale)


def _integers(x: Node, scale: float, zero_point: int, activation: str = "none") -> Node:
    return affine.quantize(ops.maximum(x, 0) if activation == "relu" else x, None, scale, zero_point, -128, 127, INT8)


def _rounded(x: Node, scale: float, zero_point: int) -> Node:
    """An op's input may be quantized already, or left for the op to quantize."""
    return _floats(x if x.dtype == INT8 else _integers(x, scale, zero_point), scale, zero_point)


@lowers("et_vk.linear_qcs4w.default")
def linear_int4_channels(x: Node, codes: Node, scales: Node) -> Node:
    return _linear(x, grouped_rows(affine.unpack(codes, 4, high_first=True), scales, None, bits=4), None)


@lowers("et_vk.linear_weight_int4.default")
def linear_int4_offset_groups(x: Node, codes: Node, group: int, parameters: Node, tiles: int) -> Node:
    """`parameters` is [groups, outputs, 2]: a scale, and an offset that is added after it."""
    scales, offsets = (ops.permute(select(parameters, 2, part), (1, 0)) for part in (0, 1))
    wide = ops.cast(codes, INT32)
    low_first = ops.cast(ops.pointwise("shr", wide, 4) & 15 | (wide & 15) * 16, UINT8)
    return _linear(
        x, ops.dequantize(low_first, scales, bits=4, offsets=ops.widen(offsets) - 8 * ops.widen(scales)), None
    )


@lowers("et_vk.linear_q4gsw.default")
def linear_int4_groups(x: Node, codes: Node, scales: Node, group: int, bias: Node | None = None) -> Node:
    """`scales` is [groups, outputs]."""
    by_row = ops.permute(_unpadded(scales, codes.shape[0]), (1, 0))
    return _linear(x, ops.dequantize(_unpadded(codes, (x.shape[-1] + 1) // 2), by_row, bits=4), bias)


@lowers("et_vk.linear_dq8ca_q4gsw.default")
def linear_dynamic_int4_groups(
    x: Node, x_scale: Node, x_zero: Node, codes: Node, sums: Node, scales: Node, group: int, bias: Node | None = None
) -> Node:
    return linear_int4_groups(x, codes, scales, group, bias)


@lowers("et_vk.embedding_q4gsw.default")
def embedding_int4(codes: Node, scales: Node, group: int, indices: Node, low_first: bool = False) -> Node:
    return picked_rows(codes, scales, None, indices, bits=4, high_first=not low_first)


@lowers("et_vk.linear_q8ta_q8csw.default")
def linear_int8_to_float(
    x: Node, x_scale: float, x_zero: int, weight: Node, sums: Node, scales: Node, bias: Node | None = None
) -> Node:
    return _linear(_rounded(x, x_scale, x_zero), _per_channel(weight, scales), bias)


@lowers("et_vk.q8ta_linear.default", "et_vk.q8ta_linear_gemv.default")
def linear_int8(
    x: Node, x_scale: float, x_zero: int, weight: Node, sums: Node, scales: Node, scale: float, zero: int,
    bias: Node | None = None, activation: str = "none",
) -> Node:  # fmt: skip
    return _integers(linear_int8_to_float(x, x_scale, x_zero, weight, sums, scales, bias), scale, zero, activation)


@lowers("et_vk.conv2d_q8ta_q8csw.default")
def convolution_int8_to_float(
    x: Node, x_scale: float, x_zero: int, weight: Node, sums: Node, scales: Node, bias: Node | None, window: Ints,
    stride: Ints, padding: Ints, dilation: Ints, groups: int, output_padding: Ints | None = None,
) -> Node:  # fmt: skip
    """`weight` is [O, kh * kw * I / groups]. Only a transposed convolution has an `output_padding`."""
    outputs, depth = weight.shape[0], x.shape[1] // groups
    rows = _per_channel(_unpadded(weight, window[0] * window[1] * depth), scales)
    if output_padding is None:
        filters = ops.permute(ops.reshape(rows, (outputs, *window, depth)), (0, 3, 1, 2))
    else:
        filters = ops.permute(ops.reshape(rows, (groups, -1, *window, depth)), (0, 4, 1, 2, 3))
        filters = ops.reshape(filters, (x.shape[1], -1, *window))
    bias = None if bias is None else _unpadded(bias, outputs)
    settings = stride, padding, dilation, output_padding is not None, output_padding or (0, 0), groups
    result: Node = TABLE["aten.convolution.default"](_rounded(x, x_scale, x_zero), filters, bias, *settings)
    return result


@lowers("et_vk.q8ta_conv2d_transposed.default")
def convolution_int8(
    x: Node, x_scale: float, x_zero: int, weight: Node, sums: Node, scales: Node, scale: float, zero: int,
    bias: Node | None, window: Ints, stride: Ints, padding: Ints, output_padding: Ints | None, dilation: Ints,
    groups: int, activation: str = "none",
) -> Node:  # fmt: skip
    settings = window, stride, padding, dilation, groups, output_padding
    result = convolution_int8_to_float(x, x_scale, x_zero, weight, sums, scales, bias, *settings)
    return _integers(result, scale, zero, activation)


@lowers("et_vk.q8ta_conv2d.default", "et_vk.q8ta_conv2d_pw.default", "et_vk.conv2d_q8ta_q8csw_q8to.default")
def forward_convolution_int8(*args: Any) -> Node:
    with_output_padding: tuple[Any, ...] = (*args[:12], None, *args[12:])
    return convolution_int8(*with_output_padding)


@lowers("et_vk.q8ta_conv2d_dw.default", "et_vk.conv2d_q8ta_q8csw_q8to_dw.default")
def depthwise_convolution_int8(x: Node, x_scale: float, x_zero: int, weight: Node, *rest: Any) -> Node:
    """`weight` is [kh, kw, O]."""
    rows = ops.permute(ops.reshape(weight, (-1, weight.shape[2])), (1, 0))
    return forward_convolution_int8(x, x_scale, x_zero, rows, *rest)


@lowers("et_vk.q8ta_add.default", "et_vk.add_q8ta_q8ta_q8to.default")
def add_int8(
    a: Node, b: Node, a_scale: float, a_zero: int, b_scale: float, b_zero: int, scale: float, zero: int, alpha: float
) -> Node:
    return _integers(_floats(a, a_scale, a_zero) + _floats(b, b_scale, b_zero) * alpha, scale, zero)


@lowers("et_vk.q8ta_relu.default")
def relu_int8(x: Node, x_scale: float, x_zero: int, scale: float, zero: int) -> Node:
    return _integers(_floats(x, x_scale, x_zero), scale, zero, "relu")


@lowers("et_vk.q8ta_pixel_shuffle.default")
def pixel_shuffle_int8(x: Node, x_scale: float, x_zero: int, inverse_scale: float, zero: int, factor: int) -> Node:
    shuffled = TABLE["aten.pixel_shuffle.default"](_floats(x, x_scale, x_zero), factor)
    return _integers(shuffled, 1 / inverse_scale, zero)
