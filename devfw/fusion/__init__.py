"""Fusion and memory planning, for backends that generate their own kernels."""

from devfw.fusion.build import Builder
from devfw.fusion.columns import sum_single_columns
from devfw.fusion.delay import delay
from devfw.fusion.kernel import Buffer, Expr, Kernel, Place, Policy, Schedule, Write, load, places, reindex, walk
from devfw.fusion.layout import Layout
from devfw.fusion.listing import Listing
from devfw.fusion.memory import Arena, plan_memory
from devfw.fusion.merge import Merger
from devfw.fusion.weights import unwidened
from devfw.ir import Graph
from devfw.ir.packed import Quantized, quantized
from devfw.support import debug

__all__ = [
    "Arena",
    "Buffer",
    "Expr",
    "Kernel",
    "Layout",
    "Place",
    "Policy",
    "Quantized",
    "Schedule",
    "Write",
    "load",
    "places",
    "plan_memory",
    "quantized",
    "reindex",
    "schedule",
    "sum_single_columns",
    "unwidened",
    "walk",
]


def schedule(graph: Graph, policy: Policy) -> Schedule:
    """The kernels that compute `graph`, as few as `policy` allows."""
    built = Builder(graph, policy)
    level_of = Merger(built.kernels, policy).level
    delay(level_of)
    levels: list[list[Kernel]] = [[] for _ in range(max(level_of.values(), default=-1) + 1)]
    for kernel, level in level_of.items():
        levels[level].append(kernel)
    fused = Schedule([level for level in levels if level], built.inputs, built.outputs, built.state)
    debug.show(debug.RESULTS, "kernels after fusion", Listing(fused))
    return fused
