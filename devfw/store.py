"""What a backend keeps on its device beyond one handle."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from devfw.ir.dtypes import Array, DType

if TYPE_CHECKING:
    from devfw.backends.names import Device

T = TypeVar("T")

_DLPACK_CPU, _DLPACK_EXTENSION = 1, 12


class Store:
    """Packed weights and state, shared by all the handles of one model on one device.

    An entry lasts for as long as something else refers to it, so a handle keeps the entries that it uses. Entries must
    allow weak references. The `init` calls that share a store never overlap, and nor do the `execute` calls.

    That of a torch device `is_queued`: its graphs have no state, and nothing writes to a tensor once it is made. See
    the hook `finish`.
    """

    def __init__(self, *, is_queued: bool = False) -> None:
        self.is_queued = is_queued
        self._entries: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The entry for `key`, made now if there is none. Build a weight's key from `Constant.key`."""
        entry: T | None = self._entries.get(key)
        if entry is None:
            entry = self._entries[key] = make()
        return entry


class TorchBridge(Protocol):
    """Between the tensors of a device that `devfw.torch_device` has opened, and the backend's own, with no copy."""

    def serves(self, device: Device) -> bool: ...

    def owns(self, tensor: Any) -> bool: ...

    def data_of(self, tensor: Any) -> Array | DeviceTensor: ...

    def tensor_of(self, data: Array | DeviceTensor, device: Any) -> Any: ...

    def capsule_of(self, data: DeviceTensor, versioned: bool) -> Any: ...


torch_bridge: TorchBridge | None = None


class DeviceTensor(abc.ABC):
    """A tensor that stays on its device. Any model takes it as an input, and `numpy()` copies it to the host.

    Through DLPack and `torch.as_tensor` it gives such a copy too, or a tensor of its torch device if that is open.
    """

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: DType) -> None:
        self.device, self.shape, self.dtype = device, shape, dtype

    @abc.abstractmethod
    def numpy(self) -> Array:
        """A new array with the tensor's present value."""

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        is_served = torch_bridge is not None and torch_bridge.serves(self.device)
        return (_DLPACK_EXTENSION, self.device.index) if is_served else (_DLPACK_CPU, 0)

    def __dlpack__(self, *, stream: Any = None, max_version: Any = None, **wishes: Any) -> Any:
        # Only torch can use the device's tensor. It names a `dl_device` only to ask for one, and numpy always does.
        own = self.__dlpack_device__()
        if torch_bridge is not None and own[0] == _DLPACK_EXTENSION and wishes.get("dl_device", own) == own:
            return torch_bridge.capsule_of(self, max_version is not None and max_version[0] > 0)
        if wishes.get("copy") is False:
            raise BufferError(f"a tensor of {self.device} comes to the host only as a copy")
        return self.numpy().__dlpack__(**({} if max_version is None else {"max_version": max_version}))

    def __repr__(self) -> str:
        return f"<DeviceTensor {self.dtype}{list(self.shape)} on {self.device}>"
