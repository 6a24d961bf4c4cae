"""Recurrent layers. A short sequence is unrolled, and any other runs as a loop over unrolled chunks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from devfw.ir import Node, dtypes, ops
from devfw.ir.dtypes import DType
from devfw.lowering.aten.activations import relu, sigmoid
from devfw.lowering.aten.common import Ints, require, select, tanh
from devfw.lowering.aten.flow import UNROLLED, chunk_sizes, is_short, loop_in_chunks
from devfw.lowering.aten.joins import stack
from devfw.lowering.aten.products import linear
from devfw.lowering.aten.views import chunk, transpose, unbind
from devfw.lowering.deferred import Deferred
from devfw.lowering.table import lowers
from devfw.program import Ref
from devfw.program.builder import Builder

State = tuple[Node, ...]
# From the input's and the hidden state's share of the gates, and the state: the next state, the hidden part first.
Cell = Callable[[Node, Node, State], State]


def _plain_cell(activation: Callable[[Node], Node], from_input: Node, from_hidden: Node, _state: State) -> State:
    return (activation(from_input + from_hidden),)


def _gru_cell(from_input: Node, from_hidden: Node, state: State) -> State:
    input_reset, input_update, input_new = chunk(from_input, 3, -1)
    hidden_reset, hidden_update, hidden_new = chunk(from_hidden, 3, -1)
    new = tanh(input_new + sigmoid(input_reset + hidden_reset) * hidden_new)
    return ((state[0] - new) * sigmoid(input_update + hidden_update) + new,)


def _lstm_cell(from_input: Node, from_hidden: Node, state: State) -> State:
    admit, forget, new, emit = map(Node.__add__, chunk(from_input, 4, -1), chunk(from_hidden, 4, -1))
    memory = sigmoid(forget) * state[1] + sigmoid(admit) * tanh(new)
    return sigmoid(emit) * tanh(memory), memory


def _sweep(cell: Cell, x: Node, state: State, weights: Sequence[Node], biased: bool, backwards: bool) -> State:
    """One direction of one layer: its outputs, then its last state."""
    input_weight, hidden_weight, *rest = weights
    input_bias, hidden_bias = rest[:2] if biased else (None, None)
    projections = rest[2:] if biased else rest
    steps, outputs = unbind(linear(x, input_weight, input_bias)), []
    for from_input in reversed(steps) if backwards else steps:
        hidden, *memory = cell(from_input, linear(state[0], hidden_weight, hidden_bias), state)
        state = (functools.reduce(linear, projections, hidden), *memory)
        outputs.append(state[0])
    return stack(outputs[::-1] if backwards else outputs), *state


def _layers(
    cell: Cell,
    x: Node,
    first_state: Any,
    weights: Sequence[Node],
    biased: bool,
    layers: int,
    _dropout: float,
    _training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Node]:
    dtype, directions = x.dtype, 1 + bidirectional
    first_state = (first_state,) if isinstance(first_state, Node) else first_state
    count = len(weights) // (layers * directions)
    x, last_states = ops.widen(transpose(x, 0, 1) if batch_first else x), []
    for layer in range(layers):
        sweeps = []
        for index in range(layer * directions, (layer + 1) * directions):
            state = tuple(ops.widen(select(part, 0, index)) for part in first_state)
            own = [ops.widen(weight) for weight in weights[index * count : (index + 1) * count]]
            sweeps.append(_sweep(cell, x, state, own, biased, backwards=index % directions == 1))
        x = ops.concat([sweep[0] for sweep in sweeps], -1)
        last_states += [sweep[1:] for sweep in sweeps]
    results = [transpose(x, 0, 1) if batch_first else x, *map(stack, zip(*last_states, strict=True))]
    return [ops.cast(result, dtype) for result in results]


def _looped(
    builder: Builder, op: str, sweeps: Sequence[tuple[Ref, Sequence[Ref], Any]], biased: bool, layers: int, sizes: Ints
) -> list[tuple[Ref, Sequence[Ref]]]:
    """One loop for several sweeps, each a sequence, a first state and weights. Gives their outputs and last states."""
    parts = len(sweeps[0][1])
    carried = len(sweeps) * parts

    def turn(given: tuple[Ref, ...]) -> list[Ref]:
        states, outputs = [], []
        for index, (_, _, weights) in enumerate(sweeps):
            arguments = (given[carried + index], given[index * parts : (index + 1) * parts], weights, biased, layers)
            output, *state = builder.call_for(1 + parts, UNROLLED + op, *arguments, 0.0, False, False, False)
            outputs.append(output)
            states += state
        return [*states, *outputs]

    count = carried + len(sweeps)
    first = tuple(part for _, state, _ in sweeps for part in state)
    sequences = tuple(x for x, _, _ in sweeps)
    last = loop_in_chunks(builder, first, sequences, sizes, builder.body(count, turn))
    return [(output, last[index * parts : (index + 1) * parts]) for index, output in enumerate(last[carried:])]


def _in_chunks(
    dtype: DType, sizes: Ints, builder: Builder, op: str, x: Ref, first_state: Any, weights: Any, *rest: Any
) -> list[Ref]:
    """Layers of one direction share a loop. With two, a layer needs the whole of the one below, and has its own."""
    biased, layers, _dropout, _training, bidirectional, batch_first = rest

    def converted(value: Ref, dtype: DType) -> Ref:
        return builder.call("aten.to.dtype", value, dtype)

    def swapped(value: Ref) -> Ref:
        return builder.call("aten.transpose.int", value, 0, 1) if batch_first else value

    def flipped(value: Ref) -> Ref:
        return builder.call("aten.flip.default", value, (0,))

    given = first_state if isinstance(first_state, tuple) else (first_state,)
    x, *state = (converted(value, dtypes.widened(dtype)) for value in (swapped(x), *given))
    if bidirectional:
        count, ends = len(weights) // (2 * layers), []
        for layer in range(layers):
            sweeps = []
            for index, sequence in enumerate((x, flipped(x)), 2 * layer):
                own = [builder.call("aten.narrow.default", part, 0, index, 1) for part in state]
                sweeps.append((sequence, own, weights[index * count : (index + 1) * count]))
            (forwards, forward_end), (backwards, backward_end) = _looped(builder, op, sweeps, biased, 1, sizes)
            x = builder.call("aten.cat.default", (forwards, flipped(backwards)), -1)
            ends += [forward_end, backward_end]
        last: Sequence[Ref] = [builder.call("aten.cat.default", parts, 0) for parts in zip(*ends, strict=True)]
    else:
        ((x, last),) = _looped(builder, op, [(x, state, weights)], biased, layers, sizes)
    return [converted(value, dtype) for value in (swapped(x), *last)]


def _recurrent(cell: Cell, x: Node, *rest: Any) -> list[Node]:
    *_, dropout, training, _bidirectional, batch_first = rest
    require(not training or dropout == 0, "dropout in training mode needs random numbers")
    if not is_short(x.shape[batch_first]):
        raise Deferred(functools.partial(_in_chunks, x.dtype, chunk_sizes(x.shape[batch_first])))
    return _layers(cell, x, *rest)


_CELLS: dict[str, Cell] = {
    "aten.rnn_tanh.input": functools.partial(_plain_cell, tanh),
    "aten.rnn_relu.input": functools.partial(_plain_cell, relu),
    "aten.gru.input": _gru_cell,
    "aten.lstm.input": _lstm_cell,
}
for _name, _cell in _CELLS.items():
    lowers(_name)(functools.partial(_recurrent, _cell))
    lowers(UNROLLED + _name)(functools.partial(_layers, _cell))
