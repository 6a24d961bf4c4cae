"""Gradients of activation functions, and of dropout."""

import math

from devfw.ir import Node, ops
from devfw.ir.node import Scalar
from devfw.lowering.aten.activations import sigmoid, softplus
from devfw.lowering.aten.common import absolute, aten, erf, exp, require, tanh
from devfw.lowering.aten.promotion import elementwise
from devfw.lowering.aten.views import chunk


@elementwise("threshold_backward", operands=2)
def threshold(grad: Node, x: Node, limit: Scalar) -> Node:
    return ops.where(x <= limit, 0, grad)


@elementwise("hardtanh_backward", operands=2)
def hardtanh(grad: Node, x: Node, low: Scalar, high: Scalar) -> Node:
    return ops.where((x <= low) | (x >= high), 0, grad)


@elementwise("leaky_relu_backward", operands=2)
def leaky_relu(grad: Node, x: Node, slope: Node | Scalar, is_result: bool = False) -> Node:
    require(not (is_result and slope < 0), "a leaky ReLU with a negative slope has no gradient if it works in place")
    return ops.where(x > 0, grad, grad * slope)


@aten("_prelu_kernel_backward")
def prelu(grad: Node, x: Node, slopes: Node) -> tuple[Node, Node]:
    return leaky_relu(grad, x, slopes), ops.where(x > 0, 0, grad * x)


@elementwise("sigmoid_backward", operands=2)
def from_sigmoid(grad: Node, result: Node) -> Node:
    return grad * (1 - result) * result


@elementwise("tanh_backward", operands=2)
def from_tanh(grad: Node, result: Node) -> Node:
    return grad * (1 - result * result)


@elementwise("silu_backward", operands=2)
def silu(grad: Node, x: Node) -> Node:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@elementwise("gelu_backward", operands=2)
def gelu(grad: Node, x: Node, approximate: str = "none") -> Node:
    """No term is spelled as in the forward op. The two would be merged, and the term kept in memory between them."""
    require(approximate in ("none", "tanh"), f"unknown approximation {approximate!r}")
    if approximate == "none":
        return grad * (0.5 - 0.5 * erf(x * -math.sqrt(0.5)) + x * exp(x * x * -0.5) * math.sqrt(0.5 / math.pi))
    slope = math.sqrt(2 / math.pi)
    bend = x * (0.044715 * slope) * x
    gate = tanh(x * (slope + bend))
    return grad * 0.5 * (1 + gate + x * (1 - gate * gate) * (slope + 3 * bend))


@elementwise("hardsigmoid_backward", operands=2)
def hardsigmoid(grad: Node, x: Node) -> Node:
    return ops.where(absolute(x) < 3, grad / 6, 0)


@elementwise("hardswish_backward", operands=2)
def hardswish(grad: Node, x: Node) -> Node:
    return ops.where(x <= -3, 0, ops.where(x < 3, grad * (x / 3 + 0.5), grad))


@aten("elu_backward")
def elu(grad: Node, alpha: Scalar, scale: Scalar, input_scale: Scalar, is_result: bool, x: Node) -> Node:
    wide, x = ops.widen(grad), ops.widen(x)
    below = x + alpha * scale if is_result else exp(x * input_scale) * (alpha * scale)
    return ops.cast(ops.where(x <= 0, wide * input_scale * below, wide * scale), grad.dtype)


@elementwise("softplus_backward", operands=2)
def from_softplus(grad: Node, x: Node, beta: Scalar, limit: Scalar) -> Node:
    return ops.where(x * beta > limit, grad, grad * sigmoid(x * beta))


@elementwise("mish_backward", operands=2)
def mish(grad: Node, x: Node) -> Node:
    gate = tanh(softplus(x))
    return grad * gate + from_tanh(grad * x * sigmoid(x), gate)


@elementwise("log_sigmoid_backward", operands=2)
def log_sigmoid(grad: Node, x: Node, _buffer: Node) -> Node:
    return grad * sigmoid(-x)


@elementwise("logit_backward", operands=2)
def logit(grad: Node, x: Node, eps: float | None = None) -> Node:
    low, outside = (0.0, math.nan) if eps is None or eps < 0 else (eps, 0.0)
    return ops.where((x < low) | (x > 1 - low), outside, grad / (x * (1 - x)))


@elementwise("hardshrink_backward", "softshrink_backward", operands=2)
def shrink(grad: Node, x: Node, limit: Scalar) -> Node:
    return ops.where(absolute(x) <= limit, 0, grad)


@aten("glu_backward")
def glu(grad: Node, x: Node, dim: int) -> Node:
    value, gate = chunk(ops.widen(x), 2, dim)
    wide, gate = ops.widen(grad), sigmoid(gate)
    return ops.cast(ops.concat([wide * gate, from_sigmoid(wide * value, gate)], dim), x.dtype)


@elementwise("native_dropout_backward", operands=2)
def dropout(grad: Node, mask: Node, scale: float) -> Node:
    return grad * mask * scale
