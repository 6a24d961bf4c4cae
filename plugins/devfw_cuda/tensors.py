"""Memory on the GPU: weights, the tensors that a caller holds, and the buffers through which a call passes."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch

from devfw import Device, DeviceTensor, Store
from devfw.ir import Constant, Node, dtypes, ops
from devfw.ir.dtypes import Array, DType
from devfw_cuda import worker
from devfw_cuda.stream import Stream

TYPES = {dtype: getattr(torch, name) for name, dtype in dtypes.BY_NAME.items()}
_ALIGNMENT = 256  # As CUDA's allocations have it. cuBLAS and cuDNN choose their kernels by it.


def _bytes_of(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.reshape(-1).view(np.uint8))


def fill(tensor: torch.Tensor, array: Array) -> None:
    if array.size:
        writable = np.require(array, requirements=["C", "W"])  # torch warns of any other.
        tensor.view(-1).view(torch.uint8).copy_(_bytes_of(writable))


def _upload(array: Array, device: torch.device) -> torch.Tensor:
    if array.ndim == 2 and array.flags.f_contiguous and not array.flags.c_contiguous:
        return _upload(array.T, device).T
    tensor = torch.empty(array.shape, dtype=TYPES[array.dtype], device=device)
    fill(tensor, array)
    return tensor


def weight(constant: Constant, store: Store, device: torch.device) -> torch.Tensor:
    """The constant on the GPU, once for the model. cuBLAS reads a matrix either way, so a transpose is not stored."""
    recipe = ops.origin(constant)
    if recipe.op == "permute" and recipe.ndim == 2 and isinstance(matrix := recipe.inputs[0], Constant):
        return store.get(constant.key, lambda: weight(matrix, store, device).T)
    return store.get(constant.key, lambda: _upload(constant.value, device))


class CudaTensor(DeviceTensor):
    def __init__(self, device: Device, shape: tuple[int, ...], dtype: DType, stream: Stream) -> None:
        super().__init__(device, shape, dtype)
        self.tensor = torch.empty(shape, dtype=TYPES[dtype], device=stream.device)

    def numpy(self) -> Array:
        worker.refuse_if_forked()
        array = np.empty(self.shape, self.dtype)
        if array.size:
            _bytes_of(array).copy_(self.tensor.view(-1).view(torch.uint8))
        return array


class Mailbox:
    """Room for some values on the GPU, and its like in pinned host memory, so that one copy moves them all."""

    def __init__(self, nodes: Sequence[Node], stream: Stream) -> None:
        sizes = (node.nbytes + -node.nbytes % _ALIGNMENT for node in nodes)
        *starts, total = itertools.accumulate(sizes, initial=0)
        self.host = stream.staging(total + _ALIGNMENT)
        self.gpu = torch.zeros_like(self.host, device=stream.device)
        self.host_bytes, self.arrays, self.tensors = [], [], []
        for node, start in zip(nodes, starts, strict=True):
            place = slice(start, start + node.nbytes)
            self.host_bytes.append(self.host[place])
            self.arrays.append(self.host.numpy()[place].view(node.dtype).reshape(node.shape))
            self.tensors.append(self.gpu[place].view(TYPES[node.dtype]).view(node.shape))
