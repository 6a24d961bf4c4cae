"""Device memory, in few large allocations: a driver may allow only 4,096."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from devfw import OutOfMemory
from devfw.ir.dtypes import Array
from devfw_vulkan.driver import api
from devfw_vulkan.driver.api import NULL, ffi, vk
from devfw_vulkan.driver.device import LogicalDevice

ALIGNMENT = 256
_LOCAL, _VISIBLE = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT
_COHERENT, _CACHED = vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | api.lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_WHOLE = 2**64 - 1


class Memory(enum.Enum):
    """Each kind's flags: those that it needs, those that it likes, and those that it would rather not have."""

    DEVICE = (0, _LOCAL, _VISIBLE)
    MAPPED = (_LOCAL | _VISIBLE, _COHERENT, 0)
    HOST = (_VISIBLE, _CACHED, _LOCAL)  # Reading write-combined memory crawls.


def aligned(nbytes: int) -> int:
    return -(-max(nbytes, 1) // ALIGNMENT) * ALIGNMENT


class Allocation:
    """One buffer with its own memory. It is freed when the last reference goes, or by `free`."""

    def __init__(self, device: LogicalDevice, size: int, kind: Memory) -> None:
        self._device = device
        self.buffer, destroy_buffer = device.child(self, "Buffer", vk.VkBufferCreateInfo(size=size, usage=_USAGE))
        needs = vk.VkMemoryRequirements()
        api.lib.vkGetBufferMemoryRequirements(device.handle, self.buffer, ffi.addressof(needs))
        index, flags = self._memory_type(needs, kind)
        addressable = vk.VkMemoryAllocateFlagsInfo(flags=api.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        info = vk.VkMemoryAllocateInfo(pNext=addressable, allocationSize=needs.size, memoryTypeIndex=index)
        try:
            memory = api.create("vkAllocateMemory", device.handle, info, "VkDeviceMemory")
        except BaseException:
            destroy_buffer()
            raise
        _count(device, size, 1)

        def release() -> None:
            destroy_buffer()
            api.lib.vkFreeMemory(device.handle, memory, NULL)
            _count(device, size, -1)

        self.free = api.on_release(self, release)
        api.call("vkBindBufferMemory", device.handle, self.buffer, memory, 0)
        where = vk.VkBufferDeviceAddressInfo(buffer=self.buffer)
        self.address: int = api.lib.vkGetBufferDeviceAddress(device.handle, ffi.addressof(where))
        self.coherent = bool(flags & _COHERENT)
        self._range = vk.VkMappedMemoryRange(memory=memory, size=_WHOLE)
        if kind is not Memory.DEVICE:
            pointer = ffi.new("void**")
            api.call("vkMapMemory", device.handle, memory, 0, _WHOLE, 0, pointer)
            self.bytes: Array = np.frombuffer(ffi.buffer(pointer[0], size), np.uint8)

    def _memory_type(self, needs: vk.VkMemoryRequirements, kind: Memory) -> tuple[int, int]:
        needed, liked, avoided = kind.value
        memory = self._device.physical.memory
        usable = [
            (index, int(option.propertyFlags))
            for index, option in enumerate(memory.memoryTypes[0 : memory.memoryTypeCount])
            if needs.memoryTypeBits >> index & 1
            and option.propertyFlags & needed == needed
            and memory.memoryHeaps[option.heapIndex].size >= needs.size
        ]
        if not usable:
            raise OutOfMemory(f"{self._device.physical.name} has no memory that could hold {needs.size:,} bytes")
        return min(usable, key=lambda option: (not option[1] & liked, option[1] & avoided, not option[1] & _COHERENT))

    def flush(self) -> None:
        """Let the device see what the host has written."""
        if not self.coherent:
            api.call("vkFlushMappedMemoryRanges", self._device.handle, 1, ffi.addressof(self._range))

    def invalidate(self) -> None:
        """Let the host see what the device has written."""
        if not self.coherent:
            api.call("vkInvalidateMappedMemoryRanges", self._device.handle, 1, ffi.addressof(self._range))


def _count(device: LogicalDevice, size: int, change: int) -> None:
    with device.accounting:
        device.allocations += change
        device.allocated_bytes += change * size


@dataclass(frozen=True, slots=True)
class Region:
    allocation: Allocation
    offset: int
    size: int

    @property
    def address(self) -> int:
        return self.allocation.address + self.offset

    @property
    def bytes(self) -> Array:
        """The host's view, which keeps nothing alive."""
        return self.allocation.bytes[self.offset : self.offset + self.size]

    def part(self, offset: int, size: int) -> Region:
        return Region(self.allocation, self.offset + offset, size)


def allocate(device: LogicalDevice, sizes: Sequence[int], kind: Memory, limit: int) -> list[Region]:
    """A region for each size, in as few allocations of at most `limit` bytes as keep the order."""
    totals: list[int] = []
    places = []
    for size in sizes:
        if not totals or totals[-1] + aligned(size) > limit:
            totals.append(0)
        places.append((len(totals) - 1, totals[-1]))
        totals[-1] += aligned(size)
    allocations = [Allocation(device, total, kind) for total in totals]
    return [Region(allocations[index], offset, size) for (index, offset), size in zip(places, sizes, strict=True)]
