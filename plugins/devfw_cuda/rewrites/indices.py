"""Checking indices, and updating state in place."""

from devfw.ir import Graph, Node, ops
from devfw.ir.dtypes import INT64
from devfw_cuda.rewrites.nodes import has_one_reader, like, value_of


def check_indices(graph: Graph) -> Graph:
    """Pass each index through `checked`, which clamps it to its axis and flags the call if that changed it."""
    checks: dict[tuple[Node, int], tuple[Node, Node]] = {}
    state = {graph.inputs[position] for position, _ in graph.state.values()}

    def is_own_state(x: Node) -> bool:
        while x.op in ("reshape", "permute") and has_one_reader(graph, x):
            x = x.inputs[0]
        return x in state and has_one_reader(graph, x)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op not in ("gather", "gather_elements", "scatter"):
            return ops.rebuild(node, inputs)
        x, indices, *updates = inputs
        key = indices.inputs[0] if indices.op == "expand" else indices, x.shape[node.attrs["axis"]]
        if key not in checks:
            checks[key] = _checked(*key, node.source)
        safe, is_valid = checks[key]
        operands = [x, ops.expand(safe, indices.shape), *updates]
        if updates and node.attrs["unique"] and node.attrs["combine"] == "replace" and is_own_state(node.inputs[0]):
            return Node("overwrite", (*operands, is_valid), node.attrs, node.shape, node.dtype)
        return like(node, operands)

    return graph.rewrite(rule)


def _checked(indices: Node, size: int, source: str) -> tuple[Node, Node]:
    """The indices made safe, and which of them were so already."""
    safe = wide = ops.cast(indices, INT64)
    if not ops.is_fixed(wide) or not 0 <= (known := value_of(wide)).min() <= known.max() < size:
        safe = Node("checked", (wide,), {"size": size}, wide.shape, INT64)
        safe.source = source
    return safe, ops.pointwise("eq", safe, wide)
