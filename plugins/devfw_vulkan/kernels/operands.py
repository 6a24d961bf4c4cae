"""The operands of the heavy kernels."""

from devfw.fusion import Buffer, Expr, Layout, Place, Quantized, load, places, quantized, reindex
from devfw.ir import Constant, Node, ops
from devfw.ir.dtypes import FLOAT32
from devfw_vulkan.expressions import Codes


def load_constant(node: Node) -> Expr:
    """A load of a constant in row-major order, even one that is a broadcast."""
    constant = node if isinstance(node, Constant) else Constant(node)
    return load(Buffer("constant", node.dtype, node.size, constant))


def _transposition(x: Node) -> Layout:
    *_, depth, columns = x.shape
    return Layout.of([(x.size // (depth * columns), depth * columns), (columns, 1), (depth, columns)])


def transposed(x: Node, value: Expr) -> Expr | None:
    """A matmul's second operand by the index of [..., N, K], so that both operands run along k."""
    if isinstance(x, Constant):
        return load_constant(ops.move_axis(x, -1, -2))
    moved = reindex([value], _transposition(x))
    return moved[0] if moved else None


def packed_parts(weight: Node) -> tuple[Expr, Expr, int] | None:
    """For a quantized weight, loads of its codes and of its scales by the index of [N, K], and the group size."""
    packed: Quantized | None = quantized(weight)
    if packed is None:
        return None
    assert isinstance(packed.codes, Constant)
    codes = Codes("constant", packed.codes.dtype, packed.codes.size, packed.codes, packed.bits)
    scales, group = load_constant(packed.scales).plain, weight.size // packed.scales.size
    assert scales is not None
    by_code = load(scales.buffer, Layout.of([(packed.scales.size, 1), (group, 0)]))
    return Expr("load", FLOAT32, place=Place(codes, Layout.contiguous(weight.size))), by_code, group


def is_vectorized(value: Expr, width: int = 4) -> bool:
    """Whether reading `width` neighbours takes one load of each operand."""
    return all(place.layout.is_vector(width) or place.layout.is_uniform(width) for place in places([value]))
