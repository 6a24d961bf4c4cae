"""Pools with large windows that never overlap, as reductions.

A pool's kernel walks a window in one thread, and visits its padding too. EfficientNet's last window is 1,280 by 1,280.
"""

import math

from devfw.ir import Graph, Node, ops
from devfw.sizes import now

_LARGE_WINDOW = 256


def reduce_large_windows(graph: Graph) -> Graph:
    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        node = ops.rebuild(node, inputs)
        return _as_reduction(node) if _is_large(node) else node

    return graph.rewrite(rule) if any(map(_is_large, graph.nodes)) else graph


def _is_large(node: Node) -> bool:
    return (
        node.op == "pool" and node.attrs["kind"] != "argmax" and now(math.prod(node.attrs["window"])) >= _LARGE_WINDOW
    )


def _as_reduction(pool: Node) -> Node:
    (x,), split = pool.inputs, [pool.shape[0]]
    sliding = zip(*(pool.attrs[name] for name in ("window", "stride", "padding", "dilation")), strict=True)
    for axis, (extent, stride, (before, _), gap) in enumerate(sliding, 1):
        count = pool.shape[axis]
        if count == 1:
            extent = min(extent - before, x.shape[axis])
        elif before or extent != stride or count * extent > x.shape[axis]:
            return pool
        if gap != 1 or extent < 1:
            return pool
        x = ops.narrow(x, axis, 0, count * extent)
        split += [count, extent]
    return ops.reduce(ops.reshape(x, (*split, x.shape[-1])), pool.attrs["kind"], range(2, len(split), 2))
