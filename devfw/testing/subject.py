"""The backend under test, and the ways to run a graph on it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from devfw.errors import Unsupported
from devfw.ir import Graph, evaluate
from devfw.ir.dtypes import Array
from devfw.runtime import tensors
from devfw.runtime.compare import mismatch, tolerance_of
from devfw.runtime.placement import Site
from devfw.store import DeviceTensor
from devfw.target import Target


class Failure(AssertionError):
    """The backend broke the contract."""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise Failure(problem)


def expect_outputs(
    graph: Graph, inputs: Sequence[Array], outputs: Sequence[Any], *, exact: bool = False, floor: float | None = None
) -> None:
    """Hold `outputs` to the meaning of the graph."""
    tolerance = 0.0 if exact else tolerance_of(node.dtype for node in graph.nodes)
    for position, (output, expected) in enumerate(zip(outputs, evaluate(graph, inputs), strict=True)):
        problem = mismatch(tensors.on_host(output), expected, tolerance, floor)
        expect(problem is None, f"output {position} ({graph.outputs[position].op}) is wrong: {problem}")


class Subject:
    """One device, with a store of its own. `opened` reaches the hooks with none of the runtime's safeguards between."""

    def __init__(self, target: Target, options: Mapping[str, Any]) -> None:
        self._table = options
        self.site = Site.of(target, options)

    def with_new_store(self) -> Subject:
        return Subject(self.site.target, self._table)

    @contextlib.contextmanager
    def opened(self, graph: Graph) -> Iterator[object]:
        """A handle for the graph. Raises `Unsupported` if the backend declines any of it."""
        site = self.site
        for node in graph.nodes:
            if node.inputs and (reason := site.objection(node)):
                raise Unsupported(reason)
        handle = site.backend.call("init", graph=graph, target=site.target, options=site.options, store=site.store)
        try:
            yield handle
        finally:
            site.backend.call("destroy", handle=handle)

    def execute(self, handle: object, graph: Graph, inputs: Sequence[Any], on_device: bool = False) -> Sequence[Any]:
        """Run the hook, and check all that can be said of its outputs without their values."""
        borrowed = [(value, value.tobytes()) for value in inputs if isinstance(value, np.ndarray)]
        outputs = self.site.backend.call("execute", handle=handle, inputs=list(inputs), on_device=on_device)
        expect(all(value.tobytes() == before for value, before in borrowed), "execute wrote to an input")
        is_complete = isinstance(outputs, list | tuple) and len(outputs) == len(graph.outputs)
        expect(is_complete, f"execute must return a list of {len(graph.outputs)} outputs")
        may_stay = {position for _, position in graph.state.values()}
        others = [value for value, _ in borrowed]
        for position, output in enumerate(outputs):
            if isinstance(output, DeviceTensor):
                expect(on_device or position in may_stay, f"output {position} is a device tensor, unasked")
                expect(output.device == self.site.target.device, f"output {position} names another device")
            else:
                expect(isinstance(output, np.ndarray | np.generic), f"output {position} is not a numpy array")
                is_shared = any(np.may_share_memory(output, other) for other in others)
                expect(not is_shared, f"output {position} shares memory with an input or another output")
                others.append(output)
        return list(outputs)
