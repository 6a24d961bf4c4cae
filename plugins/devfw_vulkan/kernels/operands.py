"""The operands of the heavy kernels."""

from devfw.ir import Constant, Node, ops
from devfw.kit import Buffer, Expr, Layout, load, places, reindex


def constant_buffer(node: Node) -> Buffer:
    """A constant in row-major order, even one that is a broadcast."""
    return Buffer("constant", node.dtype, node.size, node if isinstance(node, Constant) else Constant(node))


def load_constant(node: Node) -> Expr:
    return load(constant_buffer(node))


def _transposition(x: Node) -> Layout:
    *_, depth, columns = x.shape
    return Layout.of([(x.size // (depth * columns), depth * columns), (columns, 1), (depth, columns)])


def transposed(x: Node, value: Expr) -> Expr | None:
    """A matmul's second operand by the index of [..., N, K], so that both operands run along k."""
    if isinstance(x, Constant):
        return load_constant(ops.move_axis(x, -1, -2))
    moved = reindex([value], _transposition(x))
    return moved[0] if moved else None


def is_vectorized(value: Expr, width: int = 4) -> bool:
    """Whether reading `width` neighbours takes one load of each operand."""
    return all(place.layout.is_vector(width) or place.layout.is_uniform(width) for place in places([value]))
