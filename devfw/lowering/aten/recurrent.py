"""Recurrent layers, unrolled over the length of the sequence."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from devfw.ir import Node, ops
from devfw.lowering.aten.activations import relu, sigmoid
from devfw.lowering.aten.common import aten, require, select, tanh
from devfw.lowering.aten.joins import stack
from devfw.lowering.aten.products import linear
from devfw.lowering.aten.views import chunk, transpose, unbind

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
    dropout: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Node]:
    require(not training or dropout == 0, "dropout in training mode needs random numbers")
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


aten("rnn_tanh.input")(functools.partial(_layers, functools.partial(_plain_cell, tanh)))
aten("rnn_relu.input")(functools.partial(_layers, functools.partial(_plain_cell, relu)))
aten("gru.input")(functools.partial(_layers, _gru_cell))
aten("lstm.input")(functools.partial(_layers, _lstm_cell))
