"""What optimizers and gradient scalers call: ops on lists of tensors. Several lists of results come end to end."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from devfw.ir import Node, ops
from devfw.lowering.aten import activations, creation, special, transcendental  # noqa: F401  (they fill the table)
from devfw.lowering.aten.arithmetic import lerp
from devfw.lowering.aten.common import Operand, absolute, aten, equal, expm1, log1p, sqrt, truth
from devfw.lowering.aten.promotion import for_arithmetic
from devfw.lowering.aten.reductions import reduce, vector_norm
from devfw.lowering.aten.views import unbind
from devfw.lowering.table import TABLE

Tensors = Sequence[Node]


def _for_each(lower: Callable[..., Node], *args: Any) -> list[Node]:
    """A list gives an argument for each call, and anything else is the same in all."""
    count = next(len(arg) for arg in args if isinstance(arg, tuple))
    return [
        lower(*row) for row in zip(*(arg if isinstance(arg, tuple) else [arg] * count for arg in args), strict=True)
    ]


def _with_listed_values(lower: Callable[..., Node], x: Tensors, a: Tensors, b: Tensors, values: Node) -> list[Node]:
    return _for_each(lower, x, a, b, tuple(unbind(values)))


_UNARY = (
    *("abs", "neg", "sign", "reciprocal", "sqrt", "rsqrt", "ceil", "floor", "round", "trunc", "frac", "max"),
    *("exp", "expm1", "log", "log2", "log10", "log1p", "sigmoid", "erf", "erfc", "lgamma", "zero", "copy"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
)
_WITH_NUMBERS = ("Scalar", "ScalarList")
# Each op on lists with its overloads, and the op that it applies to each tensor.
_LISTED: list[tuple[str, Sequence[str], str]] = [
    *((name, ["default"], f"{name}.default") for name in _UNARY),
    *((name, ["List", "Tensor", *_WITH_NUMBERS], f"{name}.Tensor") for name in ("add", "mul", "div")),
    *((name, ["List", *_WITH_NUMBERS], "maximum.default") for name in ("maximum", "clamp_min")),
    *((name, ["List", *_WITH_NUMBERS], "minimum.default") for name in ("minimum", "clamp_max")),
    *((name, ["List", *_WITH_NUMBERS], f"{name}.Tensor") for name in ("sub", "lerp")),
    *((name, _WITH_NUMBERS, f"{name}.default") for name in ("addcmul", "addcdiv")),
    ("pow", ["List", "ScalarAndTensor"], "pow.Tensor_Tensor"),
    ("pow", _WITH_NUMBERS, "pow.Tensor_Scalar"),
]
for _name, _overloads, _single in _LISTED:
    _names = [f"_foreach_{_name}.{overload}" for overload in _overloads]
    aten(*_names)(functools.partial(_for_each, TABLE[f"aten.{_single}"]))
for _name in ("addcmul", "addcdiv"):
    aten(f"_foreach_{_name}.Tensor")(functools.partial(_with_listed_values, TABLE[f"aten.{_name}.default"]))


@aten("_foreach_norm.Scalar")
def norms(tensors: Tensors, order: float = 2, dtype: Any = None) -> list[Node]:
    return [vector_norm(x, order, dtype=dtype) for x in tensors]


def _stepped(
    update: Callable[..., Sequence[Node]],
    lists: Sequence[Tensors],
    maximize: bool,
    scale: Node | None,
    overflowed: Node | None,
) -> list[Node]:
    """The new values of `lists`: weights, gradients, and the optimizer's state, of which any list may be empty.

    `update(index, weight, gradient, *state)` gives a new weight and state. After an overflow, nothing changes.
    """
    used = [tensors for tensors in lists if tensors]
    rows = []
    for index, old in enumerate(zip(*used, strict=True)):
        weight, grad, *state = map(ops.widen, old)
        grad = grad if scale is None else grad / ops.cast(ops.reshape(scale, ()), grad.dtype)
        weight, *state = update(index, weight, -grad if maximize else grad, *state)
        new = [ops.cast(value, x.dtype) for value, x in zip((weight, grad, *state), old, strict=True)]
        if overflowed is not None:
            new = [ops.where(truth(ops.reshape(overflowed, ())), *pair) for pair in zip(old, new, strict=True)]
        rows.append(new)
    return [x for column in zip(*rows, strict=True) for x in column]


def _number(value: Operand, like: Node) -> Node:
    return ops.reshape(for_arithmetic(value, like.dtype), ())


def _adam(
    decoupled: bool,
    weights: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    rate: Operand,
    beta1: float,
    beta2: float,
    decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    scale: Node | None = None,
    overflowed: Node | None = None,
) -> list[Node]:
    def update(index: int, weight: Node, grad: Node, mean: Node, square: Node, *peak: Node) -> list[Node]:
        if decay != 0 and decoupled:
            weight = weight * (1 - _number(rate, weight) * decay)
        elif decay != 0:
            grad = grad + weight * decay
        mean, square = lerp(mean, grad, _number(1 - beta1, mean)), square * beta2 + grad * grad * (1 - beta2)
        state = [mean, square, *(ops.maximum(old, square) for old in peak)]
        first, second = (_warmth(beta, _number(steps[index], weight)) for beta in (beta1, beta2))
        return [weight - _number(rate, weight) / first * mean / (sqrt(state[-1]) / sqrt(second) + eps), *state]

    return [
        *_stepped(update, [weights, grads, means, squares, peaks if amsgrad else ()], maximize, scale, overflowed),
        *(() if amsgrad else peaks),
    ]


def _warmth(beta: float, step: Node) -> Node:
    """`1 - beta ** step`, without the digits that a beta near 1 would lose in float32."""
    return -expm1(step * log1p(_number(beta - 1, step)))


aten("_fused_adam", "_fused_adam.tensor_lr")(functools.partial(_adam, False))
aten("_fused_adamw", "_fused_adamw.tensor_lr")(functools.partial(_adam, True))


@aten("_fused_sgd", "_fused_sgd.tensor_lr")
def sgd(
    weights: Tensors,
    grads: Tensors,
    velocities: Tensors,
    decay: float,
    momentum: float,
    rate: Operand,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first: bool,
    scale: Node | None = None,
    overflowed: Node | None = None,
) -> list[Node]:
    def update(_index: int, weight: Node, grad: Node, *velocity: Node) -> list[Node]:
        grad = grad + weight * decay if decay != 0 else grad
        state = [grad if is_first else old * momentum + grad * (1 - dampening) for old in velocity]
        if state:
            grad = grad + state[0] * momentum if nesterov else state[0]
        return [weight - _number(rate, weight) * grad, *state]

    return _stepped(update, [weights, grads, velocities], maximize, scale, overflowed)


@aten("_fused_adagrad", "_fused_adagrad.tensor_lr")
def adagrad(
    weights: Tensors,
    grads: Tensors,
    sums: Tensors,
    steps: Tensors,
    rate: Operand,
    rate_decay: float,
    decay: float,
    eps: float,
    maximize: bool,
    scale: Node | None = None,
    overflowed: Node | None = None,
) -> list[Node]:
    def update(index: int, weight: Node, grad: Node, total: Node) -> list[Node]:
        grad = grad + weight * decay if decay != 0 else grad
        total, slowing = total + grad * grad, 1 + (_number(steps[index], weight) - 1) * rate_decay
        return [weight - _number(rate, weight) / slowing * grad / (sqrt(total) + eps), total]

    return [*_stepped(update, [weights, grads, sums], maximize, scale, overflowed), *steps]


@aten("_amp_foreach_non_finite_check_and_unscale")
def unscale(grads: Tensors, overflowed: Node, factor: Node) -> list[Node]:
    for grad in grads:
        if grad.size:
            overflowed = ops.where(reduce("max", absolute(grad)) < math.inf, overflowed, 1)
    return [*(ops.cast(ops.widen(grad) * _number(factor, grad), grad.dtype) for grad in grads), overflowed]


@aten("_amp_update_scale")
def update_scale(
    scale: Node, successes: Node, overflowed: Node, growth: float, backoff: float, interval: int
) -> tuple[Node, Node]:
    failed, due = truth(ops.reshape(overflowed, ())), equal(successes + 1, interval)
    grown = ops.where(ops.reshape(due, ()) & (scale * growth < math.inf), scale * growth, scale)
    return ops.where(failed, scale * backoff, grown), ops.where(failed | due, 0, successes + 1)
