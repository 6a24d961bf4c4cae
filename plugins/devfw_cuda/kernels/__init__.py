"""Each op in torch's kernels. None reads a value on the host, so all can be recorded."""

from collections import Counter
from collections.abc import Callable, Mapping

import torch

from devfw.ir import Graph, Node
from devfw_cuda.kernels import moves, pointwise, products, rows, windows

KERNELS: dict[str, Callable[..., torch.Tensor]] = {
    op: kernel for family in (moves, pointwise, products, rows, windows) for op, kernel in family.KERNELS.items()
}


def run(graph: Graph, known: Mapping[Node, torch.Tensor], flags: Mapping[Node, torch.Tensor]) -> list[torch.Tensor]:
    """The outputs, given the inputs and the constants. Each `checked` node sets its flag if an index is wrong."""
    values = dict(known)
    uses = Counter(graph.outputs) + Counter(x for node in graph.nodes for x in node.inputs)
    for node in graph.nodes:
        if node.inputs:
            flag = [flags[node]] if node in flags else []
            values[node] = KERNELS[node.op](node, *(values[x] for x in node.inputs), *flag)
            for x in node.inputs:
                uses[x] -= 1
                if not uses[x]:
                    del values[x]
    return [values[node] for node in graph.outputs]
