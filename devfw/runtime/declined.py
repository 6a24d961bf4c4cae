"""Offering a backend the parts of the fused ops that it declines, before they fall back to another."""

import contextlib

from devfw.errors import Unsupported
from devfw.ir import Graph, Node, ops, opset
from devfw.ir.decompositions import decomposed
from devfw.runtime.handle import Handle
from devfw.runtime.placement import Site

_MAIN_WORK = opset.HEAVY | opset.ROW_OPS


def spelled_out_for(site: Site, graph: Graph) -> Graph:
    """An op stays whole if the site would do none of its main work, as with a type that it lacks."""

    def gains(node: Node) -> bool:
        if site.objection(node) is None:
            return False
        inputs = [ops.placeholder(x.shape, x.dtype) for x in node.inputs]
        parts = decomposed(Graph(inputs, [ops.rebuild(node, inputs)]), site.objection).nodes
        return any(x.op in _MAIN_WORK and x.dtype == node.dtype and site.objection(x) is None for x in parts)

    return decomposed(graph, gains)


def opened(site: Site, graph: Graph) -> Handle:
    """A backend without `supports` declines in `init`, and does not say which op it means."""
    try:
        return Handle(site, graph)
    except Unsupported:
        plain = decomposed(graph, lambda node: True)
        if plain is not graph and not any(site.objection(node) for node in plain.nodes if node.inputs):
            with contextlib.suppress(Unsupported):
                return Handle(site, plain)
        raise
