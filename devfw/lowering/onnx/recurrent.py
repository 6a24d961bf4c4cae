"""RNN, GRU and LSTM, each as a scan in which both directions take their steps side by side."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from devfw.ir import Node, ops
from devfw.ir.dtypes import INT32
from devfw.lowering.aten.common import along, clip, iota, require, select
from devfw.lowering.aten.joins import stack
from devfw.lowering.aten.products import linear
from devfw.lowering.aten.views import chunk, transpose
from devfw.lowering.onnx.arithmetic import ACTIVATIONS
from devfw.lowering.onnx.entry import MICROSOFT, call, written
from devfw.lowering.onnx.indexing import reverse_sequence
from devfw.lowering.table import lowers
from devfw.program import Argument, Ref
from devfw.program.builder import Builder

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}  # Whether each goes backwards.
_DEFAULT_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_PARAMETER_COUNTS = {"Affine": 2, "ScaledTanh": 2, "HardSigmoid": 2, "LeakyRelu": 1, "ThresholdedRelu": 1, "Elu": 1}


def _in_order(x: Node, lengths: Node | None, backwards: bool) -> Node:
    if not backwards:
        return x
    return ops.flip(x, 0) if lengths is None else reverse_sequence(x, lengths)


def _own(x: Node, sweep: int, axis: int = 0) -> Node:
    return ops.widen(select(x, axis, sweep))


@lowers("devfw.sweep_start")
def start(
    sweep: int,
    backwards: bool,
    layout: int,
    x: Node,
    w: Node,
    r: Node,
    b: Node | None,
    lengths: Node | None,
    *first: Any,
) -> list[Node]:
    """The input's share of the gates and whether each step counts, in the order of the steps. Then the first state."""
    x = _in_order(ops.widen(transpose(x, 0, 1) if layout else x), lengths, backwards)
    gates = linear(x, _own(w, sweep), None if b is None else chunk(_own(b, sweep), 2)[0])
    time = along(iota(x.shape[0]), 0, 3)
    counts = time >= 0 if lengths is None else time < along(ops.cast(lengths, INT32), 1, 3)
    zeros = ops.full((x.shape[1], r.shape[2]), 0, x.dtype)
    return [gates, counts, *(zeros if part is None else _own(part, sweep, layout) for part in first)]


@lowers("devfw.sweep_step")
def step(
    kind: str,
    sweep: int,
    style: Sequence[Any],
    weights: Sequence[Any],
    gates: Node,
    counts: Node | None,
    *state: Node,
) -> list[Node]:
    """The next state, of which the hidden part comes first."""
    named, bound, is_variant = style
    f, g, h, *_ = [_activation(*one) for one in named] * 3  # A kind uses as many as it has.
    r, b, peepholes = (None if weight is None else _own(weight, sweep) for weight in weights)
    assert r is not None
    bias = ops.full(r.shape[:1], 0, r.dtype) if b is None else chunk(b, 2)[1]

    def bounded(x: Node) -> Node:
        return x if bound is None else clip(x, -bound, bound)

    if kind == "RNN":
        new = [f(bounded(gates + linear(state[0], r, bias)))]
    elif kind == "GRU":
        new = [_gru(gates, state[0], r, bias, lambda x: f(bounded(x)), lambda x: g(bounded(x)), is_variant)]
    else:
        admit, emit, forget, cell = chunk(gates + linear(state[0], r, bias), 4, -1)
        looks = None if peepholes is None else chunk(peepholes, 3)

        def gate(x: Node, index: int, memory: Node) -> Node:
            return f(bounded(x if looks is None else x + looks[index] * memory))

        admit = gate(admit, 0, state[1])
        memory = (1 - admit if is_variant else gate(forget, 2, state[1])) * state[1] + admit * g(bounded(cell))
        new = [gate(emit, 1, memory) * h(memory), memory]
    return new if counts is None else [ops.where(counts, *pair) for pair in zip(new, state, strict=True)]


def _activation(name: str, *parameters: float) -> Callable[[Node], Node]:
    formulas = {own.lower(): formula for own, formula in ACTIVATIONS.items()}
    require(name.lower() in formulas, f"unknown activation {name!r}")
    return lambda x: formulas[name.lower()](x, *parameters)


