"""Between the caller's tensors and the arrays that backends take. Nothing is copied that need not be."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from devfw.device_names import Device
from devfw.ir.dtypes import BFLOAT16, INT16, Array
from devfw.store import DeviceTensor


class HostTensor(DeviceTensor):
    """What `on_device` gives where a backend has no tensors of its own, so that callers treat every device alike."""

    def __init__(self, device: Device, array: Array) -> None:
        super().__init__(device, array.shape, array.dtype)
        self.array = array

    def numpy(self) -> Array:
        return self.array.copy()


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def plain(array: Any) -> Array:
    """`array` as a base-class array that is C-contiguous, aligned and in this machine's byte order."""
    if type(array) is np.ndarray and (flags := array.flags).c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    result: Array = np.require(array, array.dtype.newbyteorder("="), "CAE")
    return result


def from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return plain(tensor.detach().view(torch.int16).numpy(force=True).view(BFLOAT16))
    return plain(tensor.numpy(force=True))


def to_torch(array: Array, device: Any = None) -> Any:
    """A tensor on the torch device `device`, or else one that shares the array's memory."""
    torch = sys.modules["torch"]
    if array.dtype == BFLOAT16:
        tensor = torch.from_numpy(array.view(INT16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    return tensor if device is None else tensor.to(device)


def on_host(value: Any) -> Any:
    """`value`, as an array if it is a device tensor."""
    return value.numpy() if isinstance(value, DeviceTensor) else value


def host_copy(value: Any) -> Any:
    """A new array with the value of a tensor. Anything else is immutable, and comes back as it is."""
    return np.array(value, order="C") if isinstance(value, np.ndarray) else on_host(value)


def describe(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray | DeviceTensor) else repr(value)
