"""Products with a single column, such as a mixture's picked experts times one token."""

from devfw.ir import Graph, Node, ops
from devfw.ir.dtypes import FLOAT32, FLOATS, INTEGERS


def sum_single_columns(graph: Graph) -> Graph:
    """Make each a sum along rows, which reads any expression where it lies. A tile would be all but empty."""

    def is_single(node: Node) -> bool:
        return node.op == "matmul" and node.shape[-1] == 1

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if not is_single(node):
            return ops.rebuild(node, inputs)
        left, right = ops.widen(_unrounded(inputs[0])), ops.widen(inputs[1])
        return ops.reduce(left * ops.move_axis(right, -1, -2), "sum", [-1], keep=True)

    return graph.rewrite(rule) if any(map(is_single, graph.nodes)) else graph


def _before_casts(x: Node) -> Node:
    while x.op in ("reshape", "cast") and x.dtype in FLOATS:
        x = x.inputs[0]
    return x


def _unrounded(x: Node) -> Node:
    """Integer codes times their scales, without the rounding to halves after it. Other kernels skip that too."""
    product = _before_casts(x)
    is_unpacking = (
        product.op == "mul" and product.dtype == FLOAT32 and _before_casts(product.inputs[0]).dtype in INTEGERS
    )
    return ops.reshape(product, x.shape) if is_unpacking and x.dtype.itemsize <= FLOAT32.itemsize else x
