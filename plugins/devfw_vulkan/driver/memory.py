"""Device memory, in few large allocations: a driver may allow only 4,096."""

from __future__ import annotations

import enum
import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
_ADDRESSABLE = api.lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT
_HOST_POINTER = vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT
_WHOLE = 2**64 - 1


class Memory(enum.Enum):
    """Each kind's flags: those that it needs, those that it likes in order, and those that it would rather not have."""

    DEVICE = (0, (_LOCAL,), _VISIBLE)
    # For weights, where the host and the device have the same memory. It is mapped if it can be.
    UNIFIED = (0, (_LOCAL, _VISIBLE), _CACHED)
    MAPPED = (_LOCAL | _VISIBLE, (_COHERENT,), 0)
    HOST = (_VISIBLE, (_CACHED,), _LOCAL)  # Reading write-combined memory crawls.
    IMPORTED = (_VISIBLE | _COHERENT, (_CACHED,), _LOCAL)  # An array of the host's. It is never mapped or flushed.


class _Type(NamedTuple):
    number: int
    flags: int
    heap: int


def aligned(nbytes: int) -> int:
    return -(-max(nbytes, 1) // ALIGNMENT) * ALIGNMENT


class Allocation:
    """One buffer with its own memory. It is freed when the last reference goes, or by `free`."""

    def __init__(self, device: LogicalDevice, size: int, kind: Memory, imported: Array | None = None) -> None:
        self._device = device
        info = vk.VkBufferCreateInfo(size=size, usage=_USAGE)
        if imported is not None:
            api.chain(info, external := vk.VkExternalMemoryBufferCreateInfo(handleTypes=_HOST_POINTER))  # noqa: F841
        self.buffer, destroy_buffer = device.child(self, "Buffer", info)
        needs = vk.VkMemoryRequirements()
        api.lib.vkGetBufferMemoryRequirements(device.handle, self.buffer, ffi.addressof(needs))
        try:
            memory, chosen = _from_any_heap(device, needs, kind, imported)
        except BaseException:
            destroy_buffer()
            raise
        _count(device, chosen.heap, size, 1)

        def release(_kept_until_then: object = imported) -> None:
            destroy_buffer()
            api.lib.vkFreeMemory(device.handle, memory, NULL)
            _count(device, chosen.heap, size, -1)

        self.free = api.on_release(self, release)
        api.call("vkBindBufferMemory", device.handle, self.buffer, memory, 0)
        where = vk.VkBufferDeviceAddressInfo(buffer=self.buffer)
        self.address: int = api.lib.vkGetBufferDeviceAddress(device.handle, ffi.addressof(where))
        self.coherent = bool(chosen.flags & _COHERENT)
        self._range = vk.VkMappedMemoryRange(memory=memory, size=_WHOLE)
        self.is_mapped = kind is not Memory.DEVICE and bool(chosen.flags & _VISIBLE)
        if imported is not None:
            self.bytes = imported
        elif self.is_mapped:
            pointer = ffi.new("void**")
            api.call("vkMapMemory", device.handle, memory, 0, _WHOLE, 0, pointer)
            self.bytes = np.frombuffer(ffi.buffer(pointer[0], size), np.uint8)

    def flush(self) -> None:
        """Let the device see what the host has written."""
        if not self.coherent:
            api.call("vkFlushMappedMemoryRanges", self._device.handle, 1, ffi.addressof(self._range))

    def invalidate(self) -> None:
        """Let the host see what the device has written."""
        if not self.coherent:
            api.call("vkInvalidateMappedMemoryRanges", self._device.handle, 1, ffi.addressof(self._range))


def _types(device: LogicalDevice, needs: Any, kind: Memory) -> list[_Type]:
    """The best type in each heap that could serve, best first."""
    (needed, liked, avoided), memory = kind.value, device.physical.memory
    usable = [
        _Type(number, int(option.propertyFlags), option.heapIndex)
        for number, option in enumerate(memory.memoryTypes[0 : memory.memoryTypeCount])
        if needs.memoryTypeBits >> number & 1
        and option.propertyFlags & needed == needed
        and memory.memoryHeaps[option.heapIndex].size >= needs.size
    ]
    usable.sort(key=lambda x: ([not x.flags & flag for flag in liked], x.flags & avoided, not x.flags & _COHERENT))
    by_heap: dict[int, _Type] = {}
    for option in usable:
        by_heap.setdefault(option.heap, option)
    return list(by_heap.values())


def _import_of(device: LogicalDevice, array: Array, needs: Any) -> Any:
    """What lends `array` to the driver. It narrows `needs` to the types that can have it."""
    pointer, found = ffi.cast("void*", array.ctypes.data), vk.VkMemoryHostPointerPropertiesEXT()
    ask = device.physical.instance.function(name := "vkGetMemoryHostPointerPropertiesEXT")
    api.check(ask(device.handle, _HOST_POINTER, pointer, ffi.addressof(found)), name)
    needs.memoryTypeBits &= found.memoryTypeBits if needs.size <= array.size else 0
    needs.size = array.size
    info = vk.VkImportMemoryHostPointerInfoEXT(handleType=_HOST_POINTER)
    info.pHostPointer = pointer
    return info


def _from_any_heap(device: LogicalDevice, needs: Any, kind: Memory, imported: Array | None) -> tuple[Any, _Type]:
    """When one heap is full, the next. Some drivers overfill a heap and then page, so those with room come first."""
    heaps, addressable = device.physical.memory.memoryHeaps, vk.VkMemoryAllocateFlagsInfo(flags=_ADDRESSABLE)
    if imported is not None:
        api.chain(addressable, lent := _import_of(device, imported, needs))  # noqa: F841
    options = _types(device, needs, kind)
    options.sort(key=lambda option: device.heap_bytes[option.heap] + needs.size > heaps[option.heap].size)
    for option in options:
        info = vk.VkMemoryAllocateInfo(pNext=addressable, allocationSize=needs.size, memoryTypeIndex=option.number)
        try:
            memory = api.create("vkAllocateMemory", device.handle, info, "VkDeviceMemory")
        except OutOfMemory:
            if option is options[-1]:
                raise
            continue
        if kind is Memory.DEVICE and not option.flags & _LOCAL and device.physical.attrs["device_type"] == "discrete":
            _warn_of_overflow(device.physical.name)
        return memory, option
    raise OutOfMemory(f"{device.physical.name} has no memory that could hold {needs.size:,} bytes")


@functools.cache  # So that it is said once.
def _warn_of_overflow(name: str) -> None:
    logging.getLogger("devfw.vulkan").warning(
        "%s is full, so some tensors lie in host memory, which is far slower", name
    )


def _count(device: LogicalDevice, heap: int, size: int, change: int) -> None:
    with device.accounting:
        device.allocations += change
        device.allocated_bytes += change * size
        device.heap_bytes[heap] += change * size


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
