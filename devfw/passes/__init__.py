"""Rewrites of a static graph that every backend gains from."""

from devfw.ir import Graph


def optimize(graph: Graph, precision: str = "native") -> Graph:
    """The graph that backends see: same inputs, outputs and state."""
    return graph
