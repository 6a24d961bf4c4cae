"""Which operands the shaders read where they lie, and which are better computed or copied first.

Any hook can read any expression, so this is about speed alone: a heavy kernel reads each element many times.
"""

from devfw.ir import Node
from devfw.kit import Expr, Policy, walk
from devfw_vulkan.kernels import gemm, matvec
from devfw_vulkan.kernels.across import across
from devfw_vulkan.kernels.operands import is_vectorized, transposed

_CHEAP = {"load", "literal", "add", "sub", "mul", "narrow"}


def _is_load(operand: Expr) -> bool:
    return (operand.args[0] if operand.op == "narrow" else operand).plain is not None


def _is_cheap(operand: Expr) -> bool:
    parts = walk([operand])
    return len(parts) <= 6 and all(part.op in _CHEAP and not (part.place and part.args) for part in parts)


def _is_tiled(anchor: Node) -> bool:
    """Whether gemm.comp takes it."""
    return gemm.suits(anchor) if anchor.op == "conv" else anchor.op == "matmul" and not matvec.suits(anchor)


class ShaderPolicy(Policy):
    def reads(self, anchor: Node, position: int, operand: Expr) -> bool:
        if _is_tiled(anchor) and across(anchor, position, operand):
            return True
        if anchor.op in ("matmul", "normed_matmul"):
            return self._matmul_reads(anchor, position, operand)
        if anchor.op in ("conv", "pool"):
            # A picture's three channels are read one at a time in any case.
            ragged = anchor.inputs[0].shape[-1] % 4 != 0
            return position == 0 and (_is_load(operand) if ragged else bool(operand.plain) and is_vectorized(operand))
        if anchor.op == "attention" and position < 3:
            return _is_load(operand) and is_vectorized(operand)
        return True

    @staticmethod
    def _matmul_reads(anchor: Node, position: int, operand: Expr) -> bool:
        depth, columns = anchor.inputs[1].shape[-2:]
        if position == 1:
            return operand.plain is not None and transposed(anchor.inputs[1], operand) is not None
        if matvec.suits(anchor):
            # Every four columns read the row again, which is worth a launch only while the whole product is small.
            return is_vectorized(operand) and (_is_cheap(operand) or depth * columns <= 1 << 21)
        if operand.plain:
            return is_vectorized(operand) or depth % 4 != 0
        return columns <= 192 and _is_cheap(operand) and is_vectorized(operand)
