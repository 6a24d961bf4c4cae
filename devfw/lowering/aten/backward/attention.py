"""Attention for training: the fused op forward, and a backward pass that works out the weights again."""

import math

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32, INT64
from devfw.lowering.aten.common import aten, require
from devfw.lowering.aten.creation import diagonal_number
from devfw.lowering.aten.normalization import safe_softmax
from devfw.lowering.aten.products import additive, attention, default_scale
from devfw.lowering.aten.reductions import summed_to
from devfw.lowering.aten.views import transpose


@aten("_scaled_dot_product_fused_attention_overrideable")
def forward(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    _debug: bool = False,
    scale: float | None = None,
) -> tuple[Node | int | None, ...]:
    """All results but the first are a device's notes for its own backward op. This one needs none, so they are zero."""
    result, state = attention(query, key, value, mask, dropout, causal, scale), ops.constant(0, INT64)
    notes = ops.full(result.shape[:-1], 0, FLOAT32)
    return result, notes, None, None, query.shape[-2], key.shape[-2], state, state, None


@aten("_scaled_dot_product_fused_attention_overrideable_backward")
def backward(
    grad: Node,
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None,
    _wanted: object,
    result: Node,
    _logsumexp: object,
    _query_starts: object,
    _key_starts: object,
    _most_queries: object,
    _most_keys: object,
    dropout: float,
    causal: bool,
    _seed: object,
    _offset: object,
    scale: float | None = None,
) -> tuple[Node | None, ...]:
    """The operands are [batch, heads, length, width]. Keys and values may have fewer heads than the queries."""
    require(dropout == 0, "attention with dropout needs random numbers")
    scale = default_scale(query) if scale is None else scale
    shape = (*query.shape[:-1], key.shape[-2])

    def by_key_head(x: Node) -> Node:
        rows = x.shape[-3] // key.shape[-3] * x.shape[-2]
        return ops.cast(ops.reshape(x, (*key.shape[:-2], rows, x.shape[-1])), query.dtype)

    def by_score(rows: Node, columns: Node) -> Node:
        return ops.reshape(ops.matmul(by_key_head(rows), transpose(columns, -2)), shape)

    scores = by_score(query, key) * scale
    if causal:
        scores = ops.where(diagonal_number(*shape[-2:]) <= 0, scores, -math.inf)
    weights = ops.softmax(scores, -1) if mask is None else safe_softmax(scores + additive(mask, scores.dtype), -1)
    expected = ops.reduce(ops.widen(grad) * ops.widen(result), "sum", [-1], keep=True)
    scores_grad = weights * (by_score(grad, value) - expected)
    query_grad = ops.reshape(ops.matmul(by_key_head(scores_grad), key), query.shape) * scale
    key_grad = ops.matmul(transpose(by_key_head(scores_grad), -2), by_key_head(query)) * scale
    value_grad = ops.matmul(transpose(by_key_head(weights), -2), by_key_head(grad))
    mask_grad = None if mask is None else ops.cast(summed_to(scores_grad, mask.shape), mask.dtype)
    return *(ops.cast(x, query.dtype) for x in (query_grad, key_grad, value_grad)), mask_grad
