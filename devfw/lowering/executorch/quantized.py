"""PyTorch's and torchao's quantization operators, and devfw's own packed weights."""

import functools
from collections.abc import Sequence

import numpy as np

from devfw.errors import Unsupported
from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32, INT8, DType
from devfw.lowering.aten.common import Operand
from devfw.lowering.aten.products import linear
from devfw.lowering.executorch import affine
from devfw.lowering.table import lowers

_SMALLEST_SCALE = float(np.finfo(np.float32).eps)


def _as(x: Node, dtype: DType | None) -> Node:
    return x if dtype is None else ops.cast(x, dtype)


def _limits(dtype: DType | None, low: float | None, high: float | None) -> tuple[float, float]:
    limits = np.iinfo(INT8 if dtype is None else dtype)
    return limits.min if low is None else low, limits.max if high is None else high


@lowers("devfw.dequantize.default")
def packed_weight(codes: Node, scales: Node, bits: int, offsets: Node | None = None, high: Node | None = None) -> Node:
    """See `devfw.ir.ops.dequantize`."""
    return ops.dequantize(codes, scales, bits=bits, offsets=offsets, high=high)


@lowers("quantized_decomposed.quantize_per_tensor.default", "quantized_decomposed.quantize_per_tensor.tensor")
def quantize_per_tensor(x: Node, scale: Operand, zero_point: Operand, low: int, high: int, dtype: DType | None) -> Node:
    return affine.quantize(x, None, scale, zero_point, low, high, dtype)


@lowers("quantized_decomposed.dequantize_per_tensor.default", "quantized_decomposed.dequantize_per_tensor.tensor")
def dequantize_per_tensor(
    x: Node, scale: Operand, zero_point: Operand, low: int, high: int, _: DType | None, dtype: DType | None = None
) -> Node:
    return _as(affine.dequantize(x, None, scale, zero_point, affine.bits_for(low, high, x.dtype)), dtype)


@lowers("quantized_decomposed.quantize_per_channel.default")
def quantize_per_channel(
    x: Node, scales: Node, zero_points: Node, axis: int, low: int, high: int, dtype: DType | None
) -> Node:
    return affine.quantize(x, affine.channel_block(x, axis), scales, zero_points, low, high, dtype)


@lowers("quantized_decomposed.dequantize_per_channel.default")
def dequantize_per_channel(
    x: Node,
    scales: Node,
    zero_points: Node | None,
    axis: int,
    low: int,
    high: int,
    _: DType | None,
    dtype: DType | None = None,
) -> Node:
    block = affine.channel_block(x, axis)
    return _as(affine.dequantize(x, block, scales, zero_points, affine.bits_for(low, high, x.dtype)), dtype)


@lowers("quantized_decomposed.dequantize_per_channel_group.default")
def dequantize_per_group(
    x: Node, scales: Node, zero_points: Node | None, low: int, high: int, _: DType, group: int, dtype: DType | None
) -> Node:
    block = (1, min(group, x.shape[1]))
    return _as(affine.dequantize(x, block, scales, zero_points, affine.bits_for(low, high, x.dtype)), dtype)


@lowers("quantized_decomposed.quantize_per_token.default")
def quantize_per_token(x: Node, scales: Node, zero_points: Node, low: int, high: int, dtype: DType | None) -> Node:
    return affine.quantize(x, affine.token_block(x), scales, zero_points, low, high, dtype)


@lowers("quantized_decomposed.dequantize_per_token.default")
def dequantize_per_token(
    x: Node, scales: Node, zero_points: Node, low: int, high: int, _: DType | None, dtype: DType | None = None
) -> Node:
    return _as(affine.dequantize(x, affine.token_block(x), scales, zero_points), dtype)


@lowers("quantized_decomposed.choose_qparams.tensor")
def choose_per_tensor(x: Node, low: int, high: int, eps: float, _: DType | None) -> list[Node]:
    return [ops.reshape(part, (1,)) for part in affine.choose_parameters(x, x.shape, low, high, eps, symmetric=False)]


@lowers("quantized_decomposed.choose_qparams_per_token_asymmetric.default")
def choose_per_token(x: Node, _: DType | None) -> list[Node]:
    return affine.choose_parameters(x, affine.token_block(x), -128, 127, _SMALLEST_SCALE, symmetric=False)


