"""Between the caller's tensors and the arrays that backends take. Nothing is copied that need not be."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from devfw import store
from devfw.backends.names import Device
from devfw.errors import Unsupported
from devfw.ir.dtypes import BFLOAT16, Array
from devfw.store import DeviceTensor


class HostTensor(DeviceTensor):
    """What `on_device` gives where a backend has no tensors of its own, so that callers treat every device alike."""

    def __init__(self, device: Device, array: Array) -> None:
        super().__init__(device, array.shape, array.dtype)
        self.array = array

    def numpy(self) -> Array:
        return self.array.copy()


def require_torch(problem: str) -> None:
    if sys.modules.get("torch") is None and importlib.util.find_spec("torch") is None:
        raise Unsupported(f"{problem}PyTorch is not installed: install it, or devfw with its extra `torch`.")


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def plain(array: Any) -> Array:
    """`array` as a base-class array that is C-contiguous, aligned and in this machine's byte order."""
    if type(array) is np.ndarray and (flags := array.flags).c_contiguous and flags.aligned and array.dtype.isnative:
        return array
    result: Array = np.require(array, array.dtype.newbyteorder("="), ["C_CONTIGUOUS", "ALIGNED", "ENSUREARRAY"])
    return result


def is_on_torch_device(tensor: Any) -> bool:
    """Whether a torch tensor is on a device that `devfw.torch_device` has opened."""
    return store.torch_bridge is not None and store.torch_bridge.owns(tensor)


def input_of(tensor: Any) -> Array | DeviceTensor:
    bridge = store.torch_bridge
    return bridge.data_of(tensor) if bridge is not None and bridge.owns(tensor) else from_torch(tensor)


def from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    if tensor.dtype is torch.bfloat16:
        return plain(tensor.detach().view(torch.int16).numpy(force=True).view(BFLOAT16))
    return plain(tensor.numpy(force=True))


@functools.cache  # An import statement would cost every call as much as the conversion does.
def _tensor_maker() -> Callable[[Array], Any]:
    from devfw.pytorch.values import tensor_over

    return tensor_over


def to_torch(results: list[Any], like: Any) -> list[Any]:
    """`results`, with each array as a tensor on the device of the tensor `like`. On the CPU they share their memory."""
    tensor_over = _tensor_maker()
    if like is None or like.is_cpu:
        return [tensor_over(item) if isinstance(item, np.ndarray) else item for item in results]
    if (bridge := store.torch_bridge) is not None and bridge.owns(like):
        return [bridge.tensor_of(x, like.device) if isinstance(x, np.ndarray | DeviceTensor) else x for x in results]
    return [tensor_over(item).to(like.device) if isinstance(item, np.ndarray) else item for item in results]


def on_host(value: Any) -> Any:
    """`value`, as an array if it is a device tensor."""
    return value.numpy() if isinstance(value, DeviceTensor) else value


def host_copy(value: Any) -> Any:
    """A new array with the value of a tensor. Anything else is immutable, and comes back as it is."""
    return np.array(value, order="C") if isinstance(value, np.ndarray) else on_host(value)


def describe(value: Any) -> str:
    return f"{value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray | DeviceTensor) else repr(value)
