"""Turning the convolutions and matrix products of quantized tensors into products of their codes.

Such a product keeps its op, has the attribute `integer`, and gives int32. Its inputs are the codes, an int8 weight and
the code that stands in the padding. It sums `(code + dot.shift(codes' type)) * weight`, and the graph takes away what
the shift and the zero points have added. A depthwise one has an int16 weight, and sums `(code - zero) * weight`.
"""

import numpy as np

from devfw.ir import Constant, Graph, Node, ops
from devfw.ir.dtypes import FLOAT32, INT8, INT16, INT32, UINT8
from devfw_cpu.dots import Dot
from devfw_cpu.integers.grids import BYTES, Grid, Grids
from devfw_cpu.kernels.depthwise import is_depthwise

_DEEPEST = 2**31 // 255**2  # A longer sum might overflow.


def use_integers(graph: Graph, dot: Dot) -> Graph:
    """The graph itself, if it has no such product."""
    if not any(node.op == "round" or (node.dtype in BYTES and node.op != "constant") for node in graph.nodes):
        return graph
    rewriter = _Rewriter(dot)
    new = graph.rewrite(rewriter.rule)
    if not rewriter.has_products:
        return graph
    return Graph(new.inputs, list(map(rewriter.from_codes, new.outputs)), new.state)


class _Rewriter:
    def __init__(self, dot: Dot) -> None:
        self._dot, self._grids = dot, Grids()
        self.has_products = False
        self._unscaled: dict[Node, Node] = {}  # The int32 sums behind floats.

    def rule(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op in ("conv", "matmul") and (factors := self._factors(node, inputs)):
            self.has_products = True
            return self._product(node, *factors)
        if node.op == "cast" and node.dtype == INT32 and inputs[0] in self._unscaled:
            return self._unscaled[inputs[0]]
        rebuilt = ops.rebuild(node, inputs)
        return rebuilt if self._grids.of(rebuilt) else ops.rebuild(node, list(map(self.from_codes, inputs)))

    def from_codes(self, x: Node) -> Node:
        """Each reader scales the codes for itself, so that it is they which are stored, and not the floats."""
        grid = None if ops.is_fixed(x) else self._grids.of(x)
        return x if grid is None or grid.scale is None else grid.value()

    def _factors(self, node: Node, inputs: tuple[Node, ...]) -> tuple[Grid, Grid] | None:
        x, weight = inputs
        if not isinstance(weight, Constant) or weight.size == 1 or (node.op == "matmul" and weight.ndim != 2):
            return None
        if (left := self._grids.of(x)) is None or (right := self._grids.of(weight)) is None:
            return None
        if node.op == "matmul":
            fits = left.is_uniform_along([-1]) and right.is_uniform_along([0])
        else:
            fits = left.is_uniform_along(range(x.ndim)) and right.is_uniform_along(range(1, x.ndim))
        fits = fits and isinstance(right.codes, Constant) and weight.size // node.shape[-1] <= _DEEPEST
        return (left, right) if fits else None

    def _product(self, node: Node, left: Grid, weight: Grid) -> Node:
        sums = self._sums(node, left, weight)
        result = ops.cast(sums, node.dtype)
        if left.scale is None and weight.scale is None:
            self._unscaled[result] = sums
            return result
        first = ops.constant(1, FLOAT32) if left.scale is None else left.scale
        second = ops.constant(1, FLOAT32) if weight.scale is None else _by_column(weight.scale)
        return result * (first * second) if ops.is_fixed(first) else result * second * first

    def _sums(self, node: Node, left: Grid, weight: Grid) -> Node:
        codes = weight.codes
        if node.op == "conv" and is_depthwise(node.attrs, codes.shape):
            return _anchor(node, left, ops.cast(ops.cast(codes, INT32) - weight.zero, INT16))
        middle = 128 if codes.dtype == UINT8 else 0
        sums = self._centered_sums(node, left, ops.cast(codes - middle, INT8))
        if ops.scalar_value(weight.zero) == middle:
            return sums
        return sums - self._window_sums(node, left, codes) * _by_column(weight.zero - middle)

    def _centered_sums(self, node: Node, left: Grid, weight: Node) -> Node:
        """Of `(code - zero) * weight`."""
        sums, zero = _anchor(node, left, weight), left.zero + self._dot.shift(left.codes.dtype)
        if ops.scalar_value(zero) == 0:
            return sums
        axes = [0] if node.op == "matmul" else range(1, weight.ndim)
        return sums - zero * ops.reduce(ops.cast(weight, INT32), "sum", axes)

    def _window_sums(self, node: Node, left: Grid, weight: Node) -> Node:
        """Of `code - zero` alone, over all that a weight meets."""
        if node.op == "matmul":
            return ops.reduce(ops.cast(left.codes, INT32) - left.zero, "sum", [-1], keep=True)
        groups = node.attrs["groups"]
        ones = np.ones((groups, *weight.shape[1:]), INT8)
        if is_depthwise(node.attrs, ones.shape):
            sums = _anchor(node, left, ops.constant(ones, INT16))
        else:
            sums = self._centered_sums(node, left, ops.constant(ones))
        each = (*sums.shape, node.shape[-1] // groups)
        return sums if groups == 1 else ops.reshape(ops.expand(ops.reshape(sums, (*sums.shape, 1)), each), node.shape)


def _anchor(node: Node, left: Grid, weight: Node) -> Node:
    columns = weight.shape[1 if node.op == "matmul" else 0]
    inputs = (left.codes, weight) if node.op == "matmul" else (left.codes, weight, left.zero)
    return Node(node.op, inputs, {**node.attrs, "integer": True}, (*node.shape[:-1], columns), INT32)


def _by_column(parameter: Node) -> Node:
    return ops.reshape(parameter, (-1,))
