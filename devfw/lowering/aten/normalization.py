"""Softmax, and the layer, RMS, group and batch norms."""

import functools
import math

import numpy as np

from devfw.ir import Node, dtypes, ops
from devfw.ir.dtypes import FLOAT32, DType
from devfw.lowering.aten.common import Ints, along, at_least_1d, aten, equal, require, sqrt
from devfw.lowering.aten.reductions import channel_sums, mean, reduce, variance
from devfw.lowering.aten.views import flatten


def softmax(x: Node, dim: int, dtype: DType | None = None, *, log: bool = False) -> Node:
    rows = at_least_1d(x if dtype is None else ops.cast(x, dtype))
    return ops.reshape(ops.softmax(rows, dim, log=log), x.shape)


def _kernel_softmax(x: Node, dim: int, half_to_float: bool = False, *, log: bool = False) -> Node:
    return softmax(x, dim, FLOAT32 if half_to_float else None, log=log)


aten("softmax.int")(softmax)
aten("log_softmax.int")(functools.partial(softmax, log=True))
aten("_softmax")(_kernel_softmax)
aten("_log_softmax")(functools.partial(_kernel_softmax, log=True))


@aten("_safe_softmax")
def safe_softmax(x: Node, dim: int, dtype: DType | None = None) -> Node:
    """A row that is wholly masked gives zeros."""
    weights = softmax(x, dim, dtype)
    return ops.where(equal(reduce("max", x, dim, keep=True), -math.inf), 0, weights) if x.size else weights


def _affine(x: Node, weight: Node | None, bias: Node | None, dtype: DType) -> Node:
    x = x if weight is None else x * ops.cast(weight, x.dtype)
    return ops.cast(x if bias is None else x + ops.cast(bias, x.dtype), dtype)


def _per_channel(vector: Node | None, x: Node) -> Node | None:
    return None if vector is None else along(vector, 1, x.ndim)


def _statistics(x: Node, dims: Ints, eps: float, dtype: DType, *, keep: bool) -> tuple[Node, Node]:
    """The mean and the reciprocal deviation, which the native ops return for training."""
    return ops.cast(mean(ops.widen(x), dims, keep), dtype), ops.cast(1 / sqrt(variance(x, dims, 0, keep) + eps), dtype)


def _normalized(x: Node, shape: Ints, eps: float, *, center: bool) -> Node:
    require(x.shape[x.ndim - len(shape) :] == tuple(shape), f"{x} does not end in the sizes {list(shape)}")
    return ops.reshape(ops.norm(flatten(ops.widen(x), -len(shape)), eps, center=center), x.shape)


@aten("layer_norm")
def layer_norm(x: Node, shape: Ints, weight: Node | None, bias: Node | None, eps: float, *_: object) -> Node:
    return _affine(_normalized(x, shape, eps, center=True), weight, bias, x.dtype)


@aten("native_layer_norm")
def native_layer_norm(x: Node, shape: Ints, weight: Node | None, bias: Node | None, eps: float) -> tuple[Node, ...]:
    dtype = x.dtype if weight is None else weight.dtype
    return layer_norm(x, shape, weight, bias, eps), *_statistics(x, range(-len(shape), 0), eps, dtype, keep=True)


@aten("rms_norm")
def rms_norm(x: Node, shape: Ints, weight: Node | None = None, eps: float | None = None) -> Node:
    eps = float(np.finfo(dtypes.widened(x.dtype)).eps) if eps is None else eps
    return _affine(_normalized(x, shape, eps, center=False), weight, None, x.dtype)


@aten("_weight_norm_interface")
def weight_norm(direction: Node, length: Node, dim: int = 0) -> tuple[Node, Node]:
    """Every axis but `dim` is normalized. -1 means all. Also gives the norms."""
    wide = ops.widen(direction)
    norms = sqrt(ops.reduce(wide * wide, "sum", [axis for axis in range(wide.ndim) if axis != dim], keep=True))
    return ops.cast(wide * (ops.widen(length) / norms), direction.dtype), norms


aten("_weight_norm")(lambda *args: weight_norm(*args)[0])


