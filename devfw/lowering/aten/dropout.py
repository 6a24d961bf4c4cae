"""Layers that draw random numbers in training."""

import functools
import math

from devfw.ir import Node, ops
from devfw.ir.dtypes import BOOL
from devfw.lowering.aten.common import equal, require
from devfw.lowering.aten.creation import diagonal_number
from devfw.lowering.aten.distributions import successes
from devfw.lowering.aten.generator import draws, fractions
from devfw.lowering.aten.products import wide_matmul
from devfw.lowering.aten.views import repeat_each, transpose

_SELU_FLOOR = 1.7580993408473766  # The value that SELU nears far below zero, negated.


def _kept(key: Node, x: Node, probability: float, by_channel: bool) -> Node:
    require(not by_channel or x.ndim >= 2, "dropping channels needs at least two axes")
    return successes(key, x.shape[:2] + (1,) * (x.ndim - 2) if by_channel else x.shape, 1 - probability)


def _scaled(x: Node, kept: Node, probability: float) -> Node:
    """A product, as in torch, so a NaN that is dropped stays one."""
    wide = ops.widen(x)
    factor = ops.constant(1 / (1 - probability) if probability < 1 else 0, wide.dtype)
    return ops.cast(wide * ops.where(kept, factor, 0), x.dtype)


@draws("native_dropout")
def native_dropout(x: Node, probability: float, training: bool | None = None, *, key: Node) -> tuple[Node, Node]:
    if training is False:
        return x, ops.full(x.shape, True, BOOL)
    kept = _kept(key, x, probability, by_channel=False)
    return _scaled(x, kept, probability), kept


def _dropout(by_channel: bool, x: Node, probability: float, training: bool, *, key: Node) -> Node:
    return _scaled(x, _kept(key, x, probability, by_channel), probability) if training else x


def _alpha_dropout(by_channel: bool, x: Node, probability: float, training: bool, *, key: Node) -> Node:
    """What is dropped goes to SELU's floor, and then the mean and the variance are put back."""
    if not training or probability == 1:
        return _dropout(by_channel, x, probability, training, key=key)
    scale = ((_SELU_FLOOR**2 * probability + 1) * (1 - probability)) ** -0.5
    dropped = ops.where(_kept(key, x, probability, by_channel), ops.widen(x), -_SELU_FLOOR)
    return ops.cast((dropped + _SELU_FLOOR * probability) * scale, x.dtype)


for _prefix, _by_channel in (("", False), ("feature_", True)):
    draws(f"{_prefix}dropout", only_marked=True)(functools.partial(_dropout, _by_channel))
    draws(f"{_prefix}alpha_dropout", only_marked=True)(functools.partial(_alpha_dropout, _by_channel))


@draws("rrelu_with_noise_functional")
def rrelu(
    x: Node, noise: Node, low: float = 1 / 8, high: float = 1 / 3, training: bool = False, *_: object, key: Node
) -> tuple[Node, Node]:
    wide = ops.widen(x)
    drawn = fractions(key, x.shape, wide.dtype) * (high - low) + low
    slopes = ops.where(wide <= 0, drawn if training else ops.constant((low + high) / 2, wide.dtype), 1)
    return ops.cast(wide * slopes, x.dtype), ops.cast(slopes, noise.dtype) if training else noise


@draws("scaled_dot_product_attention", only_marked=True)
def attention_with_dropout(
    query: Node,
    keys: Node,
    values: Node,
    mask: Node | None,
    probability: float,
    causal: bool = False,
    scale: float | None = None,
    grouped: bool = False,
    *,
    key: Node,
) -> Node:
    if grouped:
        keys, values = (repeat_each(x, x.ndim - 3, query.shape[-3] // x.shape[-3]) for x in (keys, values))
    scores = wide_matmul(query, transpose(keys, -1, -2)) * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    if causal:
        scores = ops.where(diagonal_number(*scores.shape[-2:]) <= 0, scores, -math.inf)
    if mask is not None:
        scores = ops.where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + ops.cast(mask, scores.dtype)
    sees_nothing = equal(ops.reduce(scores, "max", [-1], keep=True), -math.inf)
    weights = _dropout(False, ops.where(sees_nothing, 0, ops.softmax(scores, -1)), probability, True, key=key)
    return ops.cast(wide_matmul(weights, ops.widen(values)), query.dtype)
