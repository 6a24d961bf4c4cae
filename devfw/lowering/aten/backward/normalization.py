"""Gradients of softmax and of the norms."""

import math

from devfw.ir import Node, ops
from devfw.ir.dtypes import DType
from devfw.lowering.aten.common import Ints, along, aten, exp, require, sqrt
from devfw.lowering.aten.normalization import grouped
from devfw.lowering.aten.reductions import channel_sums, mean, reduce

Gradients = tuple[Node, Node, Node]  # Of the input, the weight and the bias.


@aten("_softmax_backward_data")
def softmax(grad: Node, result: Node, dim: int, dtype: DType) -> Node:
    grad, result = ops.widen(grad), ops.widen(result)
    return ops.cast((grad - reduce("sum", grad * result, dim, keep=True)) * result, dtype)


@aten("_log_softmax_backward_data")
def log_softmax(grad: Node, result: Node, dim: int, dtype: DType) -> Node:
    grad = ops.widen(grad)
    return ops.cast(grad - exp(ops.widen(result)) * reduce("sum", grad, dim, keep=True), dtype)


def _scaled(x: Node, weight: Node | None) -> Node:
    return x if weight is None else x * ops.cast(weight, x.dtype)


def _rounded(x: Node, weight: Node | None, input_grad: Node, weight_grad: Node, bias_grad: Node) -> Gradients:
    dtype = (x if weight is None else weight).dtype
    return ops.cast(input_grad, x.dtype), ops.cast(weight_grad, dtype), ops.cast(bias_grad, dtype)


def _normalized(x: Node, center: Node | None, rstd: Node) -> Node:
    """The sign is turned twice, or the forward op's own `x - center` would be kept in memory for this one."""
    return x * rstd if center is None else (ops.cast(center, x.dtype) - x) * -rstd


def _through_norm(grad: Node, normalized: Node, rstd: Node, axes: Ints, *, centered: bool) -> Node:
    """What `grad` has along `normalized`, or along a constant, changes only the statistics."""
    rest = grad - normalized * mean(grad * normalized, axes, keep=True)
    return (rest - mean(grad, axes, keep=True) if centered else rest) * rstd


@aten("native_layer_norm_backward")
def layer_norm(
    grad: Node, x: Node, shape: Ints, center: Node | None, rstd: Node, weight: Node | None, *_: object
) -> Gradients:
    grad, outer = ops.widen(grad), range(x.ndim - len(shape))
    rstd = ops.cast(rstd, grad.dtype)
    normalized = _normalized(ops.widen(x), center, rstd)
    axes = range(len(outer), x.ndim)
    input_grad = _through_norm(_scaled(grad, weight), normalized, rstd, axes, centered=center is not None)
    return _rounded(x, weight, input_grad, ops.reduce(grad * normalized, "sum", outer), ops.reduce(grad, "sum", outer))


@aten("_fused_rms_norm_backward")
def rms_norm(grad: Node, x: Node, shape: Ints, rstd: Node, weight: Node | None, *_: object) -> tuple[Node, Node]:
    return layer_norm(grad, x, shape, None, rstd, weight)[:2]


@aten("native_group_norm_backward")
def group_norm(grad: Node, x: Node, center: Node, rstd: Node, weight: Node | None, *_: object) -> Gradients:
    grad, groups = ops.widen(grad), center.shape[1]
    center, rstd = (ops.reshape(ops.cast(vector, grad.dtype), (*center.shape, 1)) for vector in (center, rstd))
    normalized = _normalized(grouped(ops.widen(x), groups), center, rstd)
    scaled = _scaled(grad, None if weight is None else along(weight, 1, x.ndim))
    input_grad = ops.reshape(_through_norm(grouped(scaled, groups), normalized, rstd, [2], centered=True), x.shape)
    return _rounded(x, weight, input_grad, channel_sums(grad * ops.reshape(normalized, x.shape)), channel_sums(grad))


@aten("native_batch_norm_backward", "batch_norm_backward")
def batch_norm(
    grad: Node,
    x: Node,
    weight: Node | None,
    running_mean: Node | None,
    running_variance: Node | None,
    batch_mean: Node | None,
    batch_rstd: Node | None,
    training: bool,
    eps: float,
    *_: object,
) -> Gradients:
    """The input's gradient is `a * grad + b * x + c`, so no normalized copy of `x` is stored."""
    grad, wide = ops.widen(grad), ops.widen(x)
    center, spread = (batch_mean, batch_rstd) if training else (running_mean, running_variance)
    require(center is not None and spread is not None, "the statistics are missing")
    assert center is not None and spread is not None
    center, spread = ops.cast(center, wide.dtype), ops.cast(spread, wide.dtype)
    rstd = spread if training else 1 / sqrt(spread + eps)
    bias_grad, weight_grad = channel_sums(grad), channel_sums(grad * (along(center, 1, x.ndim) - wide)) * -rstd
    scale = _scaled(rstd, weight)
    input_grad = grad * along(scale, 1, x.ndim)
    if training:
        count = math.prod((x.shape[0], *x.shape[2:]))
        slope = scale * rstd * weight_grad / count
        input_grad -= wide * along(slope, 1, x.ndim) + along(scale * bias_grad / count - slope * center, 1, x.ndim)
    return _rounded(x, weight, input_grad, weight_grad, bias_grad)


@aten("_weight_norm_interface_backward")
def weight_norm(grad: Node, direction: Node, length: Node, norms: Node, dim: int) -> tuple[Node, Node]:
    grad, norms = ops.widen(grad), ops.widen(norms)
    unit = ops.widen(direction) / norms
    length_grad = ops.reduce(grad * unit, "sum", [axis for axis in range(grad.ndim) if axis != dim], keep=True)
    direction_grad = (grad - unit * length_grad) * (ops.widen(length) / norms)
    return ops.cast(direction_grad, direction.dtype), ops.cast(ops.reshape(length_grad, length.shape), length.dtype)
