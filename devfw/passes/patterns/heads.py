"""Finding the keys and values of grouped-query attention under the views that repeat them for each query head."""

import math

from devfw.ir import Node, ops
from devfw.ir.ops.basic import make

_REACH = 16  # Views to look back through.


def _with_size(x: Node, axis: int, size: int) -> tuple[int, ...]:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _distinct(x: Node, axis: int, reach: int = _REACH) -> Node:
    """`x` without the neighbouring copies that its views make of each entry of `axis`."""
    if not reach:
        return x
    if x.op == "expand":
        return ops.expand(x.inputs[0], _with_size(x, axis, x.inputs[0].shape[axis]))
    if x.op == "permute":
        return ops.permute(_distinct(x.inputs[0], x.attrs["axes"][axis], reach - 1), x.attrs["axes"])
    if x.op == "cast" or (x.op == "slice" and x.attrs["axis"] != axis):
        source = _distinct(x.inputs[0], axis, reach - 1)
        return make(x.op, [source], _with_size(x, axis, source.shape[axis]), x.dtype, **x.attrs)
    if x.op == "reshape":
        source, stride = x.inputs[0], math.prod(x.shape[axis + 1 :])
        for inner, size in enumerate(source.shape):
            if size > 1 and math.prod(source.shape[inner + 1 :]) == stride:
                distinct = _distinct(source, inner, reach - 1)
                if x.shape[axis] % (copies := size // distinct.shape[inner]) == 0:
                    return ops.reshape(distinct, _with_size(x, axis, x.shape[axis] // copies))
    return x


def fold_repeats(k: Node, v: Node) -> tuple[Node, Node]:
    """Keys and values of [B, H, S, D] with as few heads as mean the same."""
    fewer_k, fewer_v = _distinct(k, 1), _distinct(v, 1)
    return (fewer_k, fewer_v) if fewer_k.shape[1] == fewer_v.shape[1] < k.shape[1] else (k, v)
