"""Pointwise ops, and the activations that stand for several of them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOATS, INTEGERS
from devfw_cuda.tensors import TYPES

_SAME_NAMES = "abs neg floor round trunc sqrt exp expm1 log log1p sin cos tanh erf isnan sigmoid"
_SAME_NAMES += " pow atan2 maximum minimum eq lt le where addcmul clamp"
_PLAIN = {
    **{op: getattr(torch, op) for op in _SAME_NAMES.split()},
    **{op: getattr(torch, f"bitwise_{op}") for op in ("not", "and", "or", "xor")},
    **{op: getattr(functional, op) for op in ("gelu", "silu", "hardswish", "hardsigmoid")},
    "shl": torch.bitwise_left_shift,
    "shr": torch.bitwise_right_shift,
}


def _plain(node: Node, *operands: Tensor) -> Tensor:
    return _PLAIN[node.op](*operands, **node.attrs)


def _arithmetic(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """torch's kernels use vector loads beside a number, and not beside a tensor that is broadcast."""
    is_number = node.dtype in FLOATS and node.inputs[0].shape == node.shape
    number = ops.scalar_value(node.inputs[1]) if is_number else None
    return getattr(torch, node.op)(a, b if number is None else number)


def _is_trap(divisor: Tensor) -> Tensor:
    """Division by zero has no defined result, and neither has that of the lowest integer by -1."""
    return (divisor == 0) | (divisor == -1)


def _div(node: Node, a: Tensor, b: Tensor) -> Tensor:
    if node.dtype in FLOATS:
        return a / b
    trap = _is_trap(b)
    return torch.where(trap, a * b, torch.div(a, b.masked_fill(trap, 1), rounding_mode="trunc"))


def _rem(node: Node, a: Tensor, b: Tensor) -> Tensor:
    return torch.fmod(a, b if node.dtype in FLOATS else b.masked_fill(_is_trap(b), 1))


def _cast(node: Node, x: Tensor) -> Tensor:
    if x.is_floating_point() and node.dtype in INTEGERS:
        x = x.long()  # From there it wraps. A GPU's own conversion saturates.
    return x.to(TYPES[node.dtype])


KERNELS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(_PLAIN, _plain),
    **dict.fromkeys(("add", "sub", "mul"), _arithmetic),
    "div": _div,
    "rem": _rem,
    "cast": _cast,
}
