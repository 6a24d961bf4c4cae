"""A logical device and its one queue."""

import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from devfw_vulkan.driver import api
from devfw_vulkan.driver.api import NULL, DeviceLost, ffi, vk
from devfw_vulkan.driver.physical import (
    ATOMIC_FLOAT,
    COOPERATIVE_MATRIX,
    EXTERNAL_MEMORY_HOST,
    INTEGER_DOT_PRODUCT,
    SUBGROUP_SIZE_CONTROL,
    PhysicalDevice,
)

_PORTABILITY_SUBSET = "VK_KHR_portability_subset"  # Must be enabled wherever it is offered.


class LogicalDevice:
    def __init__(self, physical: PhysicalDevice) -> None:
        self.physical = physical
        self.lost = False
        self.allocated_bytes = 0
        self.heap_bytes: Counter[int] = Counter()
        self.allocations = 0
        self.accounting = threading.RLock()
        self.handle = handle = self._create()
        api.on_release(self, lambda: api.lib.vkDestroyDevice(handle, NULL))
        queue = ffi.new("VkQueue*")
        api.lib.vkGetDeviceQueue(handle, physical.queue_family, 0, queue)
        self._queue = queue[0]
        self._queue_lock = threading.Lock()

    def wanted(self) -> tuple[list[str], list[Any]]:
        """The extensions to enable, and the structs of features."""
        cooperative = bool(self.physical.attrs["cooperative_matrix_shapes"])
        extensions = [name for name in (_PORTABILITY_SUBSET, EXTERNAL_MEMORY_HOST) if name in self.physical.extensions]
        features = [
            vk.VkPhysicalDeviceVulkan12Features(
                bufferDeviceAddress=True,
                shaderFloat16=cooperative,
                vulkanMemoryModel=cooperative,
                vulkanMemoryModelDeviceScope=cooperative,
            )
        ]
        if self.physical.attrs["supports_integer_dot_product"]:
            extensions.append(INTEGER_DOT_PRODUCT)
            features.append(vk.VkPhysicalDeviceShaderIntegerDotProductFeatures(shaderIntegerDotProduct=True))
        if self.physical.attrs["supports_float32_atomic_add"]:
            extensions.append(ATOMIC_FLOAT)
            features.append(vk.VkPhysicalDeviceShaderAtomicFloatFeaturesEXT(shaderBufferFloat32AtomicAdd=True))
        if cooperative:
            extensions += [COOPERATIVE_MATRIX, SUBGROUP_SIZE_CONTROL]
            features += [
                vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=True),
                vk.VkPhysicalDeviceSubgroupSizeControlFeatures(subgroupSizeControl=True, computeFullSubgroups=True),
            ]
        return extensions, features

    def _create(self) -> Any:
        extensions, features = self.wanted()
        queues = [vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.physical.queue_family, pQueuePriorities=[1.0])]
        info = vk.VkDeviceCreateInfo(pQueueCreateInfos=queues, ppEnabledExtensionNames=extensions)
        api.chain(info, *features)
        return api.create("vkCreateDevice", self.physical.handle, info, "VkDevice")

    def child(self, owner: object, kind: str, info: Any) -> tuple[Any, Callable[[], object]]:
        """A new object of `kind` ("Fence"), and the function that destroys it. It goes with `owner` at the latest."""
        handle = api.create(f"vkCreate{kind}", self.handle, info, f"Vk{kind}")
        return handle, api.on_release(owner, lambda: getattr(api.lib, f"vkDestroy{kind}")(self.handle, handle, NULL))

    def check(self, result: int, function: str) -> None:
        try:
            api.check(result, function)
        except DeviceLost:
            self.lost = True
            raise

    def submit(self, info: Any, fence: Any) -> None:
        with self._queue_lock:
            result = vk.VK_ERROR_DEVICE_LOST if self.lost else api.lib.vkQueueSubmit(self._queue, 1, info, fence)
        if result:
            self.check(result, "vkQueueSubmit")

    def drain(self) -> None:
        """Wait for all submitted work. On a lost device there is none."""
        with self._queue_lock:
            api.lib.vkQueueWaitIdle(self._queue)