def _gru(
    gates: Node,
    hidden: Node,
    r: Node,
    bias: Node,
    f: Callable[[Node], Node],
    g: Callable[[Node], Node],
    resets_late: int,
) -> Node:
    size = hidden.shape[-1]
    rows = 3 * size if resets_late else 2 * size
    recurrent = linear(hidden, ops.narrow(r, 0, 0, rows), ops.narrow(bias, 0, 0, rows))
    keep, reset = (f(ops.narrow(gates, -1, at, size) + ops.narrow(recurrent, -1, at, size)) for at in (0, size))
    if resets_late:
        recalled = reset * ops.narrow(recurrent, -1, 2 * size, size)
    else:
        recalled = linear(reset * hidden, ops.narrow(r, 0, rows, size), ops.narrow(bias, 0, rows, size))
    new = g(ops.narrow(gates, -1, 2 * size, size) + recalled)
    return (hidden - new) * keep + new


@lowers("devfw.sweeps_end")
def end(
    directions: Sequence[bool], layout: int, x: Node, lengths: Node | None, outputs: Sequence[Node], *states: Any
) -> list[Node]:
    y = stack([_in_order(output, lengths, way) for output, way in zip(outputs, directions, strict=True)], 1)
    last = list(map(stack, states))
    if lengths is not None:
        lengths = ops.cast(lengths, INT32)
        y = ops.where(along(iota(y.shape[0]), 0, 4) < along(lengths, 2, 4), y, 0)
        last = [ops.where(along(lengths, 1, 3) > 0, part, 0) for part in last]
    results = [ops.move_axis(y, 2, 0), *(transpose(part, 0, 1) for part in last)] if layout else [y, *last]
    return [ops.cast(result, x.dtype) for result in results]


def _layer(
    kind: str,
    builder: Builder,
    x: Argument,
    w: Argument,
    r: Argument,
    b: Argument = None,
    lengths: Argument = None,
    first_hidden: Argument = None,
    first_memory: Argument = None,
    peepholes: Argument = None,
    *,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
    linear_before_reset: int = 0,
    length_varies: bool = False,
) -> Sequence[Ref]:
    directions, each = _DIRECTIONS[direction], len(_DEFAULT_ACTIVATIONS[kind])
    unused = list(activation_alpha), list(activation_beta)
    named: list[Argument] = [
        (name, *(values.pop(0) for values in unused[: _PARAMETER_COUNTS.get(name, 0)] if values))
        for name in activations or _DEFAULT_ACTIVATIONS[kind] * len(directions)
    ]
    first = (first_hidden, first_memory) if kind == "LSTM" else (first_hidden,)
    parts, sweeps = len(first), len(directions)
    starts = [
        builder.call_for(2 + parts, "devfw.sweep_start", sweep, backwards, layout, x, w, r, b, lengths, *first)
        for sweep, backwards in enumerate(directions)
    ]
    carried = tuple(part for own in starts for part in own[2:])
    sequences = (*(own[0] for own in starts), *(() if lengths is None else starts[0][1:2]))

    def turn(given: tuple[Ref, ...]) -> list[Ref]:
        states: list[Ref] = []
        for sweep in range(sweeps):
            style = tuple(named[sweep * each : (sweep + 1) * each]), clip, input_forget or linear_before_reset
            own = given[len(carried) + sweep], None if lengths is None else given[-1], *given[sweep * parts :][:parts]
            states += builder.call_for(parts, "devfw.sweep_step", kind, sweep, style, (r, b, peepholes), *own)
        return [*states, *states[::parts]]

    block = builder.body(len(carried) + len(sequences), turn)
    scan = "devfw.scan_in_chunks" if length_varies else "higher_order.scan"
    results = builder.call_for(len(carried) + sweeps, scan, carried, sequences, block)
    states = (results[part : len(carried) : parts] for part in range(parts))
    return builder.call_for(1 + parts, "devfw.sweeps_end", directions, layout, x, lengths, results[-sweeps:], *states)


for _kind in _DEFAULT_ACTIVATIONS:
    written(_kind, ignores=("hidden_size",))(functools.partial(_layer, _kind))


@written(MICROSOFT + "DynamicQuantizeLSTM", ignores=("hidden_size",), also=_layer)
def quantized_lstm(builder: Builder, x: Argument, w: Argument, r: Argument, *rest: Argument, **style: Any) -> Any:
    """Only the weights are quantized here, where ONNX Runtime also rounds what they multiply."""
    *others, w_scale, w_zero, r_scale, r_zero = rest

    def restored(weight: Argument, *parameters: Argument) -> Ref:
        columns = [builder.call("devfw.per_direction", parameter) for parameter in parameters]
        return builder.call("aten.transpose.int", call(builder, "DequantizeLinear", weight, *columns), 1, 2)

    return _layer("LSTM", builder, x, restored(w, w_scale, w_zero), restored(r, r_scale, r_zero), *others, **style)


@lowers("devfw.per_direction")
def per_direction(parameter: Node) -> Node:
    return ops.reshape(parameter, (parameter.shape[0], 1, -1))
