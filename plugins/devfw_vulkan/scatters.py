"""Scatters that combine long lines of updates, as a sort and a tree of partial results.

map.comp applies the updates of a line one after another, and each waits for memory. A gradient of an embedding has as
many as there are tokens.
"""

from devfw.ir import Graph, Node, ops
from devfw.ir.dtypes import INT32
from devfw.kit import bucket
from devfw_vulkan.capabilities import Capabilities

_LONG_LINE = 256  # Of updates. The sort and the tree take about as long as these do in order.
_MANY_LINES = 1 << 16  # These keep a GPU busy while each waits.
_FAN_IN = 4


def parallel_scatters(graph: Graph, device: Capabilities) -> Graph:
    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        node = ops.rebuild(node, inputs)
        return _by_sorting(node) if node.op == "scatter" and _is_slow_in_order(node) else node

    return graph.rewrite(rule) if any(node.op == "scatter" for node in graph.nodes) else graph


def _is_slow_in_order(node: Node) -> bool:
    if node.attrs["unique"] or node.attrs["combine"] == "replace":
        return False
    length = node.inputs[1].shape[node.attrs["axis"]]
    return bucket(length, _LONG_LINE) > _LONG_LINE and bucket(node.inputs[1].size // length, _MANY_LINES) <= _MANY_LINES


def _by_sorting(node: Node) -> Node:
    (x, indices, updates), axis, combine = node.inputs, node.attrs["axis"], node.attrs["combine"]
    size, length = x.shape[axis], indices.shape[axis]
    if indices.op == "expand":  # Whole rows move, so one line is sorted for all.
        line = indices.inputs[0]
        indices = ops.expand(line, _with(line.shape, axis, length))

    def counting(count: int) -> Node:
        return ops.scan(ops.full(_with((1,) * x.ndim, axis, count), 1, INT32), "sum", axis) - 1

    def pick(values: Node, places: Node) -> Node:
        return ops.gather_elements(values, ops.expand(places, _with(values.shape, axis, places.shape[axis])), axis)

    order, own = ops.argsort(indices, axis), counting(length)
    keys = ops.gather(ops.reshape(counting(size), (size,)), pick(indices, order), 0)  # The gather checks them.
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
