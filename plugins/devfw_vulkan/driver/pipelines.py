"""Compiling pipelines: once a process, in parallel, and through a cache on disk."""

import threading
from collections.abc import Iterable, Sequence
from typing import Any

import devfw.cache
from devfw import BackendError, Unsupported
from devfw.kit import parallel_map
from devfw_vulkan import linker
from devfw_vulkan.driver import api
from devfw_vulkan.driver.api import NULL, ffi, vk
from devfw_vulkan.driver.device import LogicalDevice
from devfw_vulkan.linker import Shader

_MAX_CACHE_BYTES = 64 << 20  # A driver's cache only grows, so one that is larger starts afresh.


class PipelineFailed(Unsupported):
    """The driver could not compile one shader. A plainer one may still work."""


class Pipelines:
    flags = 0  # With which each is created.

    def __init__(self, device: LogicalDevice) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._made: dict[Shader, Any] = {}
        attrs = device.physical.attrs
        size = min(attrs["max_push_constants_size"], 4 * linker.MAX_PUSH_WORDS)
        ranges = [vk.VkPushConstantRange(stageFlags=vk.VK_SHADER_STAGE_COMPUTE_BIT, size=size)]
        self.layout, _ = device.child(self, "PipelineLayout", vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=ranges))
        self._cache_key = f"{attrs['uuid']} {bytes(device.physical.properties.pipelineCacheUUID).hex()}"
        stored = devfw.cache.read("vulkan-pipelines", self._cache_key) or b""
        self._saved_bytes = len(stored) if len(stored) <= _MAX_CACHE_BYTES else 0
        info, data = vk.VkPipelineCacheCreateInfo(), ffi.from_buffer(stored)
        info.initialDataSize, info.pInitialData = self._saved_bytes, data
        self._cache, _ = device.child(self, "PipelineCache", info)

    def __getitem__(self, shader: Shader) -> Any:
        return self._made[shader]

    def compile(self, shaders: Iterable[Shader], *, persist: bool = True) -> None:
        """Make those that are missing."""
        with self._lock:
            missing = [shader for shader in dict.fromkeys(shaders) if shader not in self._made]
            if not missing:
                return
            cache = self._cache if persist else NULL
            linked = {shader: linker.link(shader) for shader in missing}  # Python, so threads would not help.
            parallel_map(lambda shader: self._compile(shader, linked[shader], cache), missing)
            if persist:
                self._save()

    def _compile(self, shader: Shader, code: Sequence[int], cache: Any) -> None:
        device = self._device
        info, words = vk.VkShaderModuleCreateInfo(), ffi.from_buffer("uint32_t[]", code)
        info.codeSize, info.pCode = 4 * len(code), words
        module, destroy_module = device.child(self, "ShaderModule", info)
        pinned = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=shader.subgroup_size)
        stage = vk.VkPipelineShaderStageCreateInfo(stage=vk.VK_SHADER_STAGE_COMPUTE_BIT, module=module, pName="main")
        if shader.subgroup_size:
            stage.flags = api.lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
            api.chain(stage, pinned)
        info = vk.VkComputePipelineCreateInfo(flags=self.flags, stage=stage, layout=self.layout)
        made = ffi.new("VkPipeline*")
        try:
            result = api.lib.vkCreateComputePipelines(device.handle, cache, 1, ffi.addressof(info), NULL, made)
            device.check(result, "vkCreateComputePipelines")
        except BackendError as error:
            raise PipelineFailed(
                f"the driver of {device.physical.name} cannot compile {shader.name}: {error}"
            ) from error
        finally:
            destroy_module()
        api.on_release(self, lambda: api.lib.vkDestroyPipeline(device.handle, made[0], NULL))
        self._made[shader] = made[0]

    def _save(self) -> None:
        size = ffi.new("size_t*")
        if api.lib.vkGetPipelineCacheData(self._device.handle, self._cache, size, NULL) or size[0] == self._saved_bytes:
            return
        data = ffi.new("char[]", size[0])
        if api.lib.vkGetPipelineCacheData(self._device.handle, self._cache, size, data) == vk.VK_SUCCESS:
            devfw.cache.write("vulkan-pipelines", self._cache_key, ffi.buffer(data, size[0])[:])
            self._saved_bytes = size[0]
