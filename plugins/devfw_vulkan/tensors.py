"""Tensors that outlive a call: weights, state, and results that stay on the device."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TypeVar

from devfw import Device, DeviceTensor, OutOfMemory, Store
from devfw.ir.dtypes import Array, DType
from devfw_vulkan.context import refuse_if_forked
from devfw_vulkan.driver.api import vk
from devfw_vulkan.driver.device import LogicalDevice
from devfw_vulkan.driver.memory import ALIGNMENT, Allocation, Memory, Region, allocate
from devfw_vulkan.driver.transfer import Courier, download

_FIRST_SLAB_BYTES, _SLAB_BYTES = 256 << 10, 4 << 20
_ROOMY = 0.75  # In a fuller heap nothing stays cached, since what does not fit goes to the host's slower one.
_CALLS_KEPT = 32  # A growing tensor, such as a cache of keys, leaves blocks of sizes that it will not want again.

Shape = tuple[int, ...]
T = TypeVar("T")


class Resident:
    """An entry of the model's store. It has a region once its contents are there."""

    region: Region | None = None


class VulkanTensor(DeviceTensor):
    """It lies at the start of `block`, and gives that back to its `pool` when it dies. State has no pool."""

    def __init__(
        self, name: Device, owner: LogicalDevice, block: Region, shape: Shape, dtype: DType, pool: Pool | None = None
    ) -> None:
        self.device, self.shape, self.dtype = name, shape, dtype
        self.owner, self.address, self._block, self._pool = owner, block.address, block, pool

    @property
    def region(self) -> Region:
        return self._block.part(0, math.prod(self.shape) * self.dtype.itemsize)

    def numpy(self) -> Array:
        refuse_if_forked()
        data = self._pool.courier.download(self.region) if self._pool else download(self.owner, self.region)
        return data.view(self.dtype).reshape(self.shape)

    def __del__(self) -> None:
        if self._pool is not None:
            self._pool.free[self._block.size].append(self._block)


@functools.lru_cache(4096)
def _block_size(nbytes: int) -> int:
    """Eight sizes to each doubling, which wastes 6% on average."""
    step = max(ALIGNMENT, 1 << max(nbytes.bit_length() - 4, 0))
    return -(-max(nbytes, 1) // step) * step


class Pool:
    """The caching allocator of a store. Allocating is slow and rationed, so a dead tensor leaves its block."""

    def __init__(self, name: Device, device: LogicalDevice) -> None:
        self.name, self.device = name, device
        self.free: defaultdict[int, list[Region]] = defaultdict(list)  # By size. Any thread may add to a list.
        self.calls = 0
        self._slabs: defaultdict[int, dict[Allocation, int]] = defaultdict(dict)  # By size, with their blocks' number.
        self._last_wanted: dict[int, int] = {}  # The number of calls at which each size was last taken.

    @staticmethod
    def of(name: Device, device: LogicalDevice, store: Store) -> Pool:
        return store.get((device, Pool), lambda: Pool(name, device))

    @functools.cached_property
    def courier(self) -> Courier:
        return Courier(self.device)

    def take(self, shape: Shape, dtype: DType) -> VulkanTensor:
        size = _block_size(math.prod(shape) * dtype.itemsize)
        self._last_wanted[size], free = self.calls, self.free[size]
        if not free:
            used, total = local_bytes(self.device)
            self.release(unwanted_for=_CALLS_KEPT if used + size < _ROOMY * total else 0)
            free += self.with_room(functools.partial(self._allocate, size))
        return VulkanTensor(self.name, self.device, free.pop(), shape, dtype, self)

    def copy_of(self, array: Array) -> VulkanTensor:
        tensor = self.take(array.shape, array.dtype)
        self.courier.upload([(tensor.region, lambda: array)])
        return tensor

    def _allocate(self, size: int) -> list[Region]:
        """A size's slabs double, so that one which few tensors have wastes little."""
        slabs = self._slabs[size]
        count = max(1, min(max(sum(slabs.values()), _FIRST_SLAB_BYTES // size), _SLAB_BYTES // size))
        blocks = allocate(self.device, [size] * count, Memory.DEVICE, count * size)
        slabs[blocks[0].allocation] = count
        return blocks

    def with_room(self, allocating: Callable[[], T]) -> T:
        with contextlib.suppress(OutOfMemory):
            return allocating()
        self.release()
        return allocating()

    def release(self, unwanted_for: int = 0) -> None:
        """Free the slabs that hold no tensor, of the sizes that so many calls have not asked for."""
        for size, free in list(self.free.items()):
            if free and self.calls - self._last_wanted[size] >= unwanted_for:
                blocks = [free.pop() for _ in range(len(free))]
                slabs = self._slabs[size]
                for slab, count in Counter(block.allocation for block in blocks).items():
                    if count == slabs[slab]:
                        del slabs[slab]
                free += [block for block in blocks if block.allocation in slabs]


def local_bytes(device: LogicalDevice) -> tuple[int, int]:
    """How much of the device's own memory this process has taken, and how much there is."""
    heaps = device.physical.memory.memoryHeaps
    local = [at for at in device.heap_bytes if heaps[at].flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT]
    return sum(device.heap_bytes[at] for at in local), sum(heaps[at].size for at in local)
