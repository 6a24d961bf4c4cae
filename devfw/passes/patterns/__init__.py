"""Recognising softmax, norms and attention where a model or an exporter has spelled them out.

The patterns compare nodes by identity, so equal subexpressions must have been merged before.
"""

from collections.abc import Callable, Collection

from devfw.ir import Graph, Node, ops
from devfw.passes.patterns import attention, embeddings, experts, limits, rotary, rows
from devfw.sizes import optional

_OF_NODES = ("softmax", "norm", "attention", "rotary", "embeddings")
NAMES = ("experts", *_OF_NODES, "limits")


def recognize(graph: Graph, skipped: Collection[str] = ()) -> Graph:
    if "experts" not in skipped:  # First, while the picking of a packed matrix is still one gather.
        graph = experts.in_blocks(graph)
    outputs = set(graph.outputs)
    shared: set[Node] = set()  # The new nodes that more than one reader needs.
    # Each gives what may stand for a node, or None.
    every: tuple[Callable[[Node], Node | None], ...] = (
        rows.softmax,
        rows.norm,
        lambda node: attention.recognized(node, shared),
        rotary.half_turn,
        embeddings.packed_rows,
    )
    patterns = [optional(pattern) for name, pattern in zip(_OF_NODES, every, strict=True) if name not in skipped]

    def rule(old: Node, inputs: tuple[Node, ...]) -> Node:
        node = ops.rebuild(old, inputs)
        for pattern in patterns:
            node = node if (found := pattern(node)) is None else found
        if len(graph.users[old]) + (old in outputs) > 1:
            shared.add(node)
        return node

    rewritten = graph.rewrite(rule)
    return rewritten if "limits" in skipped else limits.limited(rewritten)
