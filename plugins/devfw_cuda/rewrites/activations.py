"""Finding the activations for which torch has one kernel."""

import math
from typing import Any

from devfw.ir import Graph, Node, ops
from devfw.ir.dtypes import FLOAT32, FLOATS

ACTIVATIONS = frozenset({"gelu", "silu", "sigmoid", "hardswish", "hardsigmoid", "clamp"})

_X = ops.placeholder((2,), FLOAT32)
_GATE = ops.minimum(ops.maximum(_X + 3, 0), 6)
_CUBIC = math.sqrt(2 / math.pi) * (_X + 0.044715 * (_X * _X * _X))
_PATTERNS: list[tuple[Node, str, dict[str, Any]]] = [
    (_X * 0.5 * (1 + ops.pointwise("erf", _X * math.sqrt(0.5))), "gelu", {}),
    (_X * 0.5 * (1 + ops.pointwise("tanh", _CUBIC)), "gelu", {"approximate": "tanh"}),
    (_X / (1 + ops.pointwise("exp", -_X)), "silu", {}),
    (1 / (1 + ops.pointwise("exp", -_X)), "sigmoid", {}),
    (_X * _GATE / 6, "hardswish", {}),
    (_GATE / 6, "hardsigmoid", {}),
]
_BOUNDS = {"maximum": "min", "minimum": "max"}


def _matches(pattern: Node, node: Node, found: list[Node]) -> bool:
    """Whether `node` is `pattern`. `found` gains each node that stands where `_X` does."""
    if pattern is _X:
        found.append(node)
        return node is found[0]
    if not pattern.inputs:
        return ops.scalar_value(pattern) == ops.scalar_value(node)
    pairs = zip(pattern.inputs, node.inputs, strict=True)
    return pattern.op == node.op and all(_matches(part, x, found) for part, x in pairs)


def _activation(node: Node, inputs: tuple[Node, ...]) -> Node:
    node = ops.rebuild(node, inputs)
    for pattern, op, attrs in _PATTERNS if node.dtype == FLOAT32 else ():
        found: list[Node] = []
        if _matches(pattern, node, found) and found[0].shape == node.shape:
            return Node(op, (found[0],), attrs, node.shape, node.dtype)
    return node


def _clamp(node: Node, inputs: tuple[Node, ...]) -> Node:
    x = inputs[0]
    is_bounded = node.op in _BOUNDS and node.dtype in FLOATS and x.shape == node.shape
    if not is_bounded or (bound := ops.scalar_value(inputs[1])) is None or math.isnan(bound):
        return ops.rebuild(node, inputs)
    bounds = {_BOUNDS[node.op]: bound}
    if node.op == "minimum" and x.op == "clamp" and "max" not in x.attrs:
        x, bounds = x.inputs[0], {**x.attrs, **bounds}
    return Node("clamp", (x,), bounds, node.shape, node.dtype)


def fuse_activations(graph: Graph) -> Graph:
    return graph.rewrite(_activation).rewrite(_clamp)
