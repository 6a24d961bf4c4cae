"""Loss functions, and their gradients."""

from collections.abc import Callable
from typing import Any

from devfw.ir import Node, ops
from devfw.lowering.aten.activations import log_sigmoid, sigmoid
from devfw.lowering.aten.common import absolute, along, aten, clip, equal, iota, log, log1p, require
from devfw.lowering.aten.promotion import floating, for_arithmetic, result_type
from devfw.lowering.aten.reductions import mean, total
from devfw.lowering.aten.views import squeeze, unsqueeze

_NONE, _MEAN, _SUM = range(3)
Formula = Callable[..., Node]


def _reduced(losses: Node, reduction: int) -> Node:
    require(reduction in (_NONE, _MEAN, _SUM), f"unknown reduction {reduction}")
    return losses if reduction == _NONE else mean(losses) if reduction == _MEAN else total(losses)


def _enter(name: str, loss: Formula, slope: Formula | None, weights: int = 0) -> None:
    """A loss of each element, and its derivative. Both take (input, target, *weights, *what follows the reduction)."""

    def each(formula: Formula, args: tuple[Any, ...]) -> Node:
        dtype = floating(result_type(*args[:2]))
        tensors = [None if x is None else for_arithmetic(x, dtype) for x in args[: 2 + weights]]
        return formula(*tensors, *args[3 + weights :])

    def forward(*args: Any) -> Node:
        return ops.cast(_reduced(each(loss, args), args[2 + weights]), floating(result_type(*args[:2])))

    def backward(grad: Node, *args: Any) -> Node:
        assert slope is not None
        slopes = each(slope, args)
        share = ops.cast(grad, slopes.dtype) / (slopes.size if args[2 + weights] == _MEAN else 1)
        return ops.cast(slopes * share, result_type(*args[:2]))

    aten(name)(forward)
    if slope is not None:
        aten(f"{name}_backward")(backward)


def _weighted(x: Node, weight: Node | None) -> Node:
    return x if weight is None else x * weight


def _huber(x: Node, target: Node, delta: float) -> Node:
    gap = absolute(x - target)
    return ops.where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta))


def _smooth_l1(x: Node, target: Node, beta: float) -> Node:
    gap = absolute(x - target)
    return ops.where(gap < beta, 0.5 * gap * gap / beta, gap - 0.5 * beta)


def _cross_entropy(x: Node, target: Node, weight: Node | None) -> Node:
    return _weighted((target - 1) * ops.maximum(log1p(-x), -100) - target * ops.maximum(log(x), -100), weight)


def _cross_entropy_slope(x: Node, target: Node, weight: Node | None) -> Node:
    return _weighted((x - target) / ops.maximum(x * (1 - x), 1e-12), weight)


def _cross_entropy_of_logits(x: Node, target: Node, weight: Node | None, positive: Node | None) -> Node:
    emphasis = None if positive is None else (positive - 1) * target + 1
    return _weighted((1 - target) * x - _weighted(log_sigmoid(x), emphasis), weight)


_enter("mse_loss", lambda x, target: (x - target) * (x - target), lambda x, target: 2 * (x - target))
_enter("huber_loss", _huber, lambda x, target, delta: clip(x - target, -delta, delta))
_enter("smooth_l1_loss", _smooth_l1, lambda x, target, beta: clip((x - target) / beta, -1, 1))
_enter("soft_margin_loss", lambda x, sign: -log_sigmoid(x * sign), lambda x, sign: -sign * sigmoid(-x * sign))
_enter("binary_cross_entropy", _cross_entropy, _cross_entropy_slope, weights=1)
_enter("binary_cross_entropy_with_logits", _cross_entropy_of_logits, None, weights=2)


def _labels(x: Node, target: Node, weight: Node | None, ignored: int) -> tuple[int, Node, Node, Node]:
    """The axis of the classes. Then, with size 1 there: whether each target counts, its class and its weight."""
    axis = min(x.ndim - 1, 1)
    target = ops.reshape(ops.widen(target), (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
    counted = ~equal(target, ignored)
    classes = ops.where(counted, target, 0)
    shares = ops.constant(1, x.dtype) if weight is None else ops.gather(weight, classes, 0)
    return axis, counted, classes, ops.where(counted, ops.widen(shares), 0)


@aten("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(x: Node, target: Node, weight: Node | None, reduction: int, ignored: int) -> tuple[Node, Node]:
    axis, counted, classes, shares = _labels(x, target, weight, ignored)
    losses = squeeze(ops.where(counted, -ops.widen(ops.gather_elements(x, classes, axis)) * shares, 0), axis)
    whole = total(shares) if reduction != _NONE or x.ndim == 1 else ops.constant(0, x.dtype)
    loss = total(losses) / whole if reduction == _MEAN else _reduced(losses, reduction)
    return ops.cast(loss, x.dtype), ops.cast(whole, x.dtype)


@aten("nll_loss_backward", "nll_loss2d_backward")
def nll_loss_backward(
    grad: Node, x: Node, target: Node, weight: Node | None, reduction: int, ignored: int, whole: Node
) -> Node:
    axis, counted, classes, shares = _labels(x, target, weight, ignored)
    grad = ops.widen(ops.reshape(grad, classes.shape if reduction == _NONE else ()))
    slopes = ops.where(counted, -shares * (grad / ops.widen(whole) if reduction == _MEAN else grad), 0)
    chosen = equal(along(iota(x.shape[axis], classes.dtype), axis, x.ndim), classes)
    return ops.cast(ops.where(chosen, slopes, 0), x.dtype)


@aten("multi_margin_loss_backward")
def multi_margin_loss_backward(
    grad: Node, x: Node, target: Node, power: int, margin: float, weight: Node | None, reduction: int
) -> Node:
    rows = ops.widen(x if x.ndim == 2 else ops.reshape(x, (1, x.size)))
    _, _, classes, shares = _labels(rows, target, weight, -1)
    chosen = equal(iota(rows.shape[1], classes.dtype), classes)
    excess = margin - ops.gather_elements(rows, classes, 1) + rows
    slopes = ops.where((excess > 0) & ~chosen, shares if power == 1 else 2 * excess * shares, 0)
    slopes = ops.where(chosen, -total(slopes, 1, keep=True), slopes)
    share = ops.reshape(ops.widen(grad), (grad.size, 1)) / (rows.size if reduction == _MEAN else rows.shape[1])
    return ops.cast(ops.reshape(slopes * share, x.shape), x.dtype)


@aten("multilabel_margin_loss_backward")
def multilabel_margin_loss_backward(grad: Node, x: Node, target: Node, reduction: int, _is_target: Node) -> Node:
    """A row's targets end at its first -1, and one that is listed twice counts twice."""
    rows, target = (part if x.ndim == 2 else ops.reshape(part, (1, x.size)) for part in (ops.widen(x), target))
    listed = ops.where(ops.scan(target, "min", 1) >= 0, target, -1)
    times = total(ops.cast(equal(unsqueeze(listed, 1), unsqueeze(iota(rows.shape[1], listed.dtype), 1)), rows.dtype), 2)
    is_near = (1 - unsqueeze(rows, 2) + unsqueeze(rows, 1) > 0) & unsqueeze(equal(times, 0), 1)
    pairs = ops.where(is_near, unsqueeze(times, 2), 0)  # [row, target, other class]
    share = ops.reshape(ops.widen(grad), (grad.size, 1)) / (rows.size if reduction == _MEAN else rows.shape[1])
    return ops.cast(ops.reshape((total(pairs, 1) - total(pairs, 2)) * share, x.shape), x.dtype)
