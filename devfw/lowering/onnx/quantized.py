"""Quantization: the pairs of QuantizeLinear and DequantizeLinear, and the operators on integers that stand for them."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32, INT32, UINT8, DType
from devfw.lowering.aten import activations
from devfw.lowering.aten.common import along, axis_of, clip, equal, iota, pieces, replaced, require
from devfw.lowering.aten.indexing import wrapped
from devfw.lowering.aten.products import wide_matmul
from devfw.lowering.aten.views import flatten, repeat_each, slice_axis, transpose
from devfw.lowering.executorch import affine
from devfw.lowering.onnx import reductions, windows
from devfw.lowering.onnx.entry import MICROSOFT, onnx
from devfw.lowering.onnx.products import transposed
from devfw.lowering.onnx.windows import Sliding

_EXACT_TERMS = 256  # A sum of so many products of two bytes is exact in float32, which has the fast kernels.
_LEAST_GROUP = 4  # With fewer values, a scale and an offset take more room than packing saves.


def _spread(parameter: Node, x: Node, axis: int, block_size: int = 0) -> Node:
    """A scale or a zero point in float32, shaped to broadcast against `x`."""
    parameter = ops.cast(parameter, FLOAT32)
    if parameter.size == 1:
        return ops.reshape(parameter, ())
    if block_size:
        return ops.narrow(repeat_each(parameter, axis_of(x, axis), block_size), axis, 0, x.shape[axis])
    return along(parameter, axis, x.ndim) if parameter.ndim == 1 else parameter


def _centered(x: Node, zero: Node | None, axis: int, block_size: int = 0) -> Node:
    return ops.cast(x, FLOAT32) - (0 if zero is None else _spread(zero, x, axis, block_size))


@onnx("QuantizeLinear", MICROSOFT + "QuantizeLinear", ignores=("saturate", "precision"))
def quantize(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType = UINT8,
    limits: tuple[int, int] | None = None,
) -> Node:
    """`limits` are those of the file's type, where the IR lacks that and has a wider one in its place."""
    dtype = output_dtype if zero is None else zero.dtype
    steps = ops.pointwise("round", ops.cast(x, FLOAT32) / _spread(scale, x, axis, block_size))
    steps = steps if zero is None else steps + _spread(zero, x, axis, block_size)
    low, high = limits or (np.iinfo(dtype).min, np.iinfo(dtype).max)
    # An infinite mask gets an infinite scale. The NaN that follows is the lowest value in ONNX Runtime.
    return ops.cast(ops.where(steps > low, ops.minimum(steps, high), low), dtype)


