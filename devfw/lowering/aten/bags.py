"""Embedding bags: rows of a table, combined in groups."""

import math

from devfw.ir import Node, ops
from devfw.ir.dtypes import INT32
from devfw.lowering.aten.common import aten, equal, iota, require
from devfw.lowering.aten.ordering import searchsorted
from devfw.lowering.aten.scatters import put_rows
from devfw.lowering.aten.views import unsqueeze

_SUM, _MEAN, _MAX = range(3)


@aten("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(
    weight: Node,
    indices: Node,
    offsets: Node,
    _scale_gradient: bool,
    mode: int,
    _sparse: bool,
    sample_weights: Node | None,
    include_last_offset: bool,
    padding_index: int,
) -> tuple[Node, ...]:
    """Of the four results, the last three serve only the backward pass, and are empty here."""
    require(mode in (_SUM, _MEAN, _MAX), f"unknown mode {mode}")
    count = offsets.size - include_last_offset
    # Padding, and what lies past the last offset, go to one more bag, which is then dropped.
    bag = searchsorted(offsets, iota(indices.size), narrow=True, right=True) - 1
    bag = ops.where(equal(indices, padding_index), count, bag) if count else ops.full(bag.shape, 0, INT32)
    rows = ops.widen(ops.gather(weight, indices, 0))
    if sample_weights is not None:
        rows = rows * unsqueeze(ops.widen(sample_weights), 1)
    start = ops.full((count + 1, weight.shape[1]), -math.inf if mode == _MAX else 0, rows.dtype)
    bags = put_rows(start, 0, bag, rows, "maximum" if mode == _MAX else "add")
    sizes = put_rows(ops.full((count + 1, 1), 0, INT32), 0, bag, ops.constant(1, INT32), "add")
    if mode != _SUM:
        bags = ops.where(equal(sizes, 0), 0, bags if mode == _MAX else bags / ops.cast(sizes, bags.dtype))
    return ops.cast(ops.narrow(bags, 0, 0, count), weight.dtype), *[ops.full((0,), 0, indices.dtype)] * 3
