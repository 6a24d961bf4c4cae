"""Activation functions."""

import math

from devfw.ir import Node, ops
from devfw.ir.node import Scalar
from devfw.lowering.aten.common import absolute, along, aten, axis_of, clip, erf, exp, expm1, log, log1p, require, tanh
from devfw.lowering.aten.promotion import elementwise


@elementwise("relu")
def relu(x: Node) -> Node:
    return ops.maximum(x, 0)


@elementwise("hardtanh", "relu6")
def hardtanh(x: Node, low: Scalar = 0, high: Scalar = 6) -> Node:
    return clip(x, low, high)


@elementwise("leaky_relu")
def leaky_relu(x: Node, slope: Node | Scalar) -> Node:
    return ops.where(x > 0, x, x * slope)


elementwise("_prelu_kernel", operands=2)(leaky_relu)


@elementwise("prelu", operands=2)
def prelu(x: Node, slopes: Node) -> Node:
    return leaky_relu(x, along(slopes, 1, x.ndim) if x.ndim > 1 else ops.reshape(slopes, ()))


@elementwise("sigmoid", to_float=True)
def sigmoid(x: Node) -> Node:
    return 1 / (1 + exp(-x))


@elementwise("silu")
def silu(x: Node) -> Node:
    return x / (1 + exp(-x))


@elementwise("gelu")
def gelu(x: Node, approximate: str = "none") -> Node:
    require(approximate in ("none", "tanh"), f"unknown approximation {approximate!r}")
    if approximate == "tanh":
        return x * 0.5 * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


@elementwise("hardsigmoid")
def hardsigmoid(x: Node) -> Node:
    return clip(x + 3, 0, 6) / 6


@elementwise("hardswish")
def hardswish(x: Node) -> Node:
    return x * clip(x + 3, 0, 6) / 6


@elementwise("elu")
def elu(x: Node, alpha: Scalar = 1, scale: Scalar = 1, input_scale: Scalar = 1) -> Node:
    return ops.where(x > 0, x * scale, expm1(x * input_scale) * (alpha * scale))


@elementwise("softplus")
def softplus(x: Node, beta: Scalar = 1, threshold: Scalar = 20) -> Node:
    return ops.where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


@elementwise("mish")
def mish(x: Node) -> Node:
    return x * tanh(softplus(x))


@elementwise("log_sigmoid")
def log_sigmoid(x: Node) -> Node:
    return ops.minimum(x, 0) - log1p(exp(-absolute(x)))


@aten("log_sigmoid_forward")
def log_sigmoid_with_buffer(x: Node) -> tuple[Node, Node]:
    wide = ops.widen(x)
    return ops.cast(log_sigmoid(wide), x.dtype), ops.cast(exp(-absolute(wide)), x.dtype)


@elementwise("logit", to_float=True)
def logit(x: Node, eps: float | None = None) -> Node:
    if eps is not None and eps >= 0:
        x = ops.where(x < eps, eps, ops.minimum(x, 1 - eps))
    return log(x / (1 - x))


@elementwise("hardshrink")
def hardshrink(x: Node, threshold: Scalar = 0.5) -> Node:
    return ops.where(absolute(x) <= threshold, 0, x)


@aten("glu")
def glu(x: Node, dim: int) -> Node:
    half = x.shape[axis_of(x, dim)] // 2
    value, gate = (ops.widen(ops.narrow(x, dim, start, half)) for start in (0, half))
    return ops.cast(value * sigmoid(gate), x.dtype)


@aten("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
def dropout(x: Node, probability: float, training: bool) -> Node:
    require(not training or probability == 0, "dropout in training mode needs random numbers")
    return x
