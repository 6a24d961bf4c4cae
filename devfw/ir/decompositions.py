"""Each fused op in terms of plainer ones, for a backend that declines it or is older than it."""

import math
from collections.abc import Callable

import numpy as np

from devfw.ir import ops
from devfw.ir.dtypes import INT32
from devfw.ir.graph import Graph
from devfw.ir.node import Node


def _over_rows(x: Node, kind: str) -> Node:
    return ops.reduce(x, kind, [-1], keep=True)


def _softmax(node: Node) -> Node:
    shifted = node.inputs[0] - _over_rows(node.inputs[0], "max")
    weights = ops.pointwise("exp", shifted)
    total = _over_rows(weights, "sum")
    return shifted - ops.pointwise("log", total) if node.attrs["log"] else weights / total


def _norm(node: Node) -> Node:
    (x,), length = node.inputs, node.shape[-1]
    if node.attrs["center"]:
        x = x - _over_rows(x, "sum") / length
    return x * (1.0 / ops.pointwise("sqrt", _over_rows(x * x, "sum") / length + node.attrs["eps"]))


def _attention(node: Node) -> Node:
    q, k, v = node.inputs[:3]
    extras = dict(zip(node.attrs["extras"], node.inputs[3:], strict=True))
    batch, heads, queries, _ = q.shape
    keys, grouped = k.shape[2], (batch, k.shape[1], heads // k.shape[1] * queries, -1)
    scores = ops.matmul(ops.reshape(q, grouped), ops.move_axis(k, -1, -2)) * node.attrs["scale"]
    scores = ops.reshape(scores, (batch, heads, queries, keys))
    if cap := node.attrs["softcap"]:
        scores = ops.pointwise("tanh", scores / cap) * cap
    if "mask" in extras:
        scores = scores + extras["mask"]
    if "limit" in extras:
        numbers = ops.constant(np.arange(keys), INT32)
        scores = ops.where(numbers < ops.reshape(extras["limit"], (batch, 1, queries, 1)), scores, -math.inf)
        # A cache may hold anything beyond the limit, and zero times infinity is no zero.
        filled = ops.reshape(_over_rows(extras["limit"], "max"), (batch, 1, 1, 1))
        v = ops.where(ops.reshape(numbers, (keys, 1)) < filled, v, 0.0)
    top = _over_rows(scores, "max")
    weights = ops.pointwise("exp", scores - ops.where(ops.pointwise("eq", top, -math.inf), 0.0, top))
    total = _over_rows(weights, "sum")
    mixed = ops.matmul(ops.reshape(ops.cast(weights, v.dtype), grouped), v)
    return ops.reshape(mixed, node.shape) / ops.where(ops.pointwise("eq", total, 0.0), 1.0, total)


# A decomposition may use other fused ops, but must come down to plain ops of op set 1.
DECOMPOSITIONS: dict[str, Callable[[Node], Node]] = {"softmax": _softmax, "norm": _norm, "attention": _attention}


def decomposed(graph: Graph, unwanted: Callable[[Node], object]) -> Graph:
    """`graph` with each fused op that is `unwanted` spelled out. It is the same object if there is none."""
    while chosen := {node for node in graph.nodes if node.op in DECOMPOSITIONS and unwanted(node)}:
        graph = _spelled_out(graph, chosen)
    return graph


def _spelled_out(graph: Graph, chosen: set[Node]) -> Graph:
    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        new = ops.rebuild(node, inputs)
        return DECOMPOSITIONS[node.op](new) if node in chosen else new

    return graph.rewrite(rule)
