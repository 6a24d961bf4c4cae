"""Attention over a cache of fixed size, whose mask hides the keys after each query's position.

Kernels stop at a `limit`, so the cost becomes that of the filled length. A mask would have them visit every key.
"""

import functools
import math
import operator

import numpy as np

from devfw.ir import Constant, Node, dtypes, ops
from devfw.ir.node import ancestors


def _conditions(shown: Node) -> list[Node]:
    """What must all hold for `shown`."""
    found = ancestors([_unbroadcast(shown)], lambda x: map(_unbroadcast, x.inputs) if x.op == "and" else ())
    return [x for x in found if x.op != "and" and not ops.scalar_value(x)]


def _with_rank(x: Node, rank: int) -> Node:
    return ops.reshape(x, (1,) * (rank - x.ndim) + x.shape)


def _unbroadcast(x: Node) -> Node:
    """`x` before it was broadcast, or given more leading axes."""
    while x.op == "expand" or (x.op == "reshape" and x.shape == (1,) * (x.ndim - x.inputs[0].ndim) + x.inputs[0].shape):
        x = x.inputs[0]
    return x


def _visible_count(condition: Node, keys: int) -> Node | None:
    """[B, L], if `condition` compares the numbers of the keys with a bound that all the heads share."""
    if condition.op not in ("lt", "le"):
        return None
    numbers, bound = condition.inputs[0], _with_rank(condition.inputs[1], 4)
    fits = bound.dtype in dtypes.INTEGERS and bound.shape[1::2] == (1, 1) and numbers.shape[-1:] == (keys,)
    if not fits or not isinstance(numbers, Constant) or not np.array_equal(numbers.value.ravel(), np.arange(keys)):
        return None
    own = int(condition.op == "le")
    # The limit is an int32, and the bound may be any int64.
    return ops.maximum(ops.minimum(ops.reshape(bound, bound.shape[::2]), keys - own), -own) + own


def limited(node: Node) -> Node | None:
    if node.op != "attention" or node.attrs["extras"] != ("mask",):
        return None
    q, k, v, mask = node.inputs
    mask = _unbroadcast(mask)
    if mask.op != "where":
        return None
    shown, bias, hidden = mask.inputs
    if _unbroadcast(shown).op == "not":
        shown, bias, hidden = _unbroadcast(shown).inputs[0], hidden, bias
    if ops.scalar_value(hidden) != -math.inf:
        return None
    conditions = _conditions(shown)
    for condition in conditions:
        if (limit := _visible_count(condition, k.shape[2])) is not None:
            rest = None if ops.scalar_value(bias) == 0 else bias
            if others := [other for other in conditions if other is not condition]:
                rest = ops.where(functools.reduce(operator.and_, others), bias, hidden)
            return ops.attention(q, k, v, node.attrs["scale"], mask=rest, limit=limit, softcap=node.attrs["softcap"])
    return None
