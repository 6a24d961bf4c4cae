"""Matrix products and attention."""

import math

from devfw.ir import Node, dtypes, ops
from devfw.ir.dtypes import BOOL, INT32, DType
from devfw.ir.node import Scalar
from devfw.lowering.aten.arithmetic import scaled
from devfw.lowering.aten.common import aten, iota, require
from devfw.lowering.aten.views import flatten, repeat_each, squeeze, transpose, unsqueeze


def wide_matmul(a: Node, b: Node) -> Node:
    """torch's `matmul`, before the result is rounded."""
    product = ops.matmul(a if a.ndim > 1 else unsqueeze(a, 0), b if b.ndim > 1 else unsqueeze(b, 1))
    return squeeze(product, [axis for axis, operand in ((-2, a), (-1, b)) if operand.ndim == 1])


@aten("matmul", "mm", "bmm", "mv", "dot", "vdot")
def matmul(a: Node, b: Node) -> Node:
    return ops.cast(wide_matmul(a, b), a.dtype)


@aten("_int_mm")
def integer_matmul(a: Node, b: Node) -> Node:
    return ops.matmul(ops.cast(a, INT32), ops.cast(b, INT32))


@aten("linear")
def linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    product = wide_matmul(x, transpose(weight))
    return ops.cast(product if bias is None else product + ops.cast(bias, product.dtype), x.dtype)


def _added(bias: Node, product: Node, beta: Scalar, alpha: Scalar) -> Node:
    """With a `beta` of zero the bias is not read, so its NaNs do not spread."""
    product = scaled(product, alpha)
    return product + scaled(ops.cast(bias, product.dtype), beta) if beta else product


@aten("addmm", "baddbmm", "addmv")
def addmm(bias: Node, a: Node, b: Node, beta: Scalar = 1, alpha: Scalar = 1) -> Node:
    return ops.cast(_added(bias, wide_matmul(a, b), beta, alpha), a.dtype)


@aten("addbmm")
def addbmm(bias: Node, a: Node, b: Node, beta: Scalar = 1, alpha: Scalar = 1) -> Node:
    return ops.cast(_added(bias, ops.reduce(wide_matmul(a, b), "sum", [0]), beta, alpha), a.dtype)


@aten("bilinear")
def bilinear(first: Node, second: Node, weight: Node, bias: Node | None = None) -> Node:
    outer = unsqueeze(ops.widen(first), -1) * unsqueeze(ops.widen(second), -2)
    return ops.cast(linear(flatten(outer, -2), flatten(ops.widen(weight), 1), bias), first.dtype)


def default_scale(query: Node) -> float:
    return float(max(query.shape[-1], 1) ** -0.5)


def additive(mask: Node, dtype: DType) -> Node:
    """A mask of attention as what it adds to the scores."""
    return ops.where(mask, ops.constant(0, dtype), -math.inf) if mask.dtype == BOOL else ops.cast(mask, dtype)


@aten("scaled_dot_product_attention")
def attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    *_: object,
) -> Node:
    require(dropout == 0, "attention with dropout needs random numbers")
    operands = [query, key, value] if mask is None else [query, key, value, mask]
    rank = max(x.ndim for x in operands)
    batch = ops.broadcast_shapes(*(x.shape[:-3] for x in operands))
    query_heads, key_heads, value_heads = (math.prod(x.shape[-3:-2]) for x in (query, key, value))
    shared_heads = math.lcm(key_heads, value_heads)
    heads = shared_heads if query_heads == 1 else query_heads

    def four_axes(x: Node, heads: int | None = None) -> Node:
        x = ops.reshape(x, (1,) * (len(batch) + 3 - x.ndim) + x.shape)
        if heads is not None and heads != x.shape[-3]:
            x = repeat_each(x, x.ndim - 3, heads // x.shape[-3])
        if heads is not None or math.prod(x.shape[:-3]) != 1:
            x = ops.expand(x, batch + x.shape[-3:])
        return ops.reshape(x, (math.prod(x.shape[:-3]), *x.shape[-3:]))

    if mask is not None and mask.dtype == BOOL:
        mask = additive(mask, dtypes.widened(query.dtype))
    result = ops.attention(
        four_axes(query, heads),
        four_axes(key, shared_heads),
        four_axes(value, shared_heads),
        default_scale(query) if scale is None else scale,
        mask=None if mask is None else four_axes(mask),
        limit=iota(query.shape[-2]) + 1 if causal else None,
    )
    return ops.cast(ops.reshape(result, (*batch, *result.shape[1:])[-rank:]), query.dtype)
