"""Moving views past pointwise ops, so that a product meets its bias and its activation."""

import numpy as np

from devfw.ir import Constant, Graph, Node, ops, opset
from devfw_cuda.rewrites.nodes import like


def sink_views(graph: Graph) -> Graph:
    return graph.rewrite(_sunk)


def _sunk(node: Node, inputs: tuple[Node, ...]) -> Node:
    if node.op == "permute":
        return ops.permute(inputs[0], node.attrs["axes"])
    if node.op == "reshape":
        return ops.reshape(inputs[0], node.shape)
    varying = [x for x in inputs if not isinstance(x, Constant)]
    view = next((x for x in varying if x.op in ("permute", "reshape") and x.shape == node.shape), None)
    if node.op not in opset.POINTWISE or view is None:
        return ops.rebuild(node, inputs)
    inner = view.inputs[0]
    if view.op == "permute":
        back = np.argsort(view.attrs["axes"]).tolist()
        operands = [ops.permute(ops.reshape(x, (1,) * (node.ndim - x.ndim) + x.shape), back) for x in inputs]
    elif all(
        x.size == 1 or (x.op == "reshape" and (x.inputs[0].shape, x.shape) == (inner.shape, view.shape)) for x in inputs
    ):
        operands = [ops.reshape(x, () if x.size == 1 < node.size else inner.shape) for x in inputs]
    else:
        return ops.rebuild(node, inputs)
    moved = Node(node.op, tuple(operands), node.attrs, inner.shape, node.dtype)
    return like(view, [moved], node.dtype)
