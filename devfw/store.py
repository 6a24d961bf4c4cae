"""What a backend keeps on its device beyond one handle."""

from __future__ import annotations

import abc
import weakref
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, TypeVar

from devfw.ir.dtypes import Array, DType

if TYPE_CHECKING:
    from devfw.backends.names import Device

T = TypeVar("T")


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


class DeviceTensor(abc.ABC):
    """A tensor that stays on its device. Any model takes it as an input, and `numpy()` copies it to the host."""

    def __init__(self, device: Device, shape: tuple[int, ...], dtype: DType) -> None:
        self.device, self.shape, self.dtype = device, shape, dtype

    @abc.abstractmethod
    def numpy(self) -> Array:
        """A new array with the tensor's present value."""

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return self.numpy() if dtype is None else self.numpy().astype(dtype)

    def __repr__(self) -> str:
        return f"<DeviceTensor {self.dtype}{list(self.shape)} on {self.device}>"
