"""The operands of the heavy kernels."""

from typing import NamedTuple

from devfw.ir import Constant, Node, ops
from devfw.ir.dtypes import FLOAT16, FLOAT32
from devfw.kit import Buffer, Expr, Layout, Place, load, places, quantized, reindex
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


class Packed(NamedTuple):
    """Loads of a quantized weight's codes and scales, both by the index of [N, K]."""

    codes: Expr
    scales: Expr  # From float16 or float32.
    group: int


def packed_parts(weight: Node) -> Packed | None:
    packed = quantized(weight)
    if packed is None:
        return None
    assert isinstance(packed.codes, Constant)
    codes = Codes("constant", packed.codes.dtype, packed.codes.size, packed.codes, packed.bits)
    scales = load_constant(packed.scales if packed.scales.dtype == FLOAT16 else ops.cast(packed.scales, FLOAT32)).plain
    assert scales is not None
    group = weight.size // packed.scales.size
    by_code = load(scales.buffer, Layout.of([(packed.scales.size, 1), (group, 0)]))
    return Packed(Expr("load", FLOAT32, place=Place(codes, Layout.contiguous(weight.size))), by_code, group)


def is_vectorized(value: Expr, width: int = 4) -> bool:
    """Whether reading `width` neighbours takes one load of each operand."""
    return all(place.layout.is_vector(width) or place.layout.is_uniform(width) for place in places([value]))


def constant_buffer(node: Node) -> Buffer:
    """A constant in row-major order, even one that is a broadcast."""
    return Buffer("constant", node.dtype, node.size, node if isinstance(node, Constant) else Constant(node))
