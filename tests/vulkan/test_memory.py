"""Heaps and limits that this machine's driver does not have."""

import copy
from types import SimpleNamespace

import pytest

from devfw.ir import ops
from tests.vulkan.harness import assert_right, graph_of, opened, random, target, weight
from tests.vulkan.test_faults import OUT_OF_DEVICE_MEMORY, driver  # noqa: F401

pytestmark = pytest.mark.usefixtures("vulkan")

KIB, X = 1 << 10, random(8, 128)


def layers(x):
    for columns in (132, 136, 140, 144, 148):  # Each weight has about 70 KiB.
        x = ops.matmul(x, weight(x.shape[1], columns))
    return x


@pytest.fixture
def heaps(driver):  # noqa: F811
    """A device heap of 256 KiB beside a large one. Gives the bytes that each has been asked for."""
    from devfw_vulkan.context import Context
    from devfw_vulkan.driver.api import vk

    device, asked = Context.of(target()).device, [0, 0]
    if device.physical.memory.memoryTypeCount != 1:
        pytest.skip("the driver has memory types of its own")
    flags = device.physical.memory.memoryTypes[0].propertyFlags
    device.physical = copy.copy(device.physical)
    device.physical.memory = SimpleNamespace(
        memoryTypeCount=2,
        memoryTypes=[
            SimpleNamespace(propertyFlags=flags, heapIndex=0),
            SimpleNamespace(propertyFlags=flags & ~vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, heapIndex=1),
        ],
        memoryHeaps=[SimpleNamespace(size=256 * KIB), SimpleNamespace(size=1 << 30)],
    )
    require, allocate = driver.vkGetBufferMemoryRequirements, driver.vkAllocateMemory

    def either_type(handle, buffer, needs):
        require(handle, buffer, needs)
        needs.memoryTypeBits = 0b11

    def from_heap(handle, info, callbacks, memory):
        if info.memoryTypeIndex == 0 and asked[0] + info.allocationSize > heaps.room:
            return OUT_OF_DEVICE_MEMORY
        asked[info.memoryTypeIndex] += info.allocationSize
        info.memoryTypeIndex = 0
        return allocate(handle, info, callbacks, memory)

    driver.vkGetBufferMemoryRequirements, driver.vkAllocateMemory = either_type, from_heap
    return (heaps := SimpleNamespace(asked=asked, room=0))


@pytest.mark.parametrize("room", [100 * KIB, 1 << 30], ids=["a driver that refuses", "a driver that overfills"])
def test_a_full_heap_gives_way_to_the_next(heaps, room):
    heaps.room = room
    with opened(graph_of(layers, X), target(max_allocation_size=96 * KIB)) as plan:
        assert_right(plan, [X])
    assert 64 * KIB < heaps.asked[0] <= 256 * KIB and heaps.asked[1] > 128 * KIB


@pytest.mark.parametrize(("device_type", "is_staged"), [("integrated", False), ("discrete", True)])
def test_weights_are_staged_only_where_memory_is_not_unified(driver, device_type, is_staged):  # noqa: F811
    sizes, record = [], driver.vkCmdCopyBuffer
    driver.vkCmdCopyBuffer = lambda *args: sizes.append(args[-1].size) or record(*args)
    with opened(graph_of(lambda x: x + weight(3, 8, 128), X), target(device_type=device_type)) as plan:
        assert (3 * X.nbytes in sizes) == is_staged
        assert_right(plan, [X])


def test_no_allocation_is_larger_than_a_buffer_may_be(monkeypatch):
    from devfw_vulkan.context import devices
    from devfw_vulkan.driver.physical import PhysicalDevice

    def with_small_buffers(self, struct, extension="", more=PhysicalDevice._more):
        if hasattr(more(self, struct, extension), "maxBufferSize"):
            struct.maxBufferSize = 1 << 20
        return struct

    monkeypatch.setattr(PhysicalDevice, "_more", with_small_buffers)
    assert PhysicalDevice(devices()[0].instance, devices()[0].handle).attrs["max_allocation_size"] == 1 << 20
