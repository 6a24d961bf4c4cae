"""Elementwise operators that differ from ATen's, or that have attributes."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from devfw.ir import Node, ops
from devfw.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, DType
from devfw.lowering.aten import activations, arithmetic
from devfw.lowering.aten.common import Operand, absolute, clip, equal, exp, log1p, require
from devfw.lowering.aten.promotion import as_tensor
from devfw.lowering.onnx.entry import MICROSOFT, onnx
from devfw.lowering.table import lowers

ACTIVATIONS: dict[str, Callable[..., Node]] = {}  # Fused and recurrent operators name these too.


def activation(name: str) -> Callable[[Callable[..., Node]], None]:
    """Enter a formula, which gets its operand in an arithmetic type."""

    def enter(formula: Callable[..., Node]) -> None:
        ACTIVATIONS[name] = formula

        @onnx(name)
        @functools.wraps(formula)
        def lower(x: Node, *bounds: Any, **attributes: Any) -> Node:
            return ops.cast(formula(ops.widen(x), *bounds, **attributes), x.dtype)

    return enter


def _softplus(x: Node) -> Node:
    return ops.maximum(x, 0) + log1p(exp(-absolute(x)))


def _clip(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    bounds = [None if bound is None else ops.reshape(as_tensor(bound, x.dtype), ()) for bound in (min, max)]
    return arithmetic.clamp(x, *bounds)


activation("Clip")(_clip)
activation("Elu")(lambda x, alpha=1.0: activations.elu(x, alpha))
activation("Selu")(lambda x, alpha=1.6732631921768188, gamma=1.0507010221481323: activations.elu(x, alpha, gamma))
activation("Celu")(lambda x, alpha=1.0: activations.elu(x, alpha, 1, 1 / alpha))
activation("Gelu")(lambda x, approximate="none": activations.gelu(x, approximate))
activation("HardSigmoid")(lambda x, alpha=0.2, beta=0.5: clip(x * alpha + beta, 0, 1))
activation("LeakyRelu")(lambda x, alpha=0.01: activations.leaky_relu(x, alpha))
activation("ThresholdedRelu")(lambda x, alpha=1.0: ops.where(x > alpha, x, 0))
activation("Softplus")(_softplus)
activation("Softsign")(lambda x: x / (1 + absolute(x)))
activation("Swish")(lambda x, alpha=1.0: x * activations.sigmoid(x * alpha))
activation("Affine")(lambda x, alpha=1.0, beta=0.0: x * alpha + beta)
activation("ScaledTanh")(lambda x, alpha=1.0, beta=1.0: ops.pointwise("tanh", x * beta) * alpha)
activation(MICROSOFT + "QuickGelu")(lambda x, alpha=1.702: x * activations.sigmoid(x * alpha))
ACTIVATIONS.update(Relu=activations.relu, Sigmoid=activations.sigmoid, Tanh=functools.partial(ops.pointwise, "tanh"))


@lowers("devfw.activated")
def activated(x: Node, name: str, parameters: Sequence[float]) -> Node:
    return ops.cast(ACTIVATIONS[name](ops.widen(x), *parameters), x.dtype)


def _biased(x: Node, bias: Node | None) -> Node:
    return ops.widen(x) if bias is None else ops.widen(x) + ops.widen(bias)


@onnx(MICROSOFT + "Gelu", MICROSOFT + "BiasGelu")
def bias_gelu(x: Node, bias: Node | None = None) -> Node:
    return ops.cast(activations.gelu(_biased(x, bias)), x.dtype)


@onnx(MICROSOFT + "FastGelu")
def fast_gelu(x: Node, bias: Node | None = None) -> Node:
    return ops.cast(activations.gelu(_biased(x, bias), "tanh"), x.dtype)


@onnx(MICROSOFT + "BiasSplitGelu")
def bias_split_gelu(x: Node, bias: Node) -> Node:
    half = x.shape[-1] // 2
    value, gate = (ops.narrow(_biased(x, bias), -1, start, half) for start in (0, half))
    return ops.cast(value * activations.gelu(gate), x.dtype)


@onnx(MICROSOFT + "BiasAdd")
def bias_add(x: Node, bias: Node, skip: Node) -> Node:
    return ops.cast(_biased(x, bias) + ops.widen(skip), x.dtype)


@onnx("Cast", ignores=("saturate", "round_mode"))
def cast(x: Node, *, to: DType) -> Node:
    return ops.cast(x, to)


@onnx("CastLike", ignores=("saturate", "round_mode"))
def cast_like(x: Node, other: Node) -> Node:
    return ops.cast(x, other.dtype)


@onnx("Div")
def div(a: Node, b: Node) -> Node:
    return a / b


@onnx("Mod")
def mod(a: Node, b: Node, *, fmod: int = 0) -> Node:
    if fmod:
        return ops.pointwise("rem", a, b)
    rest = arithmetic.remainder(ops.widen(a), ops.widen(b))
    return ops.cast(arithmetic.copysign(rest, ops.widen(b)) if a.dtype in FLOATS else rest, a.dtype)


@onnx("Pow")
def power(base: Node, exponent: Node) -> Node:
    """The result has the type of the base, whatever that of the exponent."""
    is_mixed = base.dtype not in FLOATS and exponent.dtype in FLOATS
    wide = ops.cast(base, FLOAT64 if exponent.dtype == FLOAT64 else FLOAT32) if is_mixed else ops.widen(base)
    result = ops.expand(arithmetic.fixed_power(wide, ops.cast(exponent, wide.dtype)), _shape_of_both(base, exponent))
    # A power that is a whole number must not come out a rounding error short.
    return ops.cast(result * (1 + 2**-21) if is_mixed else result, base.dtype)


def _shape_of_both(a: Node, b: Node) -> tuple[int, ...]:
    return ops.broadcast_shapes(a.shape, b.shape)


@onnx("BitShift")
def shift(x: Node, count: Node, *, direction: str) -> Node:
    require(direction in ("LEFT", "RIGHT"), f"unknown direction {direction!r}")
    return ops.pointwise("shl" if direction == "LEFT" else "shr", x, count)


@onnx("IsInf")
def is_infinite(x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    wanted = [-math.inf] * bool(detect_negative) + [math.inf] * bool(detect_positive)
    return functools.reduce(operator.or_, (equal(x, value) for value in wanted), ops.full(x.shape, False, BOOL))


def _folded(op: str, *parts: Node) -> Node:
    return ops.cast(functools.reduce(functools.partial(ops.pointwise, op), map(ops.widen, parts)), parts[0].dtype)


onnx("Sum")(functools.partial(_folded, "add"))
onnx("Max")(functools.partial(_folded, "maximum"))
onnx("Min")(functools.partial(_folded, "minimum"))
onnx("Mean")(lambda *parts: _folded("add", *parts) / len(parts))


@onnx("Dropout", ignores=("seed",))
def dropout(x: Node, ratio: Node | None = None, training: Node | None = None, draws: Node | None = None) -> list[Node]:
    """The reader adds `draws`, uniform in [0, 1), unless it knows that `training` is off."""
    if training is None or draws is None:
        return [x, ops.full(x.shape, True, BOOL)]
    share = ops.where(training, as_tensor(0.5 if ratio is None else ratio, draws.dtype), 0)
    is_kept = draws >= share
    return [ops.where(is_kept, x / ops.cast(1 - share, x.dtype), 0), is_kept]
