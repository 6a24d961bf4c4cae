"""What each op means, in numpy. Plain rather than fast: this is the oracle for every backend."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from devfw.errors import index_out_of_range
from devfw.ir import dtypes
from devfw.ir.dtypes import FLOAT64, FLOATS, INT64, Array
from devfw.ir.node import Node, Shape


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.flat), FLOAT64, x.size).reshape(x.shape)


def _div(a: Array, b: Array) -> Any:
    return a / b if a.dtype in FLOATS else (a - np.fmod(a, b)) // b


def _pow(a: Array, b: Array) -> Any:
    if a.dtype in FLOATS:
        # numpy takes a square root for an exponent of 0.5 that is a scalar, which differs at -inf.
        return np.power(*(np.array(side, ndmin=1) for side in np.broadcast_arrays(a, b))).reshape(
            np.broadcast(a, b).shape
        )
    return np.where(b >= 0, np.power(a, np.maximum(b, 0)), np.where(np.abs(a) == 1, np.power(a, b & 1), 0))


_POINTWISE: dict[str, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in ("abs", "floor", "trunc", "sqrt", "exp", "expm1", "log", "log1p", "sin", "cos")},
    **{op: getattr(np, op) for op in ("tanh", "isnan", "add", "maximum", "minimum", "where")},
    "neg": np.negative,
    "round": np.rint,
    "erf": _erf,
    "not": np.invert,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _div,
    "rem": np.fmod,
    "pow": _pow,
    "atan2": np.arctan2,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
}
_COMBINE: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}


def _wide(x: Array) -> Array:
    return dtypes.convert(x, dtypes.widened(x.dtype))


def _exact(x: Array) -> Array:
    return x.astype(FLOAT64) if x.dtype in FLOATS else x


def _slice(node: Node, x: Array) -> Array:
    axis, start, step = node.attrs["axis"], node.attrs["start"], node.attrs["step"]
    before = (slice(None),) * axis
    return x[(*before, slice(start, None, step))][(*before, slice(node.shape[axis]))]


def _checked(node: Node, x: Array, indices: Array) -> Array:
    size = x.shape[node.attrs["axis"]]
    if indices.min() < 0 or indices.max() >= size:
        raise index_out_of_range(node.source, size)
    return indices


def _scatter(node: Node, x: Array, indices: Array, updates: Array) -> Array:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[node.attrs["axis"]] = _checked(node, x, indices)
    result = x.copy()
    if node.attrs["combine"] == "replace":
        # numpy walks index arrays in their memory order, so flatten them to make the last update win.
        result[tuple(place.ravel() for place in np.broadcast_arrays(*places))] = updates.ravel()
    else:
        combine: Any = _POINTWISE[node.attrs["combine"]]
        combine.at(result, tuple(places), updates)
    return result


def _reduce(node: Node, x: Array) -> Any:
    kind = node.attrs["kind"]
    if kind in _COMBINE:
        return _COMBINE[kind].reduce(_exact(x), axis=-1, keepdims=True)
    return (np.argmax if kind == "argmax" else np.argmin)(x, axis=-1, keepdims=True)


def _argsort(node: Node, x: Array) -> Any:
    if node.attrs["descending"]:
        return x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
    return np.argsort(x, kind="stable")


def _softmax(node: Node, x: Array) -> Any:
    shifted = _exact(x) - x.max(-1, keepdims=True)
    total = np.exp(shifted).sum(-1, keepdims=True)
    return shifted - np.log(total) if node.attrs["log"] else np.exp(shifted) / total


def _norm(node: Node, x: Array) -> Any:
    x = _exact(x)
    if node.attrs["center"]:
        x = x - x.mean(-1, keepdims=True)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + node.attrs["eps"])


def _taps(node: Node, x: Array, window: Shape, fill: float) -> Iterator[tuple[Shape, Array]]:
    """For each position in the window, the element of `x` that it covers at every output pixel."""
    padded = np.pad(x, ((0, 0), *node.attrs["padding"], (0, 0)), constant_values=fill)
    for tap in itertools.product(*map(range, window)):
        axes = zip(tap, node.attrs["dilation"], node.attrs["stride"], node.shape[1:-1], strict=True)
        ranges = (slice(at * gap, at * gap + (size - 1) * step + 1, step) for at, gap, step, size in axes)
        yield tap, padded[(slice(None), *ranges)]


def _conv(node: Node, x: Array, weight: Array) -> Array:
    groups, depth = node.attrs["groups"], weight.shape[-1]
    filters = _wide(weight).reshape(groups, -1, *weight.shape[1:])
    total = np.zeros((groups, node.size // node.shape[-1], filters.shape[1]), node.dtype)
    for tap, pixels in _taps(node, _wide(x), weight.shape[1:-1], 0):
        rows = pixels.reshape(-1, groups, depth).transpose(1, 0, 2)
        columns = np.ascontiguousarray(np.moveaxis(filters, (0, 1), (-3, -2))[tap]).transpose(0, 2, 1)
        total += rows * columns if depth == 1 else rows @ columns
    return total.transpose(1, 0, 2).reshape(node.shape)


def _pool(node: Node, x: Array) -> Any:
    kind, window = node.attrs["kind"], node.attrs["window"]
    if kind == "sum":
        return sum(pixels for _, pixels in _taps(node, _exact(x), window, 0))
    lowest = -math.inf if x.dtype in FLOATS else np.iinfo(x.dtype).min
    positions = np.arange(math.prod(x.shape[1:-1])).reshape(1, *x.shape[1:-1], 1)
    best, best_at = np.full(node.shape, lowest, x.dtype), np.full(node.shape, -1, INT64)
    for (_, pixels), (_, at) in zip(_taps(node, x, window, lowest), _taps(node, positions, window, -1), strict=True):
        if kind == "argmax":
            best_at = np.where((at >= 0) & ((pixels > best) | (pixels != pixels) | (best_at < 0)), at, best_at)
        best = np.maximum(best, pixels)
    return best if kind == "max" else best_at


def _attention(node: Node, q: Array, k: Array, v: Array, *rest: Array) -> Any:
    extras = dict(zip(node.attrs["extras"], rest, strict=True))
    k, v = (np.repeat(_wide(x), q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = _wide(q) @ k.swapaxes(-1, -2) * node.attrs["scale"]
    if cap := node.attrs["softcap"]:
        scores = np.tanh(scores / cap) * cap
    scores = scores + extras.get("mask", 0)
    if "limit" in extras:
        scores = np.where(np.arange(k.shape[2]) < extras["limit"][:, None, :, None], scores, -math.inf)
        v = np.where(np.arange(k.shape[2])[:, None] < extras["limit"].max(-1)[:, None, None, None], v, 0)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - np.where(top == -math.inf, 0, top))
    total = weights.sum(-1, keepdims=True)
    return weights @ v / np.where(total == 0, 1, total)


def _dequantize(node: Node, codes: Array, scales: Array, *rest: Array) -> Any:
    bits, extras = node.attrs["bits"], dict(zip(node.attrs["extras"], rest, strict=True))
    if bits < 8:
        codes = np.stack([codes & 15, codes >> 4], axis=-1)
    if "high" in extras:
        shifts = np.arange(0, 8, bits - 4, dtype=codes.dtype).reshape(-1, 1, 2)
        high = extras["high"].reshape(-1, 1, 4, 1) >> shifts & 2 ** (bits - 4) - 1
        codes = codes | high.reshape(codes.shape) << 4
    groups, scales = codes.reshape(*scales.shape, -1).astype(node.dtype), _wide(scales)[..., None]
    if "offsets" in extras:
        return (groups * scales + _wide(extras["offsets"])[..., None]).reshape(node.shape)
    return ((groups - 2 ** (bits - 1)) * scales).reshape(node.shape)


_OTHERS: dict[str, Any] = {
    "size": lambda node, _: int(node.attrs["value"]),
    "cast": lambda node, x: dtypes.convert(x, node.dtype),
    "reshape": lambda node, x: x.reshape(node.shape),
    "permute": lambda node, x: x.transpose(node.attrs["axes"]),
    "expand": lambda node, x: np.broadcast_to(x, node.shape),
    "slice": _slice,
    "concat": lambda node, *parts: np.concatenate(parts, node.attrs["axis"]),
    "pad": lambda node, x: np.pad(x, node.attrs["widths"], constant_values=np.array(node.attrs["value"], x.dtype)),
    "gather": lambda node, x, indices: np.take(x, _checked(node, x, indices), node.attrs["axis"]),
    "gather_elements": lambda node, x, indices: np.take_along_axis(x, _checked(node, x, indices), node.attrs["axis"]),
    "scatter": _scatter,
    "reduce": _reduce,
    "scan": lambda node, x: _COMBINE[node.attrs["kind"]].accumulate(_exact(x), axis=-1),
    "argsort": _argsort,
    "softmax": _softmax,
    "norm": _norm,
    "matmul": lambda node, a, b: _wide(a) @ _wide(b),
    "conv": _conv,
    "pool": _pool,
    "attention": _attention,
    "dequantize": _dequantize,
}


def apply(node: Node, *operands: Array) -> Array:
    """The value of `node`, given the values of its inputs. It may be a view of one of them."""
    with np.errstate(all="ignore"):
        result = _POINTWISE[node.op](*operands) if node.op in _POINTWISE else _OTHERS[node.op](node, *operands)
        return np.asarray(result).astype(node.dtype, copy=False)
