"""Sums, means, extremes and norms over axes."""

import functools
import math

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOATS, INT64, UINT8, DType
from devfw.ir.node import Scalar
from devfw.lowering.aten.arithmetic import fixed_power
from devfw.lowering.aten.common import Ints, absolute, aten, axis_of, equal, exp, log, sqrt, truth
from devfw.lowering.aten.promotion import floating, for_arithmetic

Dims = Ints | int | None


def axes_of(x: Node, dims: Dims) -> list[int]:
    """No dimensions at all means every one."""
    named = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    axes = [axis_of(x, dim) for dim in named]
    return axes if x.ndim else []


def _count(x: Node, dims: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes_of(x, dims))


def reduce(kind: str, x: Node, dims: Dims = None, keep: bool = False) -> Node:
    return ops.reduce(x, kind, axes_of(x, dims), keep=keep)


def accumulating(x: Node, dtype: DType | None) -> Node:
    """`x` in the type of its sum or product."""
    return ops.cast(x, dtype if dtype is not None else x.dtype if x.dtype in FLOATS else INT64)


@aten("sum.dim_IntList")
def total(x: Node, dims: Dims = None, keep: bool = False, dtype: DType | None = None) -> Node:
    return reduce("sum", accumulating(x, dtype), dims, keep)


def summed_to(x: Node, shape: Ints) -> Node:
    """The sum over the axes along which `shape` would be broadcast."""
    padded = (1,) * (x.ndim - len(shape)) + tuple(shape)
    return ops.reshape(ops.reduce(x, "sum", [axis for axis, size in enumerate(padded) if size == 1]), shape)


def channel_sums(x: Node) -> Node:
    """Over every axis but the second. Each image is summed apart, which gives work enough in any layout."""
    return ops.reduce(ops.reduce(x, "sum", range(2, x.ndim)), "sum", [0])


@aten("prod.dim_int")
def product(x: Node, dims: Dims = None, keep: bool = False, dtype: DType | None = None) -> Node:
    return reduce("prod", accumulating(x, dtype), dims, keep)


@aten("mean.dim")
def mean(x: Node, dims: Dims = None, keep: bool = False, dtype: DType | None = None) -> Node:
    x = accumulating(x, dtype)
    return ops.cast(reduce("sum", ops.widen(x), dims, keep) / _count(x, dims), x.dtype)


aten("sum")(lambda x, dtype=None: total(x, dtype=dtype))
aten("prod")(lambda x, dtype=None: product(x, dtype=dtype))
aten("mean")(lambda x, dtype=None: mean(x, dtype=dtype))
aten("amax", "max")(functools.partial(reduce, "max"))
aten("amin", "min")(functools.partial(reduce, "min"))
aten("argmax")(functools.partial(reduce, "argmax"))
aten("argmin")(functools.partial(reduce, "argmin"))


@aten("max.dim")
def max_with_index(x: Node, dim: int, keep: bool = False) -> tuple[Node, Node]:
    return reduce("max", x, dim, keep), reduce("argmax", x, dim, keep)


@aten("min.dim")
def min_with_index(x: Node, dim: int, keep: bool = False) -> tuple[Node, Node]:
    return reduce("min", x, dim, keep), reduce("argmin", x, dim, keep)


def _quantify(kind: str, x: Node, dims: Dims = None, keep: bool = False) -> Node:
    """Unlike in other reductions, an empty list of dimensions means none."""
    flags = truth(x)
    if dims != ():
        # An empty axis has no extreme, but it has a sum and a product with the right truth.
        flags = reduce(kind if x.size else {"max": "sum", "min": "prod"}[kind], flags, dims, keep)
    return ops.cast(flags, UINT8) if x.dtype == UINT8 else flags


aten("_is_any_true", "any", "any.dim", "any.dims")(functools.partial(_quantify, "max"))
aten("_is_all_true", "all", "all.dim", "all.dims")(functools.partial(_quantify, "min"))


def variance(x: Node, dims: Dims, correction: Scalar | None, keep: bool) -> Node:
    """In the widened type."""
    x = ops.widen(x)
    deviation = x - mean(x, dims, keep=True)
    freedom = max(_count(x, dims) - (1 if correction is None else correction), 0)
    return reduce("sum", deviation * deviation, dims, keep) / freedom


@aten("var.correction", "var.dim")
def var(x: Node, dims: Dims = None, correction: Scalar | None = None, keep: bool = False) -> Node:
    return ops.cast(variance(x, dims, correction, keep), x.dtype)


@aten("std.correction", "std.dim")
def std(x: Node, dims: Dims = None, correction: Scalar | None = None, keep: bool = False) -> Node:
    return ops.cast(sqrt(variance(x, dims, correction, keep)), x.dtype)


@aten("var_mean.correction")
def var_mean(x: Node, dims: Dims = None, correction: Scalar | None = None, keep: bool = False) -> tuple[Node, Node]:
    return var(x, dims, correction, keep), mean(x, dims, keep)


@aten("std_mean.correction")
def std_mean(x: Node, dims: Dims = None, correction: Scalar | None = None, keep: bool = False) -> tuple[Node, Node]:
    return std(x, dims, correction, keep), mean(x, dims, keep)


@aten("logsumexp")
def logsumexp(x: Node, dims: Dims, keep: bool = False) -> Node:
    dtype = floating(x.dtype)
    x = for_arithmetic(x, dtype)
    if not x.size:
        return ops.cast(log(reduce("sum", x, dims, keep)), dtype)
    top = reduce("max", x, dims, keep=True)
    top = ops.where(equal(absolute(top), math.inf), 0, top)
    shifted = log(reduce("sum", exp(x - top), dims, keep))
    return ops.cast(shifted + ops.reshape(top, shifted.shape), dtype)


@aten("linalg_vector_norm")
def vector_norm(x: Node, order: Scalar = 2, dims: Dims = None, keep: bool = False, dtype: DType | None = None) -> Node:
    x = accumulating(x, dtype)
    sizes = absolute(ops.widen(x))
    if math.isinf(order):
        norm = reduce("max" if order > 0 else "min", sizes, dims, keep)
    elif order == 0:
        norm = reduce("sum", ops.cast(truth(sizes), sizes.dtype), dims, keep)
    else:
        powers = reduce("sum", fixed_power(sizes, ops.constant(order, sizes.dtype)), dims, keep)
        norm = fixed_power(powers, ops.constant(1 / order, sizes.dtype))
    return ops.cast(norm, x.dtype)