@lowers("quantized_decomposed.add.default")
def add(
    a: Node, a_scale: float, a_zero: int, a_low: int, a_high: int,
    b: Node, b_scale: float, b_zero: int, b_low: int, b_high: int,
    scale: float, zero: int, low: int, high: int,
) -> Node:  # fmt: skip
    total = affine.dequantize(a, None, a_scale, a_zero) + affine.dequantize(b, None, b_scale, b_zero)
    return affine.quantize(total, None, scale, zero, low, high, a.dtype)


def grouped_rows(weight: Node, scales: Node, zero_points: Node | None, bits: int = 8) -> Node:
    """A matrix with one scale for each row, or for each group within a row."""
    return affine.dequantize(weight, (1, weight.size // scales.size), scales, zero_points, bits)


def picked_rows(
    weight: Node, scales: Node, zero_points: Node | None, indices: Node, *, bits: int, high_first: bool
) -> Node:
    """An embedding. The rows are picked first, so that the table is never unpacked as a whole."""

    def rows(table: Node) -> Node:
        return ops.gather(ops.reshape(table, (weight.shape[0], -1)), ops.reshape(indices, (indices.size,)), 0)

    values = rows(weight) if bits == 8 else affine.unpack(rows(weight), bits, high_first=high_first)
    block = (1, values.shape[1] * weight.shape[0] // scales.size)
    picked = affine.dequantize(values, block, rows(scales), None if zero_points is None else rows(zero_points))
    return ops.cast(ops.reshape(picked, (*indices.shape, values.shape[1])), scales.dtype)


def _embedding(
    bits: int,
    weight: Node,
    scales: Node,
    zero_points: Node | None,
    low: int,
    high: int,
    indices: Node,
    dtype: DType | None = None,
) -> Node:
    return _as(picked_rows(weight, scales, zero_points, indices, bits=bits, high_first=bits == 4), dtype)


for _name, _bits in {"byte": 8, "4bit": 4, "2bit": 2}.items():
    _names = [f"quantized_decomposed.embedding_{_name}.{overload}" for overload in ("default", "dtype")]
    lowers(*_names)(functools.partial(_embedding, _bits))


@lowers("quantized_decomposed.mixed_linear.default", "aten._weight_int8pack_mm.default")
def mixed_linear(
    x: Node, weight: Node, scales: Node, zero_points: Node | None = None, dtype: DType | None = None
) -> Node:
    return _as(linear(x, ops.cast(grouped_rows(weight, scales, zero_points), x.dtype)), dtype)


@lowers("quantized_decomposed.mixed_mm.default")
def mixed_matmul(x: Node, weight: Node, scales: Node, zero_points: Node | None) -> Node:
    return ops.cast(ops.matmul(x, ops.cast(grouped_rows(weight, scales, zero_points), x.dtype)), x.dtype)


@lowers("torchao.quantize_affine.default")
def quantize_affine(
    x: Node,
    block: Sequence[int],
    scale: Node,
    zero_point: Node | None,
    dtype: DType | None,
    low: float | None = None,
    high: float | None = None,
) -> Node:
    return affine.quantize(x, block, scale, zero_point, *_limits(dtype, low, high), dtype)


@lowers("torchao.dequantize_affine.default")
def dequantize_affine(
    x: Node,
    block: Sequence[int],
    scale: Node,
    zero_point: Node | None,
    _: DType | None,
    low: float | None = None,
    high: float | None = None,
    dtype: DType | None = FLOAT32,
) -> Node:
    return _as(affine.dequantize(x, block, scale, zero_point, affine.bits_for(low, high, x.dtype)), dtype)


@lowers("torchao.choose_qparams_affine.default")
def choose_affine(
    x: Node,
    mapping: str,
    block: Sequence[int],
    dtype: DType | None,
    low: float | None = None,
    high: float | None = None,
    eps: float | None = None,
    scale_dtype: DType | None = None,
    zero_point_dtype: DType | None = None,
    keep: bool = False,
) -> list[Node]:
    if mapping not in ("ASYMMETRIC", "SYMMETRIC"):
        raise Unsupported(f"devfw lacks the quantization mapping {mapping!r}")
    limits, eps = _limits(dtype, low, high), _SMALLEST_SCALE if eps is None else eps
    scale, zero_point = affine.choose_parameters(x, block, *limits, eps, symmetric=mapping == "SYMMETRIC")
    shape = [count for count, extent in zip(scale.shape, block, strict=True) if keep or extent == 1 or count > 1]
    return [_as(ops.reshape(scale, shape), scale_dtype), _as(ops.reshape(zero_point, shape), zero_point_dtype)]
