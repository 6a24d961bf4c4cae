"""Doing without float64, which many GPUs lack, where that changes no bit."""

import numpy as np

from devfw.ir import Graph, Node, ops
from devfw.ir.dtypes import FLOAT32, FLOAT64

# float64 has over twice the digits, so rounding one of these to it first makes no difference to the float32.
_EXACTLY_ROUNDED = ("add", "sub", "mul", "div", "sqrt")


def narrow_doubles(graph: Graph) -> Graph:
    """`x.double().reciprocal().float()` is `x.reciprocal()`. torch's GradScaler writes the former."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        wide = inputs[0]
        if (node.op, node.dtype, wide.dtype) == ("cast", FLOAT32, FLOAT64) and wide.op in _EXACTLY_ROUNDED:
            operands = [narrow for x in wide.inputs if (narrow := _as_float32(x)) is not None]
            if len(operands) == len(wide.inputs):
                return ops.pointwise(wide.op, *operands)
        return ops.rebuild(node, inputs)

    return graph.rewrite(rule) if any(node.dtype == FLOAT64 for node in graph.nodes) else graph


def _as_float32(x: Node) -> Node | None:
    if x.op == "cast" and x.inputs[0].dtype == FLOAT32:
        return x.inputs[0]
    value = ops.scalar_value(x)
    is_exact = value is not None and abs(value) <= float(np.finfo(FLOAT32).max) and float(np.float32(value)) == value
    return ops.cast(x, FLOAT32) if is_exact else None
