"""Samples of distributions. A `generator` is ignored: whoever gives the `key` has consulted it."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from devfw.ir import Node, dtypes, ops
from devfw.ir.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT64, DType
from devfw.lowering.aten.common import Ints, Operand, cos, equal, exp, floor, iota, log, log1p, require, sin, sqrt
from devfw.lowering.aten.generator import draws, fractions, long_words, words
from devfw.lowering.aten.ordering import searchsorted, topk
from devfw.lowering.aten.promotion import as_tensor, floating, result_type

_NARROW_RANGE = 2**16  # Up to here, the remainder of 31 bits favours no value by more than a part in 32,768.


def _inner(key: Node, shape: Ints, dtype: DType, stream: int = 0) -> Node:
    """Numbers in (0, 1), as fine as the arithmetic on `dtype` allows."""
    return fractions(key, shape, dtypes.widened(dtype), stream=stream, inner=True)


def _gaussian(key: Node, shape: Ints, dtype: DType) -> Node:
    """Box and Muller's transform."""
    return sqrt(-2 * log(_inner(key, shape, dtype))) * cos((_inner(key, shape, dtype, 1) - 0.5) * math.tau)


def _remainders(key: Node, shape: Ints, count: Operand) -> Node:
    if not isinstance(count, Node) and count <= _NARROW_RANGE:
        return ops.cast(ops.pointwise("rem", words(key, shape) & (2**31 - 1), count), INT64)
    return ops.pointwise("rem", long_words(key, shape) & (2**63 - 1), count)


def _integers(key: Node, shape: Ints, dtype: DType, low: int, high: int | Node) -> Node:
    if isinstance(high, Node):
        return ops.cast(_remainders(key, shape, ops.reshape(ops.cast(high, INT64), ()) - low) + low, dtype)
    require(low < high, "the upper bound must lie above the lower")
    if dtype not in FLOATS:
        least, most = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        require(least <= low and high - 1 <= most, f"the bounds lie outside the range of {dtype}")
    if high - low < 2**63:
        return ops.cast(_remainders(key, shape, high - low) + low, dtype)
    drawn, wrapped = long_words(key, shape), high - low - 2**64
    return ops.cast(ops.where(drawn < low, drawn + wrapped, ops.where(drawn > high - 1, drawn - wrapped, drawn)), dtype)


def _factory(name: str, sample: Callable[..., Node], default: DType, bounds: int = 0, generator: bool = False) -> None:
    """Enter `name(*bounds, size, [generator], dtype)`, or for a name with "_like", `name(x, *bounds, ...)`."""

    def lower(*args: Any, key: Node) -> Node:
        given, (dtype, *_) = args[: bounds + 1], (*args[bounds + 1 + generator :], None)
        if "_like" in name:
            return sample(key, given[0].shape, given[0].dtype if dtype is None else dtype, *given[1:])
        return sample(key, given[-1], default if dtype is None else dtype, *given[:-1])

    draws(name)(lower)


def _rand(key: Node, shape: Ints, dtype: DType) -> Node:
    return ops.cast(fractions(key, shape, dtype), dtype)


def _randn(key: Node, shape: Ints, dtype: DType) -> Node:
    return ops.cast(_gaussian(key, shape, dtype), dtype)


def _below(key: Node, shape: Ints, dtype: DType, high: int | Node) -> Node:
    return _integers(key, shape, dtype, 0, high)


def _permutation(key: Node, count: Any, dtype: DType) -> Node:
    return ops.cast(ops.argsort(words(key, (count,)), 0), dtype)


for _plain, _with_generator, _sample, _default, _bounds in (
    ("rand", "rand.generator", _rand, FLOAT32, 0),
    ("rand_like", "rand_like.generator", _rand, FLOAT32, 0),
    ("randn", "randn.generator", _randn, FLOAT32, 0),
    ("randn_like", "randn_like.generator", _randn, FLOAT32, 0),
    ("randperm", "randperm.generator", _permutation, INT64, 0),
    ("randint", "randint.generator", _below, INT64, 1),
    ("randint_like", "randint_like.generator", _below, INT64, 1),
    ("randint_like.Tensor", "randint_like.Tensor_generator", _below, INT64, 1),
    ("randint.low", "randint.low_generator", _integers, INT64, 2),
    ("randint_like.low_dtype", "randint_like.low_generator_dtype", _integers, INT64, 2),
):
    _factory(_plain, _sample, _default, _bounds)
    _factory(_with_generator, _sample, _default, _bounds, generator=True)


@draws("random.from")
def random_from(x: Node, low: int, high: int | None = None, *_: object, key: Node) -> Node:
    """With no upper bound, it goes as far as the type holds every integer."""
    if high is None and x.dtype in FLOATS:
        high = 2 ** (ml_dtypes.finfo(x.dtype).nmant + 1) + 1
    elif high is None:
        high = 2 if x.dtype == BOOL else np.iinfo(x.dtype).max + 1
    return _integers(key, x.shape, x.dtype, low, high)