@onnx("DequantizeLinear", MICROSOFT + "DequantizeLinear")
def dequantize(
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    bits: int = 8,
) -> Node:
    """`bits` is 4 for a file's type that has no more, and that the reader has widened."""
    dtype = scale.dtype if output_dtype is None else output_dtype
    is_blocked = block_size > 0 and x.ndim == 2 and ops.is_fixed(x) and scale.size > 1
    group = math.gcd(block_size, x.shape[axis_of(x, axis)]) if is_blocked else 0  # The last block may be short.
    if group >= _LEAST_GROUP:

        def by_group(parameter: Node) -> Node:
            repeated = repeat_each(parameter, axis_of(x, axis), block_size // group)
            return ops.narrow(repeated, axis, 0, x.shape[axis] // group)

        block, zero = replaced((1, 1), axis_of(x, axis), group), None if zero is None else by_group(zero)
        return ops.cast(affine.dequantize(x, block, by_group(scale), zero, bits), dtype)
    return ops.cast(_centered(x, zero, axis, block_size) * _spread(scale, x, axis, block_size), dtype)


@onnx("DynamicQuantizeLinear")
def dynamic_quantize(x: Node) -> list[Node]:
    padded = flatten(x) if x.size else ops.full((1,), 0, x.dtype)
    least, most = ops.minimum(ops.reduce(padded, "min", [0]), 0), ops.maximum(ops.reduce(padded, "max", [0]), 0)
    scale = ops.where(equal(least, most), 1, (most - least) / 255)
    zero = ops.cast(ops.pointwise("round", clip(-least / scale, 0, 255)), UINT8)
    return [quantize(x, scale, zero), scale, zero]


def _in_exact_parts(product: Callable[[Node, Node], Node], a: Node, b: Node, axes: tuple[int, int], step: int) -> Node:
    """The int32 `product`, summed over parts of `step` entries of the axes that it contracts."""
    starts = [index * step for index in pieces(-(-b.shape[axes[1]] // step) or 1)]
    parts = ([slice_axis(x, axis, at, at + step) for x, axis in zip((a, b), axes, strict=True)] for at in starts)
    return functools.reduce(Node.__add__, (ops.cast(product(*pair), INT32) for pair in parts))


def integer_product(a: Node, b: Node, a_zero: Node | None, b_zero: Node | None) -> Node:
    """In float32, which may round a long sum."""
    return wide_matmul(_centered(a, a_zero, -2), _centered(b, b_zero, -1))


def dequantized_columns(product: Node, a_scale: Node, b_scale: Node, bias: Node | None = None) -> Node:
    result = product * (_spread(a_scale, product, -2) * _spread(b_scale, product, -1))
    return ops.cast(result if bias is None else result + ops.cast(bias, FLOAT32), a_scale.dtype)


@onnx("MatMulInteger")
def matmul_integer(
    a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None, *, as_float: bool = False
) -> Node:
    """`as_float` stands for a `Cast` that follows, which would round a long sum anyway."""
    if as_float:
        return integer_product(a, b, a_zero, b_zero)
    axes = -1, max(b.ndim - 2, 0)
    return _in_exact_parts(wide_matmul, _centered(a, a_zero, -2), _centered(b, b_zero, -1), axes, _EXACT_TERMS)


@onnx(MICROSOFT + "MatMulIntegerToFloat")
def matmul_integer_to_float(
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    return dequantized_columns(integer_product(a, b, a_zero, b_zero), a_scale, b_scale, bias)


@onnx(MICROSOFT + "DynamicQuantizeMatMul")
def dynamic_matmul(a: Node, b: Node, b_scale: Node, b_zero: Node | None = None, bias: Node | None = None) -> Node:
    steps, a_scale, a_zero = dynamic_quantize(a)
    return matmul_integer_to_float(steps, b, a_scale, b_scale, a_zero, b_zero, bias)


@onnx("QLinearMatMul")
def linear_matmul(a: Node, a_scale: Node, a_zero: Node, b: Node, b_scale: Node, b_zero: Node, *output: Node) -> Node:
    product = integer_product(a, b, a_zero, b_zero)
    return quantize(dequantized_columns(product, ops.cast(a_scale, FLOAT32), b_scale), *output)


@onnx(MICROSOFT + "QGemm")
def linear_gemm(
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    product = integer_product(transposed(a) if transA else a, transposed(b) if transB else b, a_zero, b_zero)
    result = dequantized_columns(
        product if bias is None else product + ops.cast(bias, FLOAT32), a_scale * alpha, b_scale
    )
    return result if scale is None else quantize(result, scale, zero)


@onnx("ConvInteger", also=Sliding)
def conv_integer(
    x: Node,
    weight: Node,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    *,
    group: int = 1,
    as_float: bool = False,
    **sliding: Any,
) -> Node:
    x, weight = _centered(x, x_zero, 1), _centered(weight, weight_zero, 0)
    convolve = functools.partial(windows.convolved, group=group, sliding=Sliding(**sliding))
    channels = _EXACT_TERMS * weight.shape[1] * weight.shape[0] // max(weight.size, 1)
    if as_float or channels >= weight.shape[1]:
        result = ops.cast(convolve(x, weight), FLOAT32 if as_float else INT32)
    elif channels and group == 1:
        result = _in_exact_parts(convolve, x, weight, (1, 1), channels)
    else:
        result = convolve(ops.cast(x, INT32), ops.cast(weight, INT32))
    return ops.move_axis(result, -1, 1)


@onnx("QLinearConv", also=Sliding)
def linear_conv(
    x: Node,
    x_scale: Node,
    x_zero: Node,
    weight: Node,
    weight_scale: Node,
    weight_zero: Node,
    scale: Node,
    zero: Node,
    bias: Node | None = None,
    *,
    group: int = 1,
    **sliding: Any,
) -> Node:
    sums = windows.convolved(_centered(x, x_zero, 1), _centered(weight, weight_zero, 0), group, Sliding(**sliding))
    sums = sums if bias is None else sums + ops.cast(bias, FLOAT32)
    return ops.move_axis(quantize(dequantized_columns(sums, x_scale, weight_scale), scale, zero), -1, 1)


def _on_real_values(name: str, function: Callable[..., Node], operands: int = 1, also: Any = None) -> None:
    """Enter an operator whose inputs are triples of a tensor, a scale and a zero point, and then the result's two."""

    @onnx(MICROSOFT + "QLinear" + name, also=also or function)
    def lower(*inputs: Any, **attributes: Any) -> Node:
        reals = [dequantize(*inputs[3 * index : 3 * index + 3]) for index in range(operands)]
        return quantize(function(*reals, **attributes), *inputs[3 * operands :], output_dtype=inputs[0].dtype)


def _average_pool(
    x: Node, *, channels_last: int = 0, ceil_mode: int = 0, count_include_pad: int = 0, **sliding: Any
) -> Node:
    channels = -1 if channels_last else 1
    x = ops.move_axis(x, channels, 1)
    sliding = sliding or {"kernel_shape": x.shape[2:]}
    pooled = windows.average_pool(x, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **sliding)
    return ops.move_axis(pooled, 1, channels)


_on_real_values("Add", lambda a, b: a + b, 2)
_on_real_values("Mul", lambda a, b: a * b, 2)
_on_real_values("Sigmoid", activations.sigmoid)
_on_real_values("LeakyRelu", lambda x, *, alpha=0.01: activations.leaky_relu(x, alpha))
_on_real_values("Softmax", lambda x, *, opset, axis=-1: reductions.softmax(x, opset=opset, axis=axis))
_on_real_values("AveragePool", _average_pool, also=(_average_pool, Sliding))
_on_real_values("GlobalAveragePool", _average_pool)


@onnx(MICROSOFT + "QLinearConcat")
def linear_concat(scale: Node, zero: Node, *inputs: Node, axis: int) -> Node:
    parts = [dequantize(*inputs[at : at + 3]) for at in range(0, len(inputs), 3)]
    return quantize(ops.concat(parts, axis), scale, zero)


@onnx(MICROSOFT + "QLinearWhere")
def linear_where(condition: Node, *inputs: Node) -> Node:
    return quantize(ops.where(condition, dequantize(*inputs[:3]), dequantize(*inputs[3:6])), *inputs[6:])


def _unpacked(codes: Node, bits: int, count: int) -> Node:
    """The first `count` values along the last axis, less the middle of their range, in float32."""
    return ops.cast(ops.narrow(affine.unpack(codes, bits, high_first=False), -1, 0, count), FLOAT32)


@onnx(MICROSOFT + "MatMulNBits", ignores=("accuracy_level",))
def matmul_n_bits(
    x: Node,
    codes: Node,
    scales: Node,
    zeros: Node | None = None,
    groups: Node | None = None,
    bias: Node | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
) -> Node:
    require(bits in (2, 4, 8) and x.shape[-1] == K, f"{x} does not fit a weight of {K} by {N} in {bits} bits")
    codes, scales = ops.reshape(codes, (N, -1)), ops.reshape(scales, (N, -1))
    rows, blocks, middle = ops.cast(x, FLOAT32), scales.shape[1], 2 ** (bits - 1)
    if zeros is not None:
        zeros = ops.reshape(zeros, (N, -1))
        zeros = _unpacked(zeros, bits, blocks) + middle if zeros.dtype == UINT8 else ops.cast(zeros, FLOAT32)
    if groups is None and bits > 2 and all(part is None or ops.is_fixed(part) for part in (codes, scales, zeros)):
        rows = ops.pad(rows, [(0, 0)] * (x.ndim - 1) + [(0, blocks * block_size - K)])
        offsets = None if zeros is None else -zeros * ops.cast(scales, FLOAT32)
        weight = ops.dequantize(codes, scales, bits=bits, offsets=offsets)
    else:
        groups = ops.narrow(iota(K) / block_size if groups is None else groups, 0, 0, K)
        steps = _unpacked(codes, bits, K) - (0 if zeros is None else ops.gather(zeros, groups, 1) - middle)
        weight = steps * ops.gather(ops.cast(scales, FLOAT32), groups, 1)
    result = wide_matmul(rows, transpose(weight))
    return ops.cast(result if bias is None else result + ops.cast(bias, FLOAT32), x.dtype)


@onnx(MICROSOFT + "GatherBlockQuantized")
def gather_quantized(
    codes: Node,
    indices: Node,
    scales: Node,
    zeros: Node | None = None,
    *,
    is_packed: bool,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Node:
    """With `is_packed` the file has bytes of several values each, and not a 4-bit type, which the reader widens."""
    axis, blocked = axis_of(codes, gather_axis), axis_of(codes, quantize_axis)
    places = flatten(wrapped(indices, codes.shape[axis]))
    coarse = places / block_size if axis == blocked else places
    values, scale = ops.gather(codes, places, axis), ops.gather(scales, coarse, axis)
    zero = None if zeros is None else ops.gather(zeros, coarse, axis)
    if is_packed:
        values = _unpacked(values, bits, values.shape[-1] * 8 // bits)
        zero = None if zero is None else _unpacked(zero, bits, scale.shape[-1])
    rows = dequantize(values, scale, zero, axis=blocked, block_size=1 if axis == blocked else block_size)
    return ops.reshape(rows, replaced(rows.shape, axis, *indices.shape))
