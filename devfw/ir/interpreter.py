"""Running a graph in numpy."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from devfw.errors import InputError
from devfw.ir.dtypes import Array
from devfw.ir.graph import Graph
from devfw.ir.meaning import apply
from devfw.ir.node import Constant, Node


def run(
    nodes: Sequence[Node],
    given: Mapping[Node, Array],
    wanted: Sequence[Node],
    parts: Callable[[Node], Iterable[Node]] = lambda node: node.inputs,
) -> list[Array]:
    """Compute `nodes` in order, dropping each value after its last use. `parts` may open a constant's recipe."""
    uses = Counter(part for node in nodes for part in parts(node))
    uses.update(wanted)
    values = dict(given)
    for node in nodes:
        if node in values:
            continue
        needed = tuple(parts(node))
        if isinstance(node, Constant):
            values[node] = values[needed[0]] if needed else node.value
        else:
            values[node] = apply(node, *(values[part] for part in needed))
        for part in needed:
            uses[part] -= 1
            if not uses[part]:
                del values[part]
    return [values[node] for node in wanted]


def evaluate(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The graph's outputs, as new arrays."""
    arrays = [np.asarray(array) for array in inputs]
    expected = [f"{node.dtype}{list(map(int, node.shape))}" for node in graph.inputs]
    if (got := [f"{array.dtype}{list(array.shape)}" for array in arrays]) != expected:
        raise InputError(f"the graph takes ({', '.join(expected)}), but got ({', '.join(got)})")
    outputs = run(graph.nodes, dict(zip(graph.inputs, arrays, strict=True)), graph.outputs)
    return [np.array(output, order="C") for output in outputs]
