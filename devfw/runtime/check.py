"""Finding the first op at which a device departs from the reference.

Each op is first run with its result exposed, and judged on the operands that the device itself gave it, so that
rounding does not add up. That undoes fusion, so the real plan is judged too. If it alone is wrong, it is bisected.
"""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from devfw.errors import Unsupported
from devfw.ir import Constant, Graph, Node, dtypes, evaluate
from devfw.ir.dtypes import Array
from devfw.ir.meaning import apply
from devfw.runtime import tensors
from devfw.runtime.compare import mismatch, relative_error, tolerance_of
from devfw.runtime.handle import Handle
from devfw.runtime.partition import subgraph
from devfw.runtime.placement import Site
from devfw.runtime.tracing import Execution
from devfw.support import progress
from devfw.support.wording import counted, printable

_WINDOW_BYTES = 1 << 26  # How much is exposed at a time.
_DRIFT = 10  # Rounding through a whole model may reach this many times what one op is allowed.


@dataclass(frozen=True)
class Departure:
    """`source` is the op of the user's model, and `op` the one of devfw's that it became."""

    device: str
    source: str
    op: str
    detail: str

    def __str__(self) -> str:
        return f"{self.source or self.op} on {self.device}, in {self.op}: {self.detail}"


@dataclass
class CheckReport:
    """True if the model agrees with the reference. `error` is the largest relative L2 error of a partition's output."""

    checked: int = 0
    error: float = 0.0
    departures: list[Departure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.departures

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.ok:
            lines = [f"ok: the {counted(self.checked, 'op')} checked agree with the reference"]
        else:
            lines = [f"first departure from the reference: {self.departures[0]}"]
            lines += [f"later departures: {len(self.departures) - 1}"] * (len(self.departures) > 1)
        lines += [f"relative error of the outputs: {self.error:.1e}", *(f"note: {note}" for note in self.notes)]
        return printable("\n".join(lines))


def check(executions: Sequence[Execution]) -> CheckReport:
    report = CheckReport()
    with progress.task("Comparing with the reference"):
        for execution in executions:
            earlier = len(report.departures)
            _check_each_op(execution, report)
            whole = execution.backend.call(
                "execute", handle=execution.handle, inputs=list(execution.inputs), on_device=False
            )
            error = _error(execution.graph, execution.inputs, whole)
            report.error = max(report.error, error)
            if error > _allowed(execution.graph) and len(report.departures) == earlier:
                report.departures.append(_first_in_combination(execution, error))
    return report


def _departure(execution: Execution, node: Node, detail: str) -> Departure:
    return Departure(str(execution.target.device), node.source, node.op, detail)


def _run(execution: Execution, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The device's outputs for another graph. A store of its own leaves the model's as it was."""
    handle = Handle(Site(execution.backend, execution.target, execution.options), graph)
    try:
        return [tensors.on_host(output) for output in handle.execute(list(inputs))]
    finally:
        handle.destroy()


def _windows(graph: Graph) -> Iterator[list[Node]]:
    window: list[Node] = []
    size = 0
    for node in graph.nodes:
        if node.inputs:
            window.append(node)
            size += node.nbytes
        if window and (size > _WINDOW_BYTES or node is graph.nodes[-1]):
            yield window
            window, size = [], 0


def _check_each_op(execution: Execution, report: CheckReport) -> None:
    graph = execution.graph
    values = dict(zip(graph.inputs, execution.inputs, strict=True))
    readers_left = Counter(operand for node in graph.nodes for operand in node.inputs)
    for window in _windows(graph):
        inputs = list(dict.fromkeys(operand for node in window for operand in node.inputs if operand in values))
        exposed, given = subgraph(window, inputs, window, {}), [values[node] for node in inputs]
        try:
            values.update(zip(window, _run(execution, exposed, given), strict=True))
        except Unsupported as error:
            report.notes.append(f"{counted(len(window), 'op')} could not be checked one by one: {error}")
            values.update(zip(window, evaluate(exposed, given), strict=True))
        else:
            for node in window:
                _judge(execution, node, values, report)
        readers_left.subtract(operand for node in window for operand in node.inputs)
        values = {node: value for node, value in values.items() if readers_left[node]}


def _judge(execution: Execution, node: Node, values: Mapping[Node, Array], report: CheckReport) -> None:
    operands = [part.value if isinstance(part, Constant) else values[part] for part in node.inputs]
    tolerance = tolerance_of(part.dtype for part in (node, *node.inputs))
    report.checked += 1
    if problem := mismatch(values[node], apply(node, *operands), tolerance):
        report.departures.append(_departure(execution, node, problem))
    elif (
        node.op == "cast" and node.dtype == dtypes.FLOAT16 and np.any(np.isinf(values[node]) & np.isfinite(operands[0]))
    ):
        report.notes.append(f"{node.source or 'a cast'} overflows float16. precision='fp32' avoids that.")


def _allowed(graph: Graph) -> float:
    return _DRIFT * tolerance_of(node.dtype for node in graph.nodes)


def _error(graph: Graph, inputs: Sequence[Array], outputs: Sequence[Any]) -> float:
    return max(map(relative_error, map(tensors.on_host, outputs), evaluate(graph, inputs)), default=0.0)


def _first_in_combination(execution: Execution, error: float) -> Departure:
    """The last op of the shortest beginning of the graph that is wrong, as the device fuses it."""
    graph, inputs = execution.graph, execution.inputs
    nodes = [node for node in graph.nodes if node.inputs]

    def is_wrong(last: int) -> bool:
        done = set(nodes[: last + 1])
        live = [node for node in nodes[: last + 1] if node in graph.outputs or not done.issuperset(graph.users[node])]
        beginning = Graph(graph.inputs, live)
        return _error(beginning, inputs, _run(execution, beginning, inputs)) > _allowed(graph)

    node = nodes[bisect.bisect_left(range(len(nodes) - 1), True, key=is_wrong)]
    detail = f"it is right by itself, and wrong together with the ops before it (relative error {error:.1e})"
    return _departure(execution, node, detail)
