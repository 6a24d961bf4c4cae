"""ONNX's attention and rotary embedding, and those of ONNX Runtime's optimised transformers."""

import math
from collections.abc import Sequence
from typing import Any

from devfw.ir import Node, dtypes, ops
from devfw.ir.dtypes import BOOL, INT32
from devfw.lowering.aten.common import along, clip, equal, iota, require, select, tanh
from devfw.lowering.aten.joins import stack
from devfw.lowering.aten.normalization import safe_softmax
from devfw.lowering.aten.products import wide_matmul
from devfw.lowering.aten.views import chunk, flatten, repeat_each, split_with_sizes, transpose, unflatten, unsqueeze
from devfw.lowering.onnx.entry import MICROSOFT, Number, onnx
from devfw.lowering.onnx.quantized import dequantized_columns, integer_product

_FILTER = -10000.0  # What ONNX Runtime adds to the score of a hidden key.


def _heads(x: Node, count: int) -> Node:
    """[B, L, H * D] as [B, H, L, D]. One of four axes is that already."""
    return x if x.ndim == 4 else transpose(unflatten(x, 2, (count, x.shape[2] // count)), 1, 2)


def _merged(x: Node, like: Node) -> Node:
    return ops.cast(flatten(transpose(x, 1, 2), 2), like.dtype)


def _after(past: Node | None, new: Node) -> Node:
    return new if past is None else ops.concat([past, new], 2)


def _added(*masks: Node | None) -> Node | None:
    given = [ops.widen(mask) for mask in masks if mask is not None]
    return sum(given[1:], given[0]) if given else None


def _hiding(shown: Node, like: Node, fill: float = -math.inf) -> Node:
    return ops.where(shown, ops.constant(0, dtypes.widened(like.dtype)), fill)


def _rows(x: Node) -> Node:
    """[B, L] or [L], to broadcast against scores."""
    return unsqueeze(unsqueeze(x, -2), -1)


@onnx("Attention", ignores=("softmax_precision",))
def attention(
    query: Node,
    key: Node,
    value: Node,
    mask: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    lengths: Node | None = None,
    *,
    outputs: int,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    is_causal: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    qk_matmul_output_mode: int = 0,
) -> list[Node]:
    q = _heads(query, q_num_heads)
    k, v = _after(past_key, _heads(key, kv_num_heads)), _after(past_value, _heads(value, kv_num_heads))
    scale, keys = q.shape[3] ** -0.5 if scale is None else scale, iota(k.shape[2])
    if mask is not None:
        mask = _hiding(mask, q) if mask.dtype == BOOL else ops.cast(mask, dtypes.widened(q.dtype))
        mask = ops.pad(mask, [(0, 0)] * (mask.ndim - 1) + [(0, k.shape[2] - mask.shape[-1])], -math.inf)
    limit = None if lengths is None else along(ops.cast(lengths, INT32), 0, 2)
    places = iota(q.shape[2]) + (
        limit - q.shape[2] if limit is not None else 0 if past_key is None else past_key.shape[2]
    )
    if is_causal or right_window_size >= 0:
        edge = ops.maximum(places + 1 + (0 if is_causal else right_window_size), 0)
        limit = ops.minimum(edge, k.shape[2] if limit is None else limit)
    if left_window_size >= 0:
        mask = _added(mask, _hiding(keys >= _rows(places - left_window_size), q))
    result = ops.attention(q, k, v, scale, mask=mask, limit=limit, softcap=max(softcap, 0))
    results = [ops.cast(result, q.dtype) if query.ndim == 4 else _merged(result, q), k, v]
    if outputs < 4:
        return results
    products = ops.matmul(q, transpose(repeat_each(k, 1, q.shape[1] // k.shape[1]), 2, 3)) * scale
    capped = tanh(products / softcap) * softcap if softcap > 0 else products
    biased = capped if mask is None else capped + mask
    biased = biased if limit is None else ops.where(keys < _rows(limit), biased, -math.inf)
    return [*results, ops.cast((products, capped, biased, safe_softmax(biased, -1))[qk_matmul_output_mode], q.dtype)]


def _rotated(x: Node, cos: Node, sin: Node, interleaved: int) -> Node:
    """`x` is [B, H, L, D], and the angles [B, L, half of what turns]."""
    half = cos.shape[-1]
    cos, sin = (ops.widen(unsqueeze(part, 1)) for part in (cos, sin))
    axis = -1 if interleaved else -2
    pairs = unflatten(ops.widen(ops.narrow(x, 3, 0, 2 * half)), 3, (half, 2) if interleaved else (2, half))
    signs = along(ops.constant([-1, 1], pairs.dtype), axis, 5)
    turned = pairs * unsqueeze(cos, axis) + ops.flip(pairs, axis) * (unsqueeze(sin, axis) * signs)
    return ops.concat([ops.cast(flatten(turned, 3), x.dtype), ops.narrow(x, 3, 2 * half, x.shape[3] - 2 * half)], 3)


@onnx("RotaryEmbedding")
def rotary_embedding(
    x: Node,
    cos: Node,
    sin: Node,
    places: Node | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Node:
    heads = _heads(x, num_heads)
    angles = (part if places is None else ops.gather(part, places, 0) for part in (cos, sin))
    cos, sin = (ops.narrow(part, -1, 0, rotary_embedding_dim // 2 or part.shape[-1]) for part in angles)
    result = _rotated(heads, cos, sin, interleaved)
    return result if x.ndim == 4 else _merged(result, x)


@onnx(MICROSOFT + "RotaryEmbedding", ignores=("scale",))
def rotary_embedding_from_start(
    x: Node,
    places: Node,
    cos: Node,
    sin: Node,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Node:
    """A single position is that of the first token."""
    if places.ndim < 2:
        places = along(iota(x.shape[-2], places.dtype), 1, 2) + places
    heads = num_heads or x.shape[-1] // (2 * cos.shape[-1])
    style = {"interleaved": interleaved, "rotary_embedding_dim": rotary_embedding_dim}
    return rotary_embedding(x, cos, sin, places, num_heads=heads, **style)


def _shown_keys(mask: Node, batch: int, keys: int) -> Node:
    """From lengths, from ends and then starts, or from a flag for each key or each pair."""
    if mask.ndim == 1:
        require(mask.size in (batch, 2 * batch, 3 * batch + 2), f"the mask {mask} does not fit the batch")
        shown = iota(keys) < along(ops.narrow(mask, 0, 0, batch), 0, 4)
        return (
            shown & (iota(keys) >= along(ops.narrow(mask, 0, batch, batch), 0, 4)) if mask.size == 2 * batch else shown
        )
    require(mask.ndim < 4, f"the mask {mask} has too many axes")
    return ops.reshape(mask, (mask.shape[0], 1, -1, mask.shape[-1])) > 0


def _attended(
    heads: Sequence[Node], mask: Node | None, bias: Node | None, scale: float, fill: float, unidirectional: int
) -> Node:
    q, k, v = heads
    hidden = None if mask is None else _hiding(_shown_keys(mask, q.shape[0], k.shape[2]), q, fill)
    limit = iota(q.shape[2]) + (k.shape[2] - q.shape[2] + 1) if unidirectional else None
    return _merged(ops.attention(q, k, v, scale or q.shape[3] ** -0.5, mask=_added(hidden, bias), limit=limit), q)


def _self_attention(
    projected: Node,
    mask: Node | None,
    past: Node | None,
    bias: Node | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
    unidirectional: int = 0,
    outputs: int,
) -> list[Node]:
    parts = split_with_sizes(projected, qkv_hidden_sizes, 2) if qkv_hidden_sizes else chunk(projected, 3, 2)
    q, k, v = (_heads(part, num_heads) for part in parts)
    if past is not None:
        k, v = _after(select(past, 0, 0), k), _after(select(past, 0, 1), v)
    result = _attended((q, k, v), mask, bias, scale, mask_filter_value, unidirectional)
    return [result, stack([k, v])] if outputs > 1 else [result]


@onnx(MICROSOFT + "Attention", also=_self_attention)
def fused_attention(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    score_bias: Node | None = None,
    **style: Any,
) -> list[Node]:
    projected = wide_matmul(x, weight) if bias is None else wide_matmul(x, weight) + ops.widen(bias)
    return _self_attention(ops.cast(projected, x.dtype), mask, past, score_bias, **style)


@onnx(MICROSOFT + "QAttention", also=_self_attention)
def quantized_attention(
    x: Node,
    weight: Node,
    bias: Node,
    x_scale: Node,
    weight_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    past: Node | None = None,
    **style: Any,
) -> list[Node]:
    projected = dequantized_columns(integer_product(x, weight, x_zero, weight_zero), x_scale, weight_scale, bias)
    return _self_attention(projected, mask, past, None, **style)


@onnx(MICROSOFT + "MultiHeadAttention")
def multi_head_attention(
    query: Node,
    key: Node | None = None,
    value: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    score_bias: Node | None = None,
    past_key: Node | None = None,
    past_value: Node | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
    unidirectional: int = 0,
) -> list[Node]:
    """The query may hold the key and the value too, or the key the value, along the fourth of five axes."""
    given = [x for x in (query, key, value) if x is not None]
    parts = [
        flatten(select(x, 3, at), 2) if x.ndim == 5 else x for x in given for at in range(math.prod(x.shape[3:-1]))
    ]
    if bias is not None:
        width = parts[0].shape[2]
        biases = split_with_sizes(bias, (width, width, bias.size - 2 * width))
        parts = [x + own if x.ndim == 3 else x for x, own in zip(parts, biases, strict=True)]
    q, k, v = (_heads(part, num_heads) for part in parts)
    k, v = _after(past_key, k), _after(past_value, v)
    return [_attended((q, k, v), mask, score_bias, scale, mask_filter_value, unidirectional), k, v]


def _written(past: Node | None, new: Node, start: Node, length: int) -> Node:
    """A cache of at least `length` entries: those of `past` before each row's `start`, then `new`, then zeros."""
    past = ops.narrow(new, 2, 0, 0) if past is None else past
    past = ops.pad(past, [(0, 0), (0, 0), (0, max(length - past.shape[2], 0)), (0, 0)])
    offset = _rows(iota(past.shape[2]) - start)
    fresh = ops.gather_elements(new, ops.expand(clip(offset, 0, new.shape[2] - 1), past.shape), 2)
    return ops.where(offset < 0, past, ops.where(offset < new.shape[2], fresh, 0))


@onnx(MICROSOFT + "GroupQueryAttention", ignores=("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon"))
def group_query_attention(
    query: Node,
    key: Node | None,
    value: Node | None,
    past_key: Node | None,
    past_value: Node | None,
    last_places: Node,
    length: Number,
    cos: Node | None = None,
    sin: Node | None = None,
    place_ids: Node | None = None,
    score_bias: Node | None = None,
    sinks: Node | None = None,
    *,
    outputs: int,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    causal: int = 1,
) -> list[Node]:
    if key is None or value is None:
        counts = num_heads, kv_num_heads, kv_num_heads
        q, k, v = split_with_sizes(_heads(query, sum(counts)), counts, 1)
    else:
        q, k, v = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    # The first prompt may be padded at its end, and so be longer than a row's tokens.
    start = ops.maximum(along(flatten(last_places), 0, 2) + 1 - q.shape[2], 0)
    places = start + iota(q.shape[2])
    if do_rotary and cos is not None and sin is not None:
        cos, sin = (ops.gather(part, places if place_ids is None else place_ids, 0) for part in (cos, sin))
        q, k = (_rotated(x, cos, sin, rotary_interleaved) for x in (q, k))
    caches = k, v = _written(past_key, k, start, length), _written(past_value, v, start, length)
    limit, keys = (places if causal else along(flatten(last_places), 0, 2)) + 1, k.shape[2]
    window = _hiding(iota(keys) >= _rows(limit - local_window_size), q) if local_window_size > 0 else None
    if score_bias is not None:
        score_bias = ops.pad(score_bias, [(0, 0)] * 3 + [(0, keys - score_bias.shape[3])])
    mask = _added(window, score_bias)
    if sinks is not None or smooth_softmax == 1:  # A sink is a further key, with a score of its own and no value.
        k, v = (ops.pad(x, [(0, 0), (0, 0), (1, 0), (0, 0)]) for x in (k, v))
        mask = None if mask is None else ops.pad(ops.expand(mask, (*mask.shape[:-1], keys)), [(0, 0)] * 3 + [(1, 0)])
        sunk = None if sinks is None else ops.where(equal(iota(keys + 1), 0), along(sinks, 1, 4), 0)
        mask, limit = _added(mask, sunk), limit + 1
    result = ops.attention(q, k, v, scale or q.shape[3] ** -0.5, mask=mask, limit=limit, softcap=softcap)
    return [_merged(result, query), *caches][:outputs]
