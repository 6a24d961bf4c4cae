"""Tensors and types, between torch and numpy."""

import numpy as np
import torch

from devfw.errors import Unsupported
from devfw.ir import dtypes
from devfw.ir.dtypes import BFLOAT16, Array, DType

# The IR has none of these. Complex tensors are lowered as pairs, and the others only pass between calls in torch.
_FOREIGN = ("complex64", "complex128", "uint16", "uint32", "uint64")
_NUMPY_TYPES = {getattr(torch, name): dtype for name, dtype in dtypes.BY_NAME.items()}
_NUMPY_TYPES |= {getattr(torch, name): np.dtype(name) for name in _FOREIGN}
_TORCH_TYPES = {dtype: torch_type for torch_type, dtype in _NUMPY_TYPES.items()}
TYPES_BY_NUMBER = {torch.ops.prim.dtype(torch.empty(0, dtype=dtype, device="meta")): dtype for dtype in _NUMPY_TYPES}


def numpy_type(dtype: torch.dtype) -> DType:
    if dtype not in _NUMPY_TYPES:
        raise Unsupported(f"tensors of type {dtype} are not supported: convert them to another type")
    return _NUMPY_TYPES[dtype]


def torch_type(dtype: DType) -> torch.dtype:
    return _TORCH_TYPES[dtype]


def snapshot(tensor: torch.Tensor) -> Array:
    """A row-major copy that shares nothing with `tensor`."""
    if tensor.is_meta or tensor.layout != torch.strided:
        raise Unsupported("only dense tensors that hold data are supported, not meta or sparse ones")
    array = np.empty(tuple(tensor.shape), numpy_type(tensor.dtype))
    if array.size:
        tensor_over(array).copy_(tensor.detach())
    return array


def tensor_from(array: Array) -> torch.Tensor:
    """A copy that shares nothing with `array`."""
    return tensor_over(np.array(array, order="C"))


def tensor_over(array: Array) -> torch.Tensor:
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
