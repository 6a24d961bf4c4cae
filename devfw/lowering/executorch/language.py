"""The cache and attention operators of ExecuTorch's language models. Tensors are [batch, position, head, depth]."""

import numpy as np

from devfw.errors import Unsupported
from devfw.ir import Node, ops
from devfw.ir.dtypes import INT32, Array
from devfw.lowering.aten.common import Operand, iota, require
from devfw.lowering.executorch.quantized import dequantize_per_token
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


@lowers("llama.custom_quantized_sdpa.default")
def quantized_attention(
    q: Node, keys: Node, values: Node, start: Operand, mask: Node | None, dropout: float, causal: bool,
    scale: float | None, q_zeros: Node, q_scales: Node, key_zeros: Node, key_scales: Node, value_zeros: Node,
    value_scales: Node, heads_first: bool = False,
) -> Node:  # fmt: skip
    """`attention` on int8 tensors with a zero point and a scale for each vector."""

    def swapped(x: Node) -> Node:
        return ops.permute(x, _HEADS_FIRST) if heads_first else x

    parts = (q, q_scales, q_zeros), (keys, key_scales, key_zeros), (values, value_scales, value_zeros)
    q, keys, values = (swapped(dequantize_per_token(*part, -128, 127, None)) for part in parts)
    return swapped(attention(q, keys, values, start, mask, dropout, causal, scale))


def _hadamard(bits: int, like: Node) -> Node:
    signs: Array = np.ones((1, 1))
    for _ in range(bits):
        signs = np.kron([[1, 1], [1, -1]], signs)
    return ops.constant(signs / 2 ** (bits / 2), like.dtype)


@lowers("llama.fast_hadamard_transform.default")
def hadamard_transform(x: Node) -> Node:
    """SpinQuant's rotation of the last axis. Its matrix is the Kronecker product of two small ones."""
    bits = int(x.shape[-1]).bit_length() - 1
    if x.shape[-1] != 2**bits:
        raise Unsupported(f"devfw has the Hadamard transform only for powers of two, not for {x.shape[-1]}")
    square = ops.reshape(ops.widen(x), (-1, 2 ** (bits // 2), 2 ** (bits - bits // 2)))
    turned = ops.matmul(_hadamard(bits // 2, square), ops.matmul(square, _hadamard(bits - bits // 2, square)))
    return ops.cast(ops.reshape(turned, x.shape), x.dtype)
