"""Operators that combine or normalize along axes."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from devfw.ir import Node, dtypes, ops
from devfw.ir.dtypes import BOOL, FLOAT32, FLOATS
from devfw.lowering.aten import activations, normalization, reductions
from devfw.lowering.aten.common import absolute, along, axis_of, equal, exp, iota, log, log1p, replaced, require, sqrt
from devfw.lowering.aten.views import flatten
from devfw.lowering.onnx.entry import MICROSOFT, Number, Numbers, onnx

Reduction = Callable[[Node, Sequence[int]], Node]  # It keeps the axes.


def _sum(x: Node, axes: Sequence[int]) -> Node:
    return ops.reduce(x, "sum", axes, keep=True)


def _mean(x: Node, axes: Sequence[int]) -> Node:
    return _sum(x, axes) / math.prod(x.shape[axis] for axis in axes)


def _extreme(kind: str, x: Node, axes: Sequence[int]) -> Node:
    if x.size:
        return ops.reduce(x, kind, axes, keep=True)
    limits = (-math.inf, math.inf) if x.dtype in FLOATS else (0, 1) if x.dtype == BOOL else _limits(x)
    return ops.full(_sum(x, axes).shape, limits[kind == "min"], x.dtype)


def _limits(x: Node) -> tuple[int, int]:
    return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max


def _as_float(x: Node) -> Node:
    return x if x.dtype in FLOATS else ops.cast(x, FLOAT32)


def _reduce(
    reduction: Reduction, x: Node, axes: Numbers | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Node:
    reduced = {axis_of(x, int(axis)) for axis in axes or (() if noop_with_empty_axes else range(x.ndim))}
    result = ops.cast(reduction(ops.widen(x), sorted(reduced) if x.ndim else []), x.dtype)
    return result if keepdims else ops.reshape(result, [n for axis, n in enumerate(x.shape) if axis not in reduced])


_REDUCTIONS: dict[str, Reduction] = {
    "Sum": _sum,
    "Mean": _mean,
    "Prod": lambda x, axes: ops.reduce(x, "prod", axes, keep=True),
    "Max": functools.partial(_extreme, "max"),
    "Min": functools.partial(_extreme, "min"),
    "L1": lambda x, axes: _sum(absolute(x), axes),
    "L2": lambda x, axes: sqrt(_as_float(_sum(x * x, axes))),
    "SumSquare": lambda x, axes: _sum(x * x, axes),
    "LogSum": lambda x, axes: log(_as_float(_sum(x, axes))),
    "LogSumExp": lambda x, axes: reductions.logsumexp(x, axes, True) if axes else x,
}
for _name, _reduction in _REDUCTIONS.items():
    onnx(f"Reduce{_name}")(functools.partial(_reduce, _reduction))

onnx("GlobalAveragePool")(lambda x: _reduce(_mean, x, range(2, x.ndim), noop_with_empty_axes=1))
onnx("GlobalMaxPool")(lambda x: _reduce(_REDUCTIONS["Max"], x, range(2, x.ndim), noop_with_empty_axes=1))
onnx("GlobalLpPool")(lambda x, *, p=2: reductions.vector_norm(x, p, range(2, x.ndim), True))


def _position(kind: str, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
    found = ops.reduce(ops.flip(x, axis) if select_last_index else x, kind, [axis], keep=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


onnx("ArgMax")(functools.partial(_position, "argmax"))
onnx("ArgMin")(functools.partial(_position, "argmin"))


def _running(kind: str, x: Node, axis: Number, *, exclusive: int = 0, reverse: int = 0) -> Node:
    axis = axis_of(x, int(axis))
    result = ops.scan(ops.flip(x, axis) if reverse else x, kind, axis)
    if exclusive:
        widths = [(int(other == axis), 0) for other in range(x.ndim)]
        result = ops.narrow(ops.pad(result, widths, int(kind == "prod")), axis, 0, x.shape[axis])
    return ops.flip(result, axis) if reverse else result


onnx("CumSum")(functools.partial(_running, "sum"))
onnx("CumProd")(functools.partial(_running, "prod"))


def _on_rows(function: Callable[[Node, int], Node], x: Node, *, opset: int, axis: int | None = None) -> Node:
    """Before opset 13, a row is all the axes from `axis` on."""
    if opset >= 13:
        return function(x, -1 if axis is None else axis)
    return ops.reshape(function(flatten(x, 1 if axis is None else axis), -1), x.shape)


def _hardmax(x: Node, axis: int) -> Node:
    best = ops.reduce(x, "argmax", [axis], keep=True)
    return ops.cast(equal(along(iota(x.shape[axis], best.dtype), axis, x.ndim), best), x.dtype)


def _log_softmax(x: Node, axis: int) -> Node:
    """ONNX asks for the digits of a logarithm near 0, which the fused op loses by adding the largest term's 1."""
    wide = ops.widen(x)
    shifted = wide - _extreme("max", wide, [axis])
    return ops.cast(shifted - log1p(_sum(exp(shifted) - _hardmax(wide, axis), [axis])), x.dtype) if x.size else x