def grouped(x: Node, groups: int) -> Node:
    return ops.reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))


@aten("group_norm")
def group_norm(x: Node, groups: int, weight: Node | None, bias: Node | None, eps: float, *_: object) -> Node:
    normalized = ops.reshape(ops.norm(grouped(ops.widen(x), groups), eps, center=True), x.shape)
    return _affine(normalized, _per_channel(weight, x), _per_channel(bias, x), x.dtype)


@aten("native_group_norm")
def native_group_norm(
    x: Node, weight: Node | None, bias: Node | None, _batch: int, _channels: int, _area: int, groups: int, eps: float
) -> tuple[Node, ...]:
    dtype = x.dtype if weight is None else weight.dtype
    return group_norm(x, groups, weight, bias, eps), *_statistics(grouped(x, groups), [2], eps, dtype, keep=False)


def _scale_and_shift(x: Node, weight: Node | None, bias: Node | None, center: Node, spread: Node, eps: float) -> Node:
    """`x * a + b`, where `a` and `b` fold into constants if the statistics are."""
    wide = ops.widen(x)
    scale = _affine(1 / sqrt(ops.cast(spread, wide.dtype) + eps), weight, None, wide.dtype)
    shift = _affine(-ops.cast(center, wide.dtype), scale, bias, wide.dtype)
    return _affine(wide, along(scale, 1, x.ndim), along(shift, 1, x.ndim), x.dtype)


@aten("_native_batch_norm_legit_no_training")
def inference_batch_norm(
    x: Node, weight: Node | None, bias: Node | None, center: Node, spread: Node, _momentum: float, eps: float
) -> tuple[Node, ...]:
    nothing = ops.full((0,), 0, x.dtype)
    return _scale_and_shift(x, weight, bias, center, spread, eps), nothing, nothing


def _batch_statistics(x: Node) -> tuple[Node, Node, int]:
    """Each channel's mean, its sum of squared deviations, and how many elements it has."""
    wide, count = ops.widen(x), math.prod((x.shape[0], *x.shape[2:]))
    center = channel_sums(wide) / count
    deviation = wide - along(center, 1, x.ndim)
    return center, channel_sums(deviation * deviation), count


@aten("_native_batch_norm_legit.no_stats")
def batch_norm_from_batch(
    x: Node, weight: Node | None, bias: Node | None, _training: bool, _momentum: float, eps: float
) -> tuple[Node, ...]:
    center, squares, count = _batch_statistics(x)
    if x.shape[0] == 1 and x.ndim > 2:  # So instance norm arrives. Its channels are rows, which the fused op takes.
        normalized = _normalized(x, x.shape[2:], eps, center=True)
        result = _affine(normalized, _per_channel(weight, x), _per_channel(bias, x), x.dtype)
    else:
        result = _scale_and_shift(x, weight, bias, center, squares / count, eps)
    dtype = x.dtype if weight is None else weight.dtype
    return result, ops.cast(center, dtype), ops.cast(1 / sqrt(squares / count + eps), dtype)


@aten("_native_batch_norm_legit_functional")
def tracking_batch_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    center: Node,
    spread: Node,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Node, ...]:
    """Also gives the next running mean and variance."""
    if not training:
        return *inference_batch_norm(x, weight, bias, center, spread, momentum, eps), center, spread

    def blend(old: Node, new: Node) -> Node:
        return ops.cast(ops.cast(old, new.dtype) * (1 - momentum) + new * momentum, old.dtype)

    batch_center, squares, count = _batch_statistics(x)
    tracked = blend(center, batch_center), blend(spread, squares / (count - 1))
    return *batch_norm_from_batch(x, weight, bias, training, momentum, eps), *tracked


@aten("batch_norm")
def batch_norm(
    x: Node,
    weight: Node | None,
    bias: Node | None,
    center: Node | None,
    spread: Node | None,
    training: bool,
    momentum: float,
    eps: float,
    *_: object,
) -> Node:
    if training or center is None or spread is None:
        return batch_norm_from_batch(x, weight, bias, training, momentum, eps)[0]
    return _scale_and_shift(x, weight, bias, center, spread, eps)
