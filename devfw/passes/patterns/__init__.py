"""Recognising softmax, norms and attention where a model or an exporter has spelled them out.

The patterns compare nodes by identity, so equal subexpressions must have been merged before.
"""

from devfw.ir import Graph, Node, ops
from devfw.passes.patterns import attention, embeddings, limits, rotary, rows


def recognize(graph: Graph) -> Graph:
    outputs = set(graph.outputs)
    shared: set[Node] = set()  # The new nodes that more than one reader needs.

    def rule(old: Node, inputs: tuple[Node, ...]) -> Node:
        node = ops.rebuild(old, inputs)
        for whole in (rows.softmax(node), rows.norm(node), attention.recognized(node, shared)):
            if whole is not None:
                node = whole
        for cheaper in (limits.limited, rotary.half_turn, embeddings.packed_rows):
            node = node if (found := cheaper(node)) is None else found
        if len(graph.users[old]) + (old in outputs) > 1:
            shared.add(node)
        return node

    return graph.rewrite(rule)
