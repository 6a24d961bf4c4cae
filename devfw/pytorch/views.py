"""Leaving to torch the views whose meaning lies in their memory, for torch.compile.

A model takes and gives only values. But `as_strided` on an input reads the storage around it, an output may share
memory with an input or with another output, and AOTAutograd rebuilds some outputs from the strides that it is given.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from devfw.pytorch import private
from devfw.pytorch.functional import storage_of, tensors_of

Runner = Callable[[list[Any]], Sequence[Any]]


def _chain(node: Node) -> list[Node]:
    """`node`, what it is a view of, and so on down to the tensor that owns the memory."""
    chain, storages = [node], set(map(storage_of, tensors_of(node)))
    while (sources := chain[-1].all_input_nodes) and not storages.isdisjoint(map(storage_of, tensors_of(sources[0]))):
        chain.append(sources[0])
    return chain[:-1] if isinstance(chain[-1].meta.get("val"), tuple | list) else chain  # An op of several results.


def _is_input(node: Node) -> bool:
    return bool(node.op == "placeholder")


def _evaluate(wanted: Node, known: dict[Node, Any]) -> Any:
    pending = [wanted]
    while pending:
        node = pending.pop()
        if node in known:
            continue
        if missing := [source for source in node.all_input_nodes if source not in known]:
            pending += [node, *missing]
        else:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
            known[node] = node.target(*args, **kwargs)
    return known[wanted]


class Views:
    """`core` is the graph without those views. It takes the strided ones after the graph's own inputs."""

    def __init__(self, module: GraphModule) -> None:
        graph = module.graph
        self._inputs, self._outputs = graph.find_nodes(op="placeholder"), list(graph.output_node().args[0])
        strided = graph.find_nodes(op="call_function", target=torch.ops.aten.as_strided.default)
        self._strided = [node for node in strided if _is_input(_chain(node)[-1])]
        returned = [output for output in self._outputs if isinstance(output, Node)]
        chains = [_chain(output) for output in dict.fromkeys(returned)]
        sharers = Counter(chain[-1] for chain in chains)
        views = {
            view: None
            for *above, base in chains
            if _is_input(base) or (sharers[base] > 1 and all(map(private.is_dense, tensors_of(base))))
            for view in above
        }
        needed = dict.fromkeys([*returned, *(source for view in views for source in view.all_input_nodes)])
        self._computed = [node for node in needed if node not in views and not _is_input(node)]
        self._is_plain = not self._strided and self._computed == self._outputs
        self.core = module if self._is_plain else self._core(module)

    def _core(self, module: GraphModule) -> GraphModule:
        graph = torch.fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in (*self._inputs, *self._strided)}
        for node, copy in copies.items():
            copy.meta = node.meta
        graph.graph_copy(module.graph, copies)
        graph.output([copies[node] for node in self._computed])
        return GraphModule(module, graph)

    def around(self, run_core: Runner) -> Runner:
        def run(args: list[Any]) -> Sequence[Any]:
            known = dict(zip(self._inputs, args, strict=True))
            results = run_core([*args, *(_evaluate(node, known) for node in self._strided)])
            known.update(zip(self._computed, results, strict=True))
            return [_evaluate(output, known) if isinstance(output, Node) else output for output in self._outputs]

        return run_core if self._is_plain else run
