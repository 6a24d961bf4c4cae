"""The GPU's own clock."""

from devfw import Unsupported
from devfw_vulkan.driver import api
from devfw_vulkan.driver.api import ffi, vk
from devfw_vulkan.driver.commands import Commands
from devfw_vulkan.driver.device import LogicalDevice


class Timestamps:
    def __init__(self, device: LogicalDevice, count: int) -> None:
        if not device.physical.timestamp_bits:
            raise Unsupported(f"{device.physical.name} has no timestamps, so its kernels cannot be timed")
        self._device, self._count = device, count
        info = vk.VkQueryPoolCreateInfo(queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=count)
        self._pool, self.close = device.child(self, "QueryPool", info)

    def reset(self, commands: Commands) -> None:
        api.lib.vkCmdResetQueryPool(commands.handle, self._pool, 0, self._count)

    def mark(self, commands: Commands, index: int) -> None:
        """Note when everything before has finished."""
        api.lib.vkCmdWriteTimestamp(commands.handle, vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, self._pool, index)

    def intervals(self) -> list[float]:
        """The seconds from each mark to the next, once the commands have run."""
        ticks, physical = ffi.new("uint64_t[]", self._count), self._device.physical
        flags = vk.VK_QUERY_RESULT_64_BIT
        api.call(
            "vkGetQueryPoolResults", self._device.handle, self._pool, 0, self._count, 8 * self._count, ticks, 8, flags
        )
        period, wrap = physical.properties.limits.timestampPeriod * 1e-9, 1 << physical.timestamp_bits
        return [(ticks[i + 1] - ticks[i]) % wrap * period for i in range(self._count - 1)]
