"""Gradients of the ops in which each result is a weighted sum of a few entries along one axis."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import INT32, Array, DType
from devfw.lowering.aten.common import equal, positions, replaced
from devfw.lowering.aten.resizing import MOST_FUSED_TAPS
from devfw.sizes import apply


class Readers:
    """For each entry of an axis, the results that read it.

    `taps(size, *geometry)` gives the places that each result reads and their weights, which broadcast to
    [results, taps]. A place outside the axis is padding. Make one at import: plans name it for good.
    """

    def __init__(self, taps: Callable[..., tuple[Array, Array | float]]) -> None:
        self._taps = taps
        self._tables = functools.lru_cache(maxsize=32)(self._inverted)
        self._most = self._slots  # Bound once, since expressions know a function by its identity.

    def _inverted(self, size: int, *geometry: Any) -> tuple[Array, Array]:
        """The readers and their weights, each [size, most]. Spare slots have no weight."""
        places, weights = np.broadcast_arrays(*self._taps(size, *geometry))
        results, taps = np.nonzero((weights != 0) & (places >= 0) & (places < size))
        pairs, pair_of = np.unique(places[results, taps] * len(places) + results, return_inverse=True)
        entries, readers = np.divmod(pairs, len(places))
        slots = positions(len(pairs)) - np.searchsorted(entries, entries)
        tables = np.zeros((2, size, slots.max(initial=0) + 1))
        tables[:, entries, slots] = readers, np.bincount(pair_of, weights[results, taps], len(pairs))
        return tables[0], tables[1]

    def _slots(self, *geometry: Any) -> int:
        return int(self._tables(*geometry)[0].shape[1])

    def _table(self, part: int, slot: int | None, *geometry: Any) -> Array:
        table = self._tables(*geometry)[part]
        return table if slot is None else table[:, slot]

    def most(self, size: int, *geometry: Any) -> int:
        """How many results read one entry."""
        count: int = apply(self._most, size, *geometry)
        return count

    def tables(self, slot: int | None, dtype: DType, size: int, *geometry: Any) -> tuple[Node, Node]:
        """The readers and their weights: [size] for one slot, and [size, most] for all."""
        shape = (size, self.most(size, *geometry)) if slot is None else (size,)
        readers = ops.table(shape, INT32, self._table, 0, slot, size, *geometry)
        return readers, ops.table(shape, dtype, self._table, 1, slot, size, *geometry)

    def gradient(self, grad: Node, axis: int, size: int, *geometry: Any) -> Node:
        """In the widened type."""
        grad, trailing = ops.widen(grad), (1,) * (grad.ndim - axis - 1)

        def term(slot: int | None) -> Node:
            readers, weights = self.tables(slot, grad.dtype, size, *geometry)
            weights = ops.reshape(weights, weights.shape + trailing)
            return ops.where(equal(weights, 0), 0, ops.gather(grad, readers, axis) * weights)

        if not grad.size:
            return ops.full(replaced(grad.shape, axis, size), 0, grad.dtype)
        if (most := self.most(size, *geometry)) > MOST_FUSED_TAPS:
            return ops.reduce(term(None), "sum", [axis + 1])
        return sum(map(term, range(1, most)), term(0))
