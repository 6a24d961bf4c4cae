"""The cache and attention operators of ExecuTorch's language models. Tensors are [batch, position, head, depth]."""

from devfw.ir import Node, ops
from devfw.ir.dtypes import INT32
from devfw.lowering.aten.common import Operand, iota, require
from devfw.lowering.table import lowers

_HEADS_FIRST = (0, 2, 1, 3)


def positions_from(start: Operand, count: int) -> Node:
    """`start` may be a number, or a tensor that holds one."""
    if not isinstance(start, Node):
        return iota(count) + start
    return iota(count, start.dtype) + ops.reshape(start, ())


@lowers("executorch.updated_cache.default")
def updated_cache(values: Node, cache: Node, start: Operand, places: Node | None = None) -> Node:
    """`cache` with `values` from position `start` on, or else at `places`, which is [batch, position]."""
    where = positions_from(start, values.shape[1]) if places is None else places
    indices = ops.expand(ops.reshape(where, (*where.shape, 1, 1)), values.shape)
    return ops.scatter(cache, indices, ops.cast(values, cache.dtype), 1, unique=places is None)


@lowers("llama.custom_sdpa.default")
def attention(
    q: Node,
    keys: Node,
    values: Node,
    start: Operand,
    mask: Node | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
) -> Node:
    """Queries stand at the positions from `start` on. Without a mask, the keys after the last of them are unused."""
    require(dropout == 0, "attention with dropout needs random numbers")
    limit = None
    if causal or mask is None:
        limit = ops.cast(positions_from(start, q.shape[1]), INT32) + 1
        limit = limit if causal else ops.narrow(limit, 0, q.shape[1] - 1, 1)
    q, keys, values = (ops.permute(x, _HEADS_FIRST) for x in (q, keys, values))
    result = ops.attention(q, keys, values, q.shape[3] ** -0.5 if scale is None else scale, mask=mask, limit=limit)
    return ops.cast(ops.permute(result, _HEADS_FIRST), q.dtype)
