"""A stage lowered to one plan, and the inputs that the plan serves."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from devfw import sizes
from devfw.errors import ProgramError
from devfw.ir import Graph, Node, ops
from devfw.lowering.pairs import Complex
from devfw.lowering.scope import Scope, source_of
from devfw.passes import optimize
from devfw.program import Program, Ref, StateRef
from devfw.runtime import pairs, tensors
from devfw.runtime.placement import Placement
from devfw.runtime.plan import Plan, Watcher
from devfw.runtime.stages import Stage
from devfw.runtime.variation import Foreign, Inputs, Pattern

_BYTES_A_NODE = 10_000  # What the built-in backends keep of it on the host.


class Lowered:
    """Only tensors enter and leave the plan: the rest is settled here. It runs once `open` has made the plan."""

    def __init__(self, stage: Stage, pattern: Pattern, program: Program, precision: str) -> None:
        self.pattern, self._pieces = pattern, list(program.state)
        self.inputs = ", ".join(map(_describe, pattern.given))
        self.key: Hashable = None  # The inputs that it is bound to.
        self.guards = sizes.Guards()
        with self.guards.recording(pattern.has_symbols):
            graph = self._lower(stage, program)
            self.guards.cause = "a pass"
            self._graph = optimize(graph, precision)
        self._varies = pattern.has_symbols and any(node.varies for node in (*self._graph.inputs, *self._graph.nodes))

    def _lower(self, stage: Stage, program: Program) -> Graph:
        given = self.pattern.given
        state = {name: ops.placeholder(first.shape, first.dtype, name) for name, first in program.state.items()}
        known: dict[Ref | StateRef, Any] = dict(zip(stage.inputs, given, strict=True))
        scope = Scope(program.weights, known | {StateRef(name): node for name, node in state.items()})
        for call in stage.calls:
            self.guards.cause = source_of(call)
            scope.lower([call])
        outputs = [scope.resolve(argument) for argument in stage.outputs]
        given, self._complex_inputs = _packed(given)
        outputs, self._complex_outputs = _packed(outputs)
        updates = {name: scope.resolve(argument) for name, argument in stage.updates.items()}
        self._tensor_inputs = [position for position, value in enumerate(given) if isinstance(value, Node)]
        self._others = [(position, value) for position, value in enumerate(outputs) if not isinstance(value, Node)]
        self.is_all_tensors = len(self._tensor_inputs) == len(given) and not (self._others or self.pattern.has_symbols)
        self.is_all_tensors &= not (self._complex_inputs or self._complex_outputs)
        needed = set(Graph([], _nodes([*outputs, *updates.values()])).nodes) if self.pattern.has_symbols else set()
        self._tables = [table for table in self.pattern.symbols.close() if table.node in needed]
        self._table_values = [table.present_value() for table in self._tables]
        return _graph([*_nodes(given), *(table.node for table in self._tables)], _nodes(outputs), state, updates)

    def open(self, placement: Placement) -> None:
        self.guards.cause = f"the backend {placement.site.backend.name}"
        with self.guards.recording(self.pattern.has_symbols):
            self.plan = Plan(self._graph, self._pieces, placement)
        # Backends that can be resized share their working memory. Any other is taken to hold its largest step.
        nodes = [node for node in self._graph.nodes if node.inputs and node.op != "expand"]
        own = 0 if placement.site.backend.has("resize") else 2 * max((node.nbytes for node in nodes), default=0)
        self.nbytes = _BYTES_A_NODE * len(nodes) + own

    def misfit(self, inputs: Inputs) -> str:
        """Why the plan does not serve `inputs`, if so. It must be bound again afterwards."""
        self.key = None
        return self.pattern.bind(inputs) or self.guards.complaint()

    def rebind(self, key: Hashable, inputs: Inputs) -> bool:
        """Make the plan ready for `inputs`, if it serves them."""
        self.key = None
        if self.pattern.bind(inputs) or not self.guards.hold():
            return False
        self._table_values = [table.present_value() for table in self._tables]
        if self._varies:
            for step in self.plan.steps:
                step.handle.resize()
        self.key = key
        return True

    def run(self, values: list[Any], state: dict[str, Any], on_device: bool, watch: Watcher | None) -> list[Any]:
        if self._complex_inputs:
            values = [pairs.for_graph(x) if at in self._complex_inputs else x for at, x in enumerate(values)]
        inputs = [*map(values.__getitem__, self._tensor_inputs), *self._table_values]
        results = self.plan.run(inputs, state, on_device, watch)
        for position, other in self._others:
            is_handed_on = isinstance(other, Foreign)
            results.insert(position, tensors.host_copy(values[other.position]) if is_handed_on else sizes.now(other))
        for position in self._complex_outputs:
            results[position] = pairs.from_graph(results[position])
        return results

    def destroy(self) -> None:
        self.plan.destroy()


def _describe(value: Any) -> str:
    if isinstance(value, Node | Complex):
        return f"{value.dtype}[{', '.join(map(_describe, value.shape))}]"
    return "any" if sizes.varies(value) else f"{list(value.shape)}" if isinstance(value, Foreign) else repr(value)


def _packed(values: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """`values` with each complex one as a real tensor of pairs, and the positions of those."""
    positions = [position for position, value in enumerate(values) if isinstance(value, Complex)]
    return [value.packed() if isinstance(value, Complex) else value for value in values], positions


def _nodes(values: Sequence[Any]) -> list[Node]:
    return [value for value in values if isinstance(value, Node)]


def _graph(inputs: list[Node], outputs: list[Node], state: dict[str, Node], updates: dict[str, Any]) -> Graph:
    positions = {name: position for position, name in enumerate(state, len(inputs))}
    for name, new in updates.items():
        old = state.get(name)
        if old is None or not isinstance(new, Node) or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise ProgramError(f"the state {name!r} is {old!r}, and cannot be updated to {new!r}")
    pairs = {name: (positions[name], position) for position, name in enumerate(updates, len(outputs))}
    return Graph([*inputs, *state.values()], [*outputs, *updates.values()], pairs)
