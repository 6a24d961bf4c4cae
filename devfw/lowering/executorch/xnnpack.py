"""What XNNPACK does that ATen cannot say in one call. Images are [N, H, W, C], and padding is a pair for each axis."""

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32, INT8, INT32, INT64
from devfw.ir.ops.heavy import Padding
from devfw.lowering.aten.common import Ints, clip, positions
from devfw.lowering.executorch import quantized
from devfw.lowering.table import lowers


@lowers("xnnpack.round_to_grid.default")
def round_to_grid(x: Node, scale: float, zero_point: int, low: int, high: int) -> Node:
    """Quantize and dequantize, without leaving float32."""
    steps = ops.pointwise("round", ops.cast(x, FLOAT32) * (1 / scale))
    return clip(steps, low - zero_point, high - zero_point) * scale


@lowers("xnnpack.round_rows.default")
def round_rows(x: Node) -> Node:
    """Quantize each row to the int8 grid that fits its range, and dequantize it."""
    if not x.size:
        return x
    parameters = quantized.choose_per_token(x, INT8)
    codes = quantized.quantize_per_token(x, parameters[0], parameters[1], -128, 127, INT8)
    return quantized.dequantize_per_token(codes, parameters[0], parameters[1], -128, 127, INT8)


@lowers("xnnpack.max_pool2d.default")
def max_pool(x: Node, window: Ints, stride: Ints, padding: Padding, dilation: Ints) -> Node:
    return ops.cast(ops.pool(x, "max", window, stride, padding, dilation), x.dtype)


@lowers("xnnpack.avg_pool2d.default")
def average_pool(x: Node, window: Ints, stride: Ints, padding: Padding) -> Node:
    """Padding takes no part in an average."""
    sums = ops.pool(x, "sum", window, stride, padding, (1, 1))
    for axis in (0, 1):
        starts = positions(sums.shape[1 + axis]) * stride[axis] - padding[axis][0]
        covered = np.minimum(starts + window[axis], x.shape[1 + axis]) - np.maximum(starts, 0)
        covered = covered[:1] if covered.min() == covered.max() else covered
        sums = sums / ops.constant(covered.reshape(-1, *[1] * (2 - axis)), sums.dtype)
    return ops.cast(sums, x.dtype)


@lowers("xnnpack.argmax_pool2d.default")
def argmax_pool(x: Node, window: Ints, padding: Padding) -> list[Node]:
    """The maximum of windows that do not overlap, and its position within its window, counted down the columns."""
    flat = ops.cast(ops.pool(x, "argmax", window, window, padding, (1, 1)), INT32)
    row = ops.pointwise("rem", flat / x.shape[2] + padding[0][0], window[0])
    column = ops.pointwise("rem", ops.pointwise("rem", flat, x.shape[2]) + padding[1][0], window[1])
    return [max_pool(x, window, window, padding, (1, 1)), ops.cast(column * window[0] + row, INT64)]
