"""Merging the projections that feed one attention into one wider matmul."""

from collections import defaultdict
from collections.abc import Sequence

from devfw.ir import Constant, Graph, Node, ops, opset
from devfw.ir.packed import quantized
from devfw.sizes import always


def merge_sibling_matmuls(graph: Graph) -> Graph:
    """Only siblings that attention reads through views are merged: any other would lose its own epilogue."""
    families: dict[tuple[object, ...], list[list[Node]]] = defaultdict(list)
    outputs = set(graph.outputs)
    for node in graph.nodes:
        if node.op == "matmul" and isinstance(node.inputs[1], Constant) and node.inputs[1].ndim == 2:
            chain = _chain(graph, node, outputs)
            if _feeds_attention(graph, chain[-1]):
                packed = quantized(node.inputs[1])  # Joined with another form, it would be unpacked.
                links = ((link.op, link.dtype) for link in chain)
                families[node.inputs[0], packed and packed.form, *links].append(chain)
    family_of = {chain[0]: family for family in families.values() if len(family) > 1 for chain in family}
    slices: dict[Node, Node] = {}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        family = family_of.get(node)
        if family and node is family[0][0]:
            slices.update(_merged(inputs[0], family))
        return slices[node] if node in slices else ops.rebuild(node, inputs)

    return graph.rewrite(rule) if family_of else graph


def _bias(node: Node) -> Node | None:
    rows = [x for x in node.inputs if isinstance(x, Constant) and x.shape[-1:] == (x.size,) == node.shape[-1:]]
    return rows[0] if node.op == "add" and rows else None


def _chain(graph: Graph, matmul: Node, outputs: set[Node]) -> list[Node]:
    """The matmul, and the bias and the cast that follow it."""
    chain = [matmul]
    while (
        len(users := graph.users[chain[-1]]) == 1 and chain[-1] not in outputs and always(users[0].shape, matmul.shape)
    ):
        if users[0].op != "cast" and _bias(users[0]) is None:
            break
        chain.append(users[0])
    return chain


def _feeds_attention(graph: Graph, node: Node) -> bool:
    while len(users := graph.users[node]) == 1:
        (node,) = users
        if node.op not in opset.VIEWS:
            return node.op == "attention"
    return False


def _merged(x: Node, family: Sequence[list[Node]]) -> dict[Node, Node]:
    """What stands for the end of each chain."""
    rows = ops.concat([ops.permute(chain[0].inputs[1], (1, 0)) for chain in family], 0)
    wide = ops.matmul(x, ops.permute(rows, (1, 0)))
    for links in list(zip(*family, strict=True))[1:]:
        biases = [ops.reshape(bias, (-1,)) for link in links if (bias := _bias(link)) is not None]
        wide = wide + ops.concat(biases, 0) if biases else ops.cast(wide, links[0].dtype)
    slices, start = {}, 0
    for chain in family:
        slices[chain[-1]] = ops.narrow(wide, -1, start, chain[-1].shape[-1])
        start += chain[-1].shape[-1]
    return slices
