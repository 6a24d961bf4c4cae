"""Attention as torch's fused kernels take it: one mask of the operands' type, and a key head for each query head."""

import functools
import math

import numpy as np

from devfw.ir import Graph, Node, ops
from devfw.ir.dtypes import INT32, DType
from devfw_cuda.rewrites.nodes import value_of

# The kernels multiply a mask by log2(e), which would turn the lowest float32, a common mask, into -inf.
_LOWEST_MASK = -(2.0**126)


def adapt_attention(graph: Graph) -> Graph:
    mask_for = functools.cache(_mask)  # The layers of a model share their masks.
    filled_for = functools.cache(_filled)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op != "attention":
            return ops.rebuild(node, inputs)
        q, k, v = inputs[:3]
        extras = dict(zip(node.attrs["extras"], map(_unexpanded, inputs[3:]), strict=True))
        mask, limit = extras.get("mask"), extras.get("limit")
        is_causal = mask is None and limit is not None and _is_causal(limit, q.shape[2], k.shape[2])
        if limit is not None and not (ops.is_fixed(limit) and value_of(limit).max(-1).min() >= k.shape[2]):
            is_filled = filled_for(limit, k.shape[2])
            k, v = (Node("where", (is_filled, x, ops.constant(0, x.dtype)), {}, x.shape, x.dtype) for x in (k, v))
        if mask is not None and not _only_hides(mask):
            q, k, v = map(ops.widen, (q, k, v))  # Any other mask needs float32's range and digits.
        masks = [mask_for(mask, limit, k.shape[2], q.dtype)] if extras and not is_causal else []
        if q.shape[2] == 1 and not is_causal and all(x.shape[1] == 1 for x in masks):
            q = ops.reshape(q, (*k.shape[:2], -1, q.shape[3]))  # A group's heads as rows, so no cache is copied.
        k, v = (_repeated(x, q.shape[1]) for x in (k, v))
        attrs = {"scale": node.attrs["scale"], "is_causal": is_causal}
        result = Node("attention", (q, k, v, *masks), attrs, (*q.shape[:3], v.shape[3]), q.dtype)
        return ops.widen(ops.reshape(result, node.shape))

    return graph.rewrite(rule)


def _unexpanded(x: Node) -> Node:
    return x.inputs[0] if x.op == "expand" else x


def _is_causal(limit: Node, queries: int, keys: int) -> bool:
    is_square = limit.shape[1] == queries == keys
    return is_square and ops.is_fixed(limit) and bool((value_of(limit) == np.arange(1, keys + 1)).all())


def _only_hides(mask: Node) -> bool:
    """Whether it holds nothing but 0 and -inf."""
    while mask.op in ("cast", "reshape", "permute", "expand", "slice") and mask.inputs[0].dtype.kind not in "biu":
        mask = mask.inputs[0]
    parts = mask.inputs[1:] if mask.op == "where" else [mask]
    return all(ops.is_fixed(x) and np.isin(value_of(ops.widen(x)), (0, -math.inf)).all() for x in parts)


def _mask(mask: Node | None, limit: Node | None, keys: int, dtype: DType) -> Node:
    if mask is None:
        mask = ops.constant(np.zeros((1, 1, 1, 1)), dtype)
    elif not _only_hides(mask):
        mask = ops.where(mask > -math.inf, ops.maximum(mask, _LOWEST_MASK), mask)
    if limit is not None:
        is_seen = ops.constant(np.arange(keys), INT32) < ops.reshape(limit, (limit.shape[0], 1, -1, 1))
        mask = ops.where(is_seen, mask, -math.inf)
    return ops.expand(ops.cast(mask, dtype), (*mask.shape[:3], keys))


def _filled(limit: Node, keys: int) -> Node:
    """The keys that any query sees. A cache may hold NaN in the rest, which a mask would let through."""
    return ops.constant(np.arange(keys)[:, None], INT32) < ops.reshape(ops.reduce(limit, "max", [-1]), (-1, 1, 1, 1))


def _repeated(x: Node, heads: int) -> Node:
    batch, groups, *rest = x.shape
    if groups == heads:
        return x
    spread = ops.expand(ops.reshape(x, (batch, groups, 1, *rest)), (batch, groups, heads // groups, *rest))
    return ops.reshape(spread, (batch, heads, *rest))
