"""Matrix products and attention."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from devfw.ir import Node
from devfw_cuda.tensors import TYPES

_MAX_TERMS = 1 << 24  # Of an integer product, in memory at once.
VECTOR = 8  # The fused kernels load this many elements at a time, and do not check every address.


def integer_product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """cuBLAS has none."""
    if a.itemsize == 1:  # float64 holds these sums exactly.
        return (a.double() @ b.double()).long().to(dtype)
    step = max(1, _MAX_TERMS // (a[..., 0].numel() * b.shape[-1]))
    parts = zip(a.to(dtype).unsqueeze(-1).split(step, -2), b.to(dtype).unsqueeze(-3).split(step, -2), strict=True)
    return sum((left * right).sum(-2, dtype=dtype) for left, right in parts)


def _matmul(node: Node, a: Tensor, b: Tensor, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    dtype = TYPES[node.dtype]
    if not dtype.is_floating_point:
        return integer_product(a, b, dtype)
    widening = {} if dtype == a.dtype else {"out_dtype": dtype}
    if b.ndim > 2:
        return torch.bmm(a.flatten(0, -3), b.flatten(0, -3), **widening).view(node.shape)
    rows = a.flatten(0, -2)
    if bias is None:
        return torch.mm(rows, b, **widening).view(node.shape)
    if residual is None:
        return torch.addmm(bias, rows, b, **widening).view(node.shape)
    total = (residual + bias).flatten(0, -2).contiguous()
    return torch.addmm(total, rows, b, **widening, out=total).view(node.shape)


def _aligned(x: Tensor) -> Tensor:
    if x.stride(-1) == 1 and not any(step % VECTOR for step in (x.storage_offset(), *x.stride()[:-1])):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _attention(node: Node, *operands: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(*map(_aligned, operands), **node.attrs)


KERNELS: dict[str, Callable[..., Tensor]] = {"matmul": _matmul, "attention": _attention}
