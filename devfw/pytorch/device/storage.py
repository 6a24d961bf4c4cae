"""Tensors of the device. They are torch's own, so torch keeps their sizes, strides, views and gradients.

Only the storage differs: it has a `value` in the place of memory, at an address that can never be read.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from devfw.errors import DeviceError
from devfw.pytorch import private
from devfw.pytorch.device.queue import Queue
from devfw.pytorch.device.tape import Value
from devfw.pytorch.values import numpy_type, tensor_over

Storage = Any  # A `torch.UntypedStorage` with the attribute `value`.

_FIRST_ADDRESS = 1 << 62  # No processor maps these. Libraries tell tied weights from others by their addresses.

queues: dict[int, Queue] = {}  # By the device's index.
_layouts: weakref.WeakValueDictionary[Hashable, Layout] = weakref.WeakValueDictionary()
_address = _FIRST_ADDRESS


def queue_of(device: torch.device) -> Queue:
    """A device without an index is the one that was asked for first."""
    queue = next(iter(queues.values())) if device.index is None else queues.get(device.index)
    if queue is None:
        raise DeviceError(f"{device} is not open: call devfw.torch_device({str(device)!r}) first")
    return queue


def is_ours(device: torch.device) -> bool:
    return bool(queues) and device.type == next(iter(queues.values())).device.type


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


class Layout:
    """How a value fills its storage: once over, in any order of the axes. Equal layouts are one object.

    The strides are only what torch is told. The value's data is row-major.
    """

    def __init__(self, queue: Queue, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> None:
        self.queue, self.shape, self.strides, self.dtype = queue, shape, strides, dtype
        self.numpy_type, self.device = numpy_type(dtype), queue.device
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.blank = private.blank_tensor(dtype, queue.device)

    @staticmethod
    def of(queue: Queue, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Layout:
        key = queue, tuple(shape), row_major(shape) if strides is None else tuple(strides), dtype
        layout = _layouts.get(key)
        if layout is None:
            layout = _layouts[key] = Layout(*key)
        return layout

    @staticmethod
    def like(queue: Queue, tensor: torch.Tensor) -> Layout:
        is_dense = tensor.is_contiguous() or private.is_dense(tensor)
        return Layout.of(queue, tensor.shape, tensor.dtype, tensor.stride() if is_dense else None)

    @property
    def order(self) -> list[int]:
        """The axes from the outermost in memory to the innermost."""
        return memory_order(self.shape, self.strides)

    def shows(self, dtype: torch.dtype) -> bool:
        """Whether a graph can take the value in that type: its own, or between complex numbers and their parts."""
        return dtype == self.dtype or (dtype.to_real() == self.dtype.to_real() and not self.nbytes % dtype.itemsize)

    def is_that_of(self, tensor: torch.Tensor) -> bool:
        if tensor.shape != self.shape or tensor.dtype != self.dtype:
            return False
        steps = zip(self.shape, self.strides, tensor.stride(), strict=True)
        return all(size == 1 or own == other for size, own, other in steps)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """An axis that does not move through memory stays where it is."""
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    ranked = dict(zip(moving, sorted(moving, key=lambda axis: -strides[axis]), strict=True))
    return [ranked.get(axis, axis) for axis in range(len(shape))]


def on_host(value: Value) -> torch.Tensor:
    """A new tensor with the value's layout."""
    layout = value.layout
    array, is_own = layout.queue.read(value)
    if is_own and layout.strides == row_major(layout.shape):
        return tensor_over(array)
    copy = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device="cpu")
    return copy.copy_(tensor_over(array if array.flags.writeable else array.copy())) if array.size else copy


def new_storage(value: Value) -> Storage:
    global _address
    layout = value.layout
    storage = private.storage_at(_address, layout.device, layout.nbytes)
    _address = (_address + layout.nbytes + 256 & _FIRST_ADDRESS - 256) | _FIRST_ADDRESS
    storage.value = value
    return storage


def new_tensor(value: Value) -> torch.Tensor:
    layout = value.layout
    return private.set_storage(layout.blank(), new_storage(value), 0, layout.shape, layout.strides)