softmax = onnx("Softmax")(functools.partial(_on_rows, ops.softmax))
onnx("LogSoftmax")(functools.partial(_on_rows, _log_softmax))
onnx("Hardmax")(functools.partial(_on_rows, _hardmax))


@onnx("LpNormalization")
def lp_normalization(x: Node, *, axis: int = -1, p: int = 2) -> Node:
    length = reductions.vector_norm(ops.widen(x), p, [axis], True)
    return ops.cast(ops.where(equal(length, 0), 0, ops.widen(x) / length), x.dtype)


def _normalized(x: Node, scale: Node, bias: Node | None, axis: int, epsilon: float, *, center: bool) -> Node:
    """In the widened type."""
    result = ops.reshape(ops.norm(flatten(ops.widen(x), axis), epsilon, center=center), x.shape)
    result = result * ops.cast(scale, result.dtype)
    return result if bias is None else result + ops.cast(bias, result.dtype)


def _statistics(x: Node, axis: int, epsilon: float, *, center: bool) -> tuple[Node, Node]:
    """The mean, and the reciprocal deviation."""
    x, axes = ops.widen(x), range(axis_of(x, axis), x.ndim)
    deviation = x - _mean(x, axes) if center else x
    return ops.cast(_mean(x, axes), FLOAT32), ops.cast(1 / sqrt(_mean(deviation * deviation, axes) + epsilon), FLOAT32)


@onnx("LayerNormalization", ignores=("stash_type",))
def layer_norm(
    x: Node, scale: Node, bias: Node | None = None, *, outputs: int = 1, axis: int = -1, epsilon: float = 1e-5
) -> list[Node]:
    result = ops.cast(_normalized(x, scale, bias, axis, epsilon, center=True), x.dtype)
    return [result, *(_statistics(x, axis, epsilon, center=True) if outputs > 1 else ())]


@onnx("RMSNormalization", "SimplifiedLayerNormalization", ignores=("stash_type",))
def rms_norm(x: Node, scale: Node, *, outputs: int = 1, axis: int = -1, epsilon: float = 1e-5) -> list[Node]:
    result = ops.cast(_normalized(x, scale, None, axis, epsilon, center=False), scale.dtype)
    return [result, *(_statistics(x, axis, epsilon, center=False)[1:] if outputs > 1 else ())]


def _skip_norm(parts: Sequence[Node | None], scale: Node, shift: Node | None, eps: float, center: bool) -> list[Node]:
    total = functools.reduce(Node.__add__, (ops.widen(part) for part in parts if part is not None))
    result = ops.cast(_normalized(total, scale, shift, -1, eps, center=center), scale.dtype)
    return [result, *_statistics(total, -1, eps, center=center), ops.cast(total, scale.dtype)]


