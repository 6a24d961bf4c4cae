"""Rewrites of a static graph that every backend gains from."""

from devfw.ir import Graph
from devfw.passes.convolutions import simplify_convolutions
from devfw.passes.patterns import recognize
from devfw.passes.precision import to_fp16, to_fp32
from devfw.passes.sharing import merge_duplicates
from devfw.passes.siblings import merge_sibling_matmuls


def optimize(graph: Graph, precision: str = "native") -> Graph:
    """The graph that backends see: same inputs, outputs and state."""
    if precision == "fp32":
        graph = to_fp32(graph)
    graph = merge_duplicates(recognize(merge_duplicates(graph)))
    graph = merge_sibling_matmuls(simplify_convolutions(graph))
    return merge_duplicates(to_fp16(graph)) if precision == "fp16" else graph
