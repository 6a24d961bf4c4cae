"""Distances between rows."""

import numpy as np

from devfw.ir import Node, ops
from devfw.lowering.aten.common import aten, positions
from devfw.lowering.aten.reductions import vector_norm
from devfw.lowering.aten.views import take, unsqueeze


@aten("_cdist_forward", "cdist", "_euclidean_dist")
def cdist(a: Node, b: Node, order: float = 2, *_: object) -> Node:
    """The differences fuse into the reduction. torch's shortcut through a matrix product is less exact."""
    return ops.cast(vector_norm(ops.widen(unsqueeze(a, -2)) - ops.widen(unsqueeze(b, -3)), order, [-1]), a.dtype)


@aten("_pdist_forward", "pdist")
def pdist(x: Node, order: float = 2) -> Node:
    count = x.shape[0]
    first, second = np.divmod(positions(count * count), max(count, 1))
    rows, others = (take(ops.widen(x), 0, index[first < second]) for index in (first, second))
    return ops.cast(vector_norm(rows - others, order, [-1]), x.dtype)


@aten("dist")
def dist(a: Node, b: Node, order: float = 2) -> Node:
    return ops.cast(vector_norm(ops.widen(a) - ops.widen(b), order), a.dtype)
