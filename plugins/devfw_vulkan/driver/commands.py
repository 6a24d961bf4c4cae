"""Recording commands, submitting them and waiting for them."""

from __future__ import annotations

import functools
import time
from collections.abc import Sequence
from typing import Any

from devfw_vulkan.driver import api
from devfw_vulkan.driver.api import NULL, ffi, vk
from devfw_vulkan.driver.device import LogicalDevice
from devfw_vulkan.driver.memory import Region

SHADER = (vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, vk.VK_ACCESS_SHADER_WRITE_BIT, vk.VK_ACCESS_SHADER_READ_BIT)
COPY = (vk.VK_PIPELINE_STAGE_TRANSFER_BIT, vk.VK_ACCESS_TRANSFER_WRITE_BIT, vk.VK_ACCESS_TRANSFER_READ_BIT)
HOST = (vk.VK_PIPELINE_STAGE_HOST_BIT, 0, vk.VK_ACCESS_HOST_READ_BIT)
Stage = tuple[int, int, int]  # The pipeline stage, and how it writes and reads.

_COMPUTE_POINT, _COMPUTE_STAGE = vk.VK_PIPELINE_BIND_POINT_COMPUTE, vk.VK_SHADER_STAGE_COMPUTE_BIT
_POLL_SECONDS = 0.005  # Sleeping on a fence wakes some 30 microseconds late, which matters to work shorter than this.
_SLEEP_NANOSECONDS = 50_000_000  # Python sees Ctrl-C between sleeps.


def either(*stages: Stage) -> Stage:
    return (sum(stage[0] for stage in stages), sum(stage[1] for stage in stages), sum(stage[2] for stage in stages))


@functools.cache
def _memory_barrier(writes: int, accesses: int) -> Any:
    return ffi.new("VkMemoryBarrier*", [vk.VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL, writes, accesses])


def words(values: Sequence[int]) -> Any:
    """Push constants, which may be changed in place."""
    return ffi.new("uint32_t[]", values)


def raw(constants: Any) -> memoryview:
    return memoryview(ffi.buffer(constants))


class Commands:
    """One command buffer. It is open for recording until `end`."""

    def __init__(self, device: LogicalDevice, handle: Any) -> None:
        self._device, self.handle = device, handle
        self._handles = ffi.new("VkCommandBuffer[]", [handle])
        self.submit_info = ffi.new("VkSubmitInfo*", {"sType": vk.VK_STRUCTURE_TYPE_SUBMIT_INFO})
        self.submit_info.commandBufferCount, self.submit_info.pCommandBuffers = 1, self._handles
        self.begin()

    def begin(self) -> None:
        """Forget what was recorded."""
        info = ffi.new("VkCommandBufferBeginInfo*", {"sType": vk.VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO})
        api.call("vkBeginCommandBuffer", self.handle, info)

    def end(self) -> Commands:
        api.call("vkEndCommandBuffer", self.handle)
        return self

    def barrier(self, before: Stage, after: Stage) -> None:
        memory = _memory_barrier(before[1], after[1] | after[2])
        api.lib.vkCmdPipelineBarrier(self.handle, before[0], after[0], 0, 1, memory, 0, NULL, 0, NULL)

    def copy(self, source: Region, destination: Region) -> None:
        if source.size:
            span = ffi.new("VkBufferCopy*", [source.offset, destination.offset, source.size])
            api.lib.vkCmdCopyBuffer(self.handle, source.allocation.buffer, destination.allocation.buffer, 1, span)

    def dispatch(self, pipeline: Any, layout: Any, constants: Any, groups: int) -> None:
        lib, handle = api.lib, self.handle
        lib.vkCmdBindPipeline(handle, _COMPUTE_POINT, pipeline)
        lib.vkCmdPushConstants(handle, layout, _COMPUTE_STAGE, 0, 4 * len(constants), constants)
        lib.vkCmdDispatch(handle, groups, 1, 1)


class Stream:
    """A command pool and a fence, for one thread at a time."""

    def __init__(self, device: LogicalDevice) -> None:
        self.device = device
        pool = vk.VkCommandPoolCreateInfo(
            flags=vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT, queueFamilyIndex=device.physical.queue_family
        )
        self._pool, self._destroy_pool = device.child(self, "CommandPool", pool)
        self._fence, self._destroy_fence = device.child(self, "Fence", vk.VkFenceCreateInfo())
        self._fences = ffi.new("VkFence[]", [self._fence])
        self._made: list[Commands] = []
        self._unused: list[Commands] = []
        # A software device needs the core that polling would take.
        self._may_poll = self._polls = device.physical.attrs["device_type"] != "software"

    def reset(self) -> None:
        """Forget all that was recorded. The command buffers are given out again."""
        api.call("vkResetCommandPool", self.device.handle, self._pool, 0)
        self._unused = self._made[::-1]

    def commands(self) -> Commands:
        if self._unused:
            self._unused[-1].begin()
            return self._unused.pop()
        info = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        handle = ffi.new("VkCommandBuffer*")
        api.call("vkAllocateCommandBuffers", self.device.handle, ffi.addressof(info), handle)
        self._made.append(Commands(self.device, handle[0]))
        return self._made[-1]

    def run(self, batches: Sequence[Commands]) -> None:
        self.submit(batches)
        self.wait()

    def submit(self, batches: Sequence[Commands]) -> None:
        """Each batch on its own. `wait` must follow."""
        try:
            for batch in batches[:-1]:
                self.device.submit(batch.submit_info, NULL)
            self.device.submit(batches[-1].submit_info, self._fence)
        except BaseException:
            self._abandon()
            raise

    def wait(self) -> None:
        """However this ends, the device is done with the batches."""
        try:
            self._wait()
        except BaseException:
            self._abandon()
            raise
        api.lib.vkResetFences(self.device.handle, 1, self._fences)

    def _abandon(self) -> None:
        self.device.drain()
        api.lib.vkResetFences(self.device.handle, 1, self._fences)

    def _wait(self) -> None:
        handle, fence, status, now = self.device.handle, self._fence, api.lib.vkGetFenceStatus, time.perf_counter
        deadline = now() + _POLL_SECONDS
        result = status(handle, fence)
        while result > 0 and self._polls and now() < deadline:
            result = status(handle, fence)
        while result > 0:
            result = api.lib.vkWaitForFences(handle, 1, self._fences, True, _SLEEP_NANOSECONDS)
        if result:
            self.device.check(result, "vkWaitForFences")
        self._polls = self._may_poll and now() < deadline + _POLL_SECONDS

    def close(self) -> None:
        self._destroy_pool()
        self._destroy_fence()
