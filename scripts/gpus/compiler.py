"""The process that opens one driver. It reads pickled shaders, and writes the target and what became of each."""

import pickle
import sys
import time
from typing import Any

from devfw_vulkan.context import devices
from devfw_vulkan.driver import api
from devfw_vulkan.driver.api import ffi, vk
from devfw_vulkan.driver.device import LogicalDevice
from devfw_vulkan.driver.pipelines import Pipelines
from devfw_vulkan.linker import Shader


class InspectedDevice(LogicalDevice):
    def wanted(self) -> tuple[list[str], list[Any]]:
        extensions, features = super().wanted()
        inspection = vk.VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR(pipelineExecutableInfo=True)
        return [*extensions, "VK_KHR_pipeline_executable_properties"], [*features, inspection]


class InspectedPipelines(Pipelines):
    flags = (
        vk.VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR
        | vk.VK_PIPELINE_CREATE_CAPTURE_INTERNAL_REPRESENTATIONS_BIT_KHR
    )


def _listing(device: LogicalDevice, what: str, kind: str, structure_type: int, info: Any) -> tuple[Any, Any]:
    function = device.physical.instance.function(f"vkGetPipelineExecutable{what}KHR")
    arguments = (device.handle, ffi.addressof(info))
    items = api.listing(function, f"VkPipelineExecutable{kind}KHR", *arguments, structure_type=structure_type)
    return items, lambda: function(*arguments, ffi.new("uint32_t*", len(items)), items)


def _statistics(device: LogicalDevice, pipeline: Any) -> dict[str, int]:
    kind, info = (
        vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR,
        vk.VkPipelineExecutableInfoKHR(pipeline=pipeline),
    )
    items, _ = _listing(device, "Statistics", "Statistic", kind, info)
    kind, info = vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_PROPERTIES_KHR, vk.VkPipelineInfoKHR(pipeline=pipeline)
    executables, _ = _listing(device, "Properties", "Properties", kind, info)
    return {"Width": executables[0].subgroupSize, **{api.text(item.name): item.value.u64 for item in items}}


def _assembly(device: LogicalDevice, pipeline: Any) -> str:
    kind = vk.VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INTERNAL_REPRESENTATION_KHR
    info = vk.VkPipelineExecutableInfoKHR(pipeline=pipeline)
    items, fill = _listing(device, "InternalRepresentations", "InternalRepresentation", kind, info)
    (item,) = (item for item in items if "Assembly" in api.text(item.name))
    item.pData = text = ffi.new("char[]", item.dataSize + 1)
    fill()
    return api.text(text)


def compiled(shaders: list[Shader]) -> list[tuple[dict[str, int], str, float]]:
    """The driver's statistics, the assembly, and the processor's seconds for linking and compiling."""
    device = InspectedDevice(devices()[0])
    pipelines, results = InspectedPipelines(device), []
    for shader in shaders:
        start = time.process_time()
        pipelines.compile([shader], persist=False)
        seconds = time.process_time() - start
        results.append((_statistics(device, pipelines[shader]), _assembly(device, pipelines[shader]), seconds))
    return results


if __name__ == "__main__":
    given = pickle.load(sys.stdin.buffer)
    pickle.dump((devices()[0].attrs, compiled(given) if given else []), sys.stdout.buffer)
