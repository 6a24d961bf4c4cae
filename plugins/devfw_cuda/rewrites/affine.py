"""Folding a constant scale and shift for each channel, such as a batch norm's, into the op before them."""

from devfw.ir import Constant, Graph, Node, ops
from devfw.ir.dtypes import FLOATS
from devfw_cuda.rewrites.nodes import has_one_reader, is_within, like

_MAX_SCALE = 1024  # A larger one might take a float16 weight out of range.


def fuse_affine(graph: Graph) -> Graph:
    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op in ("mul", "add") and node.dtype in FLOATS:
            for position in (0, 1):
                x, other = inputs[position], inputs[1 - position]
                if (
                    x.shape == node.shape
                    and isinstance(other, Constant)
                    and has_one_reader(graph, node.inputs[position])
                ):
                    folded = (_scaled if node.op == "mul" else _shifted)(x, other)
                    if folded is not None:
                        return folded
        return ops.rebuild(node, inputs)

    return graph.rewrite(rule)


def _per_channel(constant: Node, x: Node) -> Node | None:
    return ops.reshape(constant, (-1,)) if (constant.size,) == constant.shape[-1:] == x.shape[-1:] else None


def _takes_bias(x: Node) -> bool:
    return x.op == "conv" or (x.op == "matmul" and x.inputs[1].ndim == 2)


def _scaled(x: Node, factor: Node) -> Node | None:
    if (scale := _per_channel(factor, x)) is None:
        return None
    if x.op == "norm" and len(x.inputs) == 1:
        return like(x, [*x.inputs, scale])
    if not _takes_bias(x) or not isinstance(weight := x.inputs[1], Constant) or not is_within(scale, _MAX_SCALE):
        return None
    along = ops.reshape(scale, (-1, *[1] * (weight.ndim - 1))) if x.op == "conv" else scale
    scaled = ops.cast(ops.widen(weight) * along, weight.dtype)
    return like(x, [x.inputs[0], scaled, *(bias * scale for bias in x.inputs[2:])])


def _shifted(x: Node, term: Node) -> Node | None:
    shift = _per_channel(term, x)
    if shift is not None and x.op == "norm" and x.attrs["center"] and len(x.inputs) == 2:
        return like(x, [*x.inputs, shift])
    if shift is not None and _takes_bias(x):
        bias = x.inputs[2] + shift if len(x.inputs) > 2 else shift
        return like(x, [*x.inputs[:2], bias])
    if x.op == "mul":
        return Node("addcmul", (term, *x.inputs), {}, x.shape, x.dtype)
    return None
