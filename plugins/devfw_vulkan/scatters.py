"""Scatters with long lines of updates, in forms whose updates can all run at once.

Where it has no atomic for them, map.comp applies the updates of a line one after another, and each waits for memory.
"""

import numpy as np

from devfw.ir import Graph, Node, ops
from devfw.ir.dtypes import INT32
from devfw.kit import bucket, ceil_div, varies
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.kernels.maps import SHORT_LINE, has_atomic

_LONG_LINE = 256  # Of updates. The sort and the tree take about as long as these do in order.
_MANY_LINES = 1 << 16  # These keep a GPU busy while each waits.
_FAN_IN = 4
# Atomic sums into one memory sector wait for each other. A histogram has so few sectors that it needs copies.
_CROWDED_LINE, _FEW_PLACES, _COPIES = 1 << 16, 4096, 128


def parallel_scatters(graph: Graph, device: Capabilities) -> Graph:
    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        node = ops.rebuild(node, inputs)
        return _parallel(node, device) if node.op == "scatter" and not node.attrs["unique"] else node

    return graph.rewrite(rule) if any(node.op == "scatter" for node in graph.nodes) else graph


def _parallel(node: Node, device: Capabilities) -> Node:
    combine, length = node.attrs["combine"], node.inputs[1].shape[node.attrs["axis"]]
    if combine == "replace":
        # A store does not wait as a sum does. Asking about a length that varies would cost a plan.
        return _by_last_update(node) if varies(length) or length > 2 * SHORT_LINE else node
    if has_atomic(node, device):
        return _in_copies(node) if combine == "add" and length >= _CROWDED_LINE and node.size <= _FEW_PLACES else node
    is_slow = (
        bucket(length, _LONG_LINE) > _LONG_LINE and bucket(node.inputs[1].size // length, _MANY_LINES) <= _MANY_LINES
    )
    return _by_sorting(node) if is_slow else node


def _distinct_lines(indices: Node, axis: int) -> Node:
    """Where whole rows move, one line of indices stands for all."""
    line = indices.inputs[0] if indices.op == "expand" else indices
    return ops.expand(line, _with(line.shape, axis, indices.shape[axis]))


def _counting(rank: int, axis: int, count: int) -> Node:
    return ops.scan(ops.full(_with((1,) * rank, axis, count), 1, INT32), "sum", axis) - 1


def _checked(indices: Node, size: int) -> Node:
    return ops.gather(_counting(1, 0, size), indices, 0)


def _by_last_update(node: Node) -> Node:
    """Every update of an element writes what the last of them would, so their order does not matter."""
    (x, indices, updates), axis = node.inputs, node.attrs["axis"]
    if not (updates.op == "expand" and updates.inputs[0].shape[axis] == 1):
        lines = _distinct_lines(indices, axis)
        own = ops.expand(_counting(x.ndim, axis, lines.shape[axis]), lines.shape)
        last = ops.scatter(ops.full(_with(lines.shape, axis, x.shape[axis]), 0, INT32), lines, own, axis, "maximum")
        updates = ops.gather_elements(updates, ops.expand(ops.gather_elements(last, lines, axis), updates.shape), axis)
    return ops.scatter(x, indices, updates, axis, unique=True)


def _in_copies(node: Node) -> Node:
    (x, indices, updates), axis = node.inputs, node.attrs["axis"]
    size, length = x.shape[axis], indices.shape[axis]
    turns = ops.expand(ops.constant(np.arange(_COPIES), INT32), (ceil_div(length, _COPIES), _COPIES))
    copy = ops.reshape(ops.narrow(ops.reshape(turns, (-1,)), 0, 0, length), _with((1,) * x.ndim, axis, length))
    places = ops.expand(copy * size + _checked(_distinct_lines(indices, axis), size), indices.shape)
    sums = ops.scatter(ops.full(_with(x.shape, axis, _COPIES * size), 0, x.dtype), places, updates, axis, "add")
    return x + ops.reduce(ops.reshape(sums, (*x.shape[:axis], _COPIES, *x.shape[axis:])), "sum", [axis])


def _by_sorting(node: Node) -> Node:
    """A sort and a tree of partial results, which is the same in every run."""
    (x, indices, updates), axis, combine = node.inputs, node.attrs["axis"], node.attrs["combine"]
    size, length = x.shape[axis], indices.shape[axis]
    indices = _distinct_lines(indices, axis)

    def pick(values: Node, places: Node) -> Node:
        return ops.gather_elements(values, ops.expand(places, _with(values.shape, axis, places.shape[axis])), axis)

    order, own = ops.argsort(indices, axis), _counting(x.ndim, axis, length)
    keys = _checked(pick(indices, order), size)
    totals, reach = pick(updates, order), 1
    # After each round, an update has taken in those with its key among the next `reach`.
    while reach < bucket(length):
        before = totals
        for gap in range(reach, min(_FAN_IN * reach, bucket(length)), reach):
            other = ops.minimum(own + gap, length - 1)
            joins = (own + gap < length) & ops.pointwise("eq", pick(keys, other), keys)
            totals = ops.where(joins, ops.pointwise(combine, totals, pick(before, other)), totals)
        reach *= _FAN_IN
    is_first = (own < 1) | (pick(keys, ops.maximum(own - 1, 0)) < keys)
    slots = ops.where(is_first, keys, own + size)  # The others go past the end, each to a place of its own.
    nowhere = ops.full(_with(keys.shape, axis, size + length), -1, INT32)
    firsts = ops.narrow(ops.scatter(nowhere, slots, ops.expand(own, slots.shape), axis, unique=True), axis, 0, size)
    return ops.where(firsts < 0, x, ops.pointwise(combine, x, pick(totals, ops.maximum(firsts, 0))))


def _with(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])
