"""Attention whose mask hides the keys after some position, as a causal one or a cache's does, or hides nothing.

Kernels stop at a `limit`, so the cost becomes that of the filled length. A mask would have them visit every key.
"""

import functools
import math
import operator

import numpy as np

from devfw.ir import Constant, Graph, Node, dtypes, ops
from devfw.ir.dtypes import BOOL, INT32, Array
from devfw.ir.node import ancestors
from devfw.sizes import optional

ABSORBING = -1e30  # Adding a real score to this leaves it as it is.


def limited(graph: Graph) -> Graph:
    simplified = optional(_Masks().simplified)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        node = ops.rebuild(node, inputs)
        if not _has_mask_alone(node) or (found := simplified(_unbroadcast(node.inputs[3]), node.inputs[1])) is None:
            return node
        (q, k, v, _), (mask, limit) = node.inputs, found
        return ops.attention(q, k, v, node.attrs["scale"], mask=mask, limit=limit, softcap=node.attrs["softcap"])

    return graph.rewrite(rule) if any(map(_has_mask_alone, graph.nodes)) else graph


def _has_mask_alone(node: Node) -> bool:
    return node.op == "attention" and node.attrs["extras"] == ("mask",)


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


def _leading_counts(constant: Constant) -> Array | None:
    """[B, L], if each row of a mask or a condition shows just its first few keys, to all the heads."""
    if _with_rank(constant, 4).shape[1] != 1:
        return None
    values = constant.value.reshape(_with_rank(constant, 4).shape)[:, 0]
    shown, hidden = (values, ~values) if constant.dtype == BOOL else (values == 0, values <= ABSORBING)
    counts: Array = shown.sum(-1)
    is_leading = np.where(np.arange(values.shape[-1]) < counts[..., None], shown, hidden).all()
    return counts if is_leading and counts.all() else None


class _Masks:
    """Every layer has the same mask, and a constant one is slow to read. So what is found in it is kept."""

    def __init__(self) -> None:
        self._counts: dict[str, Array | None] = {}

    def simplified(self, mask: Node, k: Node) -> tuple[Node | None, Node | None] | None:
        """What remains of a mask, and the limit that stands for the rest."""
        if self._shows_all(mask):
            return None, None
        if mask.op != "where":
            limit = self._limit(mask, k.shape[2]) if isinstance(mask, Constant) else None
            return None if limit is None else (None, limit)
        shown, bias, hidden = mask.inputs
        if _unbroadcast(shown).op == "not":
            shown, bias, hidden = _unbroadcast(shown).inputs[0], hidden, bias
        conditions = _conditions(shown)
        rest, limit = [x for x in conditions if not self._shows_all(x)], None
        # A finite fill gives a row that sees nothing the mean of all the values, those beyond a limit too.
        for condition in rest if ops.scalar_value(hidden) == -math.inf else ():
            if (limit := self._limit(condition, k.shape[2])) is not None:
                rest = [other for other in rest if other is not condition]
                break
        if len(rest) == len(conditions):
            return None
        if rest:
            return ops.where(functools.reduce(operator.and_, rest), bias, hidden), limit
        return None if ops.scalar_value(bias) == 0 else bias, limit

    def _counts_in(self, x: Node) -> Array | None:
        if isinstance(x, Constant) and x.key not in self._counts:
            self._counts[x.key] = _leading_counts(x)
        return self._counts[x.key] if isinstance(x, Constant) else None

    def _shows_all(self, x: Node) -> bool:
        counts = self._counts_in(x)
        return counts is not None and bool((counts == math.prod(x.shape[-1:])).all())

    def _limit(self, x: Node, keys: int) -> Node | None:
        counts = self._counts_in(x)
        return _visible_count(x, keys) if counts is None else ops.constant(counts, INT32)