draws("random")(lambda x, *_, key: random_from(x, 0, key=key))
draws("random.to")(lambda x, high, *_, key: random_from(x, 0, high, key=key))


@draws("uniform")
def uniform(x: Node, low: float = 0.0, high: float = 1.0, *_: object, key: Node) -> Node:
    require(low <= high, "the upper bound must not lie below the lower")
    drawn = ops.cast(fractions(key, x.shape, x.dtype) * (high - low) + low, x.dtype)
    return ops.where(equal(drawn, as_tensor(high, x.dtype)), low, drawn)  # Rounding can reach the open end.


def _normal(key: Node, shape: Ints, dtype: DType, mean: Operand, deviation: Operand) -> Node:
    require(isinstance(deviation, Node) or deviation >= 0, "the standard deviation must not be negative")
    drawn = _gaussian(key, shape, dtype)
    return drawn * as_tensor(deviation, drawn.dtype) + as_tensor(mean, drawn.dtype)


@draws("normal_functional")
def normal_like(x: Node, mean: float = 0.0, deviation: float = 1.0, *_: object, key: Node) -> Node:
    return ops.cast(_normal(key, x.shape, x.dtype, mean, deviation), x.dtype)


@draws("normal.Tensor_Tensor", "normal.Tensor_float", "normal.float_Tensor")
def normal(mean: Operand, deviation: Operand = 1.0, *_: object, key: Node) -> Node:
    tensors = [x for x in (mean, deviation) if isinstance(x, Node)]
    shape, dtype = ops.broadcast_shapes(*(x.shape for x in tensors)), result_type(*tensors)
    return ops.cast(_normal(key, shape, dtype, mean, deviation), dtype)


@draws("normal.float_float")
def new_normal(
    mean: float, deviation: float, shape: Ints, _: None = None, dtype: DType | None = None, *_rest: object, key: Node
) -> Node:
    return normal_like(ops.full(shape, 0, FLOAT32 if dtype is None else dtype), mean, deviation, key=key)


@draws("log_normal")
def log_normal(x: Node, mean: float = 1.0, deviation: float = 2.0, *_: object, key: Node) -> Node:
    return ops.cast(exp(_normal(key, x.shape, x.dtype, mean, deviation)), x.dtype)


@draws("exponential")
def exponential(x: Node, rate: float = 1.0, *_: object, key: Node) -> Node:
    require(rate > 0, "the rate must be positive")
    return ops.cast(log(_inner(key, x.shape, x.dtype)) / -rate, x.dtype)


@draws("cauchy")
def cauchy(x: Node, median: float = 0.0, scale: float = 1.0, *_: object, key: Node) -> Node:
    require(scale > 0, "the scale must be positive")
    angle = (_inner(key, x.shape, x.dtype) - 0.5) * math.pi
    return ops.cast(sin(angle) / cos(angle) * scale + median, x.dtype)


@draws("geometric")
def geometric(x: Node, probability: float, *_: object, key: Node) -> Node:
    require(0 < probability < 1, "the probability must lie strictly between 0 and 1")
    drawn = _inner(key, x.shape, floating(x.dtype))
    return ops.cast(floor(log(drawn) / log1p(ops.constant(-probability, drawn.dtype))) + 1, x.dtype)


def successes(key: Node, shape: Ints, probability: Operand) -> Node:
    require(isinstance(probability, Node) or 0 <= probability <= 1, "the probability must lie between 0 and 1")
    return fractions(key, shape) < as_tensor(probability, FLOAT32)


@draws("bernoulli.p", "bernoulli.Tensor")
def bernoulli(x: Node, probability: Operand = 0.5, *_: object, key: Node) -> Node:
    return ops.cast(successes(key, x.shape, probability), x.dtype)


draws("bernoulli")(lambda x, *_, key: bernoulli(x, x, key=key))


@draws("multinomial")
def multinomial(weights: Node, count: int, replacement: bool = False, *_: object, key: Node) -> Node:
    """A row that is no distribution gets the index -1, which is the one fault that a graph can report."""
    require(weights.ndim in (1, 2) and weights.dtype in FLOATS, "the weights must be floats with one or two axes")
    weights, choices = ops.widen(weights), weights.shape[-1]
    require(count > 0 and choices >= (1 if replacement else count), "there are too few choices for these samples")
    if replacement and count > 1:
        # A sum taken in parallel may rise by a rounding error at a weight of zero, which must never be drawn.
        running = ops.scan(ops.where(weights > 0, ops.scan(weights, "sum", -1), 0), "max", -1)
        marks = fractions(key, (*weights.shape[:-1], count), weights.dtype) * ops.narrow(running, -1, choices - 1, 1)
        chosen = searchsorted(running, marks, right=True)
    else:
        chosen = topk(log(weights) - log(-log(_inner(key, weights.shape, weights.dtype))), count)[1]
    largest = ops.reduce(ops.where(weights >= 0, weights, math.inf), "max", [-1], keep=True)
    checked = ops.where((largest > 0) & (largest < math.inf), ops.cast(chosen, INT32), -1)
    return ops.gather(iota(choices, INT64), checked, 0)
