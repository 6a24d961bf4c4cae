"""Reading many tokens at once with a mixture of experts, or with a recurrent model, from its trace for one.

Only the few calls that lead from a state to its next value must go token by token. A scan runs those, and gives each
row the state that it starts from. All else, which is where the weights are, then runs on the rows together.
"""

from __future__ import annotations

import dataclasses
import graphlib
from collections.abc import Mapping, Sequence
from typing import Any

from devfw.errors import Unsupported
from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32, INT64
from devfw.language.steps import POSITIONS, Steps, first_slots
from devfw.lowering.deferred import Deferred
from devfw.lowering.scope import Scope
from devfw.passes.patterns import experts
from devfw.program import Argument, Block, Call, Method, Ref, StateRef, walk
from devfw.program.builder import Builder

ROWS = 32  # The scan is unrolled, so more would take longer to compile than they save.


class Chunked:
    """It raises `Unsupported` if the model's states cannot be carried in this way."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._one, self._many = (_values(steps, rows) for rows in (1, ROWS))
        self.method = self._method()

    def _method(self) -> Method:
        method = self._steps.answering(ROWS, apart=False, greedy=False)
        # Sizes are read from any tensor, states included, and so would tie every call to a state.
        calls = [call for call in method.calls if call.results and not self._is_number(Ref(call.results[0]))]
        builder = Builder.beside(method)
        for name, new in zip(self._steps.states, self._steps.traced.results[1:], strict=True):
            self._carry(builder, name, new, self._cycle(calls, self._steps.states[name], new))
        whole = Block((*calls, *builder.calls), ())
        whole = walk.substituted_block(whole, lambda leaf: self._many[leaf] if self._is_number(leaf) else leaf)
        return dataclasses.replace(method, calls=_in_order(whole.calls))

    def _is_number(self, leaf: Argument) -> bool:
        return isinstance(leaf, Ref) and not isinstance(self._many.get(leaf), Node | None)

    @staticmethod
    def _cycle(calls: Sequence[Call], old: Ref, new: Argument) -> tuple[Call, ...]:
        """The calls on the way from `old` to `new`."""
        reached, after = {old}, []
        for call in calls:
            if not reached.isdisjoint(walk.references(call.args)):
                reached.update(walk.results([call]))
                after.append(call)
        return walk.without_dead_calls(after, (new,))

    def _carry(self, builder: Builder, name: str, new: Argument, cycle: tuple[Call, ...]) -> None:
        """Define the traced method's input for the state `name`."""
        steps, old = self._steps, self._steps.states[name]
        read = [ref for ref in walk.free(Block(cycle, (new,))) if ref != old]
        by_row = [ref for ref in read if not self._is_number(ref) and self._one[ref].shape != self._many[ref].shape]

        def turn(given: tuple[Ref, ...]) -> list[Argument]:
            state, position, *rows = given
            values: dict[Argument, Any] = {ref: self._one[ref] for ref in read if self._is_number(ref)}
            values.update(zip((*by_row, old), (*rows, steps.begun(builder, name, position, state)), strict=True))
            for call in cycle:
                args: Any = walk.substituted(call.args, lambda leaf: values.get(leaf, leaf))
                results = builder.call_for(len(call.results), call.op, *args, label=call.label)
                values.update(zip(walk.results([call]), results, strict=True))
            return [steps.unless_idle(builder, name, position, values.get(new, new), state), values[old]]

        positions = builder.call("aten.reshape.default", POSITIONS, (ROWS, 1))
        sequences = (positions, *(self._rows_first(builder, ref) for ref in by_row))
        body = builder.body(1 + len(sequences), turn)
        _, starts = builder.call_for(2, "higher_order.scan", (first_slots(builder, name, 1),), sequences, body)
        builder.append(Call("aten.squeeze.dim", (starts, 1), (old.id,)))

    def _rows_first(self, builder: Builder, ref: Ref) -> Ref:
        """[ROWS, ...], with what the value would be for each row alone."""
        one, many = self._one[ref].shape, self._many[ref].shape
        for axis in range(len(one)):
            if many == (*one[:axis], ROWS * one[axis], *one[axis + 1 :]):
                split = builder.call("aten.reshape.default", ref, (*one[:axis], ROWS, *one[axis:]))
                order = (axis, *(other for other in range(len(one) + 1) if other != axis))
                return builder.call("aten.permute.default", split, order)
        raise Unsupported("a recurrent layer does not keep its rows apart")


def most_rows(steps: Steps, wanted: int) -> int:
    """`wanted`, or fewer if the experts that so many rows pick might not fit in a GPU's buffer."""
    if not steps.is_cached or not {"aten.bmm.default", "aten.index.Tensor"} <= {call.op for call in steps.traced.calls}:
        return wanted
    try:
        nodes = [value for value in _values(steps, 1).values() if isinstance(value, Node)]
    except Unsupported:
        return 1
    stacks = {
        (x.shape[0], x.inputs[0].shape[0], x.size // x.shape[0]) for x in map(experts.picking, nodes) if x is not None
    }
    rows = 1
    while rows < wanted and all(
        experts.picked_elements(2 * rows * chosen, *sizes) <= experts.MOST_PICKED for chosen, *sizes in stacks
    ):
        rows *= 2
    return min(rows, wanted)


def _values(steps: Steps, rows: int) -> Mapping[Any, Any]:
    """The node or the number of each value, for so many rows."""
    steps = Steps(steps.program, steps.room - steps.blank, rows)
    known: dict[Ref | StateRef, Any] = {Ref(number): ops.placeholder((rows,), INT64) for number in range(2)}
    known |= {StateRef(name): ops.placeholder(*piece) for name, piece in steps.pieces(FLOAT32).items()}
    for name, ref in steps.states.items():
        known[ref] = known[StateRef(name)]
    scope = Scope(steps.program.weights, known)
    try:
        scope.lower(steps.answering(rows, apart=True, greedy=False).calls)
    except Deferred as deferred:
        raise Unsupported("the model is more than one graph") from deferred
    # What `answering` adds after the clamped positions is numbered in another way when the rows are not apart.
    last = Builder.beside(steps.traced).new_value().id
    return {ref: value for ref, value in scope.values.items() if isinstance(ref, Ref) and ref.id <= last}


def _in_order(calls: Sequence[Call]) -> tuple[Call, ...]:
    makers = {result: number for number, call in enumerate(calls) for result in call.results}
    needs = {
        number: [makers[ref.id] for ref in walk.free(call.args) if ref.id in makers]
        for number, call in enumerate(calls)
    }
    try:
        return tuple(calls[number] for number in graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise Unsupported("two recurrent states depend on each other") from error