@onnx(MICROSOFT + "SkipLayerNormalization")
def skip_layer_norm(
    x: Node, skip: Node, scale: Node, shift: Node | None = None, bias: Node | None = None, *, epsilon: float = 1e-12
) -> list[Node]:
    return _skip_norm((x, bias, skip), scale, shift, epsilon, True)


@onnx(MICROSOFT + "SkipSimplifiedLayerNormalization")
def skip_rms_norm(x: Node, skip: Node, scale: Node, bias: Node | None = None, *, epsilon: float = 1e-12) -> list[Node]:
    return _skip_norm((x, bias, skip), scale, None, epsilon, False)


@onnx(MICROSOFT + "EmbedLayerNormalization", ignores=("mask_index_type",))
def embed_layer_norm(
    ids: Node,
    segment_ids: Node | None,
    words: Node,
    places: Node,
    segments: Node | None,
    scale: Node,
    shift: Node,
    mask: Node | None = None,
    place_ids: Node | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Node]:
    lookups = (words, ids), (places, iota(ids.shape[1]) if place_ids is None else place_ids), (segments, segment_ids)
    rows = [ops.gather(table, index, 0) for table, index in lookups if table is not None and index is not None]
    result, *_, total = _skip_norm(rows, scale, shift, epsilon, True)
    return [result, ops.full(ids.shape[:1], 0, dtypes.INT32) if mask is None else ops.reduce(mask, "sum", [1]), total]


@onnx("InstanceNormalization")
def instance_norm(x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5) -> Node:
    return normalization.group_norm(x, x.shape[1], scale, bias, epsilon)


@onnx("GroupNormalization", ignores=("stash_type",))
def group_norm(x: Node, scale: Node, bias: Node, *, num_groups: int, epsilon: float = 1e-5) -> Node:
    """Opset 18 has a scale and a bias for each group, and later ones for each channel."""
    scale, bias = (flatten(ops.expand(along(v, 0, 2), (v.size, x.shape[1] // v.size))) for v in (scale, bias))
    return normalization.group_norm(x, num_groups, scale, bias, epsilon)


@onnx(MICROSOFT + "GroupNorm")
def fused_group_norm(
    x: Node, scale: Node, bias: Node, *, groups: int, activation: int, channels_last: int = 1, epsilon: float = 1e-5
) -> Node:
    channels = -1 if channels_last else 1
    result = normalization.group_norm(ops.move_axis(ops.widen(x), channels, 1), groups, scale, bias, epsilon)
    return ops.move_axis(ops.cast(activations.silu(result) if activation else result, x.dtype), 1, channels)


@onnx("BatchNormalization")
def batch_norm(
    x: Node,
    scale: Node,
    bias: Node,
    mean: Node,
    variance: Node,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[Node]:
    rows = x if spatial else flatten(x, 1)
    result = normalization.batch_norm(rows, scale, bias, mean, variance, bool(training_mode), 0, epsilon)
    if not training_mode:
        return [ops.reshape(result, x.shape)]
    axes = [0, *range(2, x.ndim)]
    news = reductions.mean(ops.widen(x), axes), reductions.variance(x, axes, 0, False)
    pairs = zip((mean, variance), news, strict=True)
    return [result, *(old * momentum + ops.cast(new, old.dtype) * (1 - momentum) for old, new in pairs)]


@onnx("LRN")
def local_response_norm(x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Node:
    require(x.ndim > 2, f"{x} is no image")
    wide = ops.widen(x)
    squares = ops.reshape(wide * wide, replaced(x.shape[:2], 2, math.prod(x.shape[2:])))
    sums = ops.pool(squares, "sum", [size], [1], [((size - 1) // 2, size // 2)], [1])
    return ops.cast(wide * ops.pointwise("pow", bias + ops.reshape(sums, x.shape) * (alpha / size), -beta), x.dtype)
