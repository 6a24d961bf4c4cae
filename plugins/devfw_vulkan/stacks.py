"""Letting stacked recurrent layers run side by side, so that their steps share barriers.

A layer's input is one product of all the steps of the layer below, and so waits for the last of them. In blocks, it
waits for a few. A CPU gains nothing by that, and its cache would have to hold every layer's weights at once.
"""

import functools

from devfw.ir import Constant, Graph, Node, ops
from devfw.kit import always

_BLOCK = 8  # Steps.


def overlap_layers(graph: Graph) -> Graph:
    block_of = functools.cache(_block)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op != "slice" or node.attrs["axis"] or not _is_projected_stack(node.inputs[0], graph):
            return ops.rebuild(node, inputs)
        block, step = divmod(int(node.attrs["start"]), _BLOCK)
        return ops.narrow(block_of(inputs[0], block * _BLOCK), 0, step, 1)

    return graph.rewrite(rule) if any(map(_is_stack, graph.nodes)) else graph


def _is_one_row(x: Node) -> bool:
    return always(x.shape[0], 1)


def _is_stack(x: Node) -> bool:
    return x.op == "concat" and x.attrs["axis"] == 0 and len(x.inputs) > _BLOCK and all(map(_is_one_row, x.inputs))


def _is_row_by_row(x: Node) -> bool:
    """Whether each entry of the first axis comes from that of its first input alone: a cast, a weight or a bias."""
    if x.op not in ("cast", "matmul", "add") or x.inputs[0].ndim != x.ndim or x.ndim < 2:
        return False
    return all(isinstance(other, Constant) and other.ndim <= (2 if x.op == "matmul" else 1) for other in x.inputs[1:])


def _is_projected_stack(x: Node, graph: Graph) -> bool:
    """Whether `x` is a product of a stack, and is only ever taken apart again."""
    below, has_product = x, False
    while _is_row_by_row(below):
        below, has_product = below.inputs[0], has_product or below.op == "matmul"
    return (
        has_product
        and _is_stack(below)
        and all(user.op == "slice" and user.attrs["axis"] == 0 and _is_one_row(user) for user in graph.users[x])
    )


def _block(x: Node, start: int) -> Node:
    if x.op == "concat":
        return ops.concat(x.inputs[start : start + _BLOCK], 0)
    rows = _block(x.inputs[0], start)
    block = Node(x.op, (rows, *x.inputs[1:]), x.attrs, (rows.shape[0], *x.shape[1:]), x.dtype)
    block.source = x.source
    return block
