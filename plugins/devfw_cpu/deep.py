"""Products with a small result and a long depth, such as a Gram matrix or a small weight's gradient.

Threads share the tiles of a result, and these have too few. As a batch of shorter products they have many.
"""

from devfw.ir import Graph, Node, dtypes, ops
from devfw.kit import varies

_PIECE = 1024
_LEAST_DEPTH = 16 * _PIECE
_MOST_RESULTS = 64 * 64


def split_deep_products(graph: Graph) -> Graph:
    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        return _in_pieces(*inputs) if _is_deep(node) else ops.rebuild(node, inputs)

    return graph.rewrite(rule) if any(map(_is_deep, graph.nodes)) else graph


def _is_deep(node: Node) -> bool:
    if node.op != "matmul" or node.dtype not in dtypes.FLOATS or node.inputs[1].op == "constant":
        return False
    depth = node.inputs[0].shape[-1]
    # Asking about a size that varies would cost a plan.
    return not varies((depth, node.size)) and depth >= _LEAST_DEPTH and node.size <= _MOST_RESULTS


def _in_pieces(a: Node, b: Node) -> Node:
    shape, (depth, columns) = (*a.shape[:-1], b.shape[-1]), b.shape[-2:]
    b = ops.reshape(b, (-1, depth, columns))
    a = ops.reshape(a, (b.shape[0], -1, depth))
    pieces, rest = divmod(depth, _PIECE)
    left = ops.reshape(ops.narrow(a, 2, 0, depth - rest), (*a.shape[:2], pieces, _PIECE))
    right = ops.reshape(ops.narrow(b, 1, 0, depth - rest), (-1, pieces, _PIECE, columns))
    total = ops.reduce(ops.matmul(ops.move_axis(left, 2, 1), right), "sum", [1])
    if rest:
        total = total + ops.matmul(ops.narrow(a, 2, depth - rest, rest), ops.narrow(b, 1, depth - rest, rest))
    return ops.reshape(total, shape)
