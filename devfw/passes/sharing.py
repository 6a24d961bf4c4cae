"""Computing each value once."""

from collections.abc import Hashable

from devfw.ir import Constant, Graph, Node, ops


def merge_duplicates(graph: Graph) -> Graph:
    """Merge nodes that apply the same op to the same values."""
    seen: dict[Hashable, Node] = {}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        operands = tuple(x.key if isinstance(x, Constant) else x for x in inputs)
        key = (node.op, operands, node.shape, node.dtype, repr(node.attrs))
        if key not in seen:
            seen[key] = ops.rebuild(node, inputs)
        return seen[key]

    return graph.rewrite(rule)
