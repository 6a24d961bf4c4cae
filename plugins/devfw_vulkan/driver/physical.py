"""What each physical device can do, as the attributes of a Target."""

import uuid
from typing import Any

from devfw import DeviceError, Error
from devfw_vulkan import families
from devfw_vulkan.absence import NoDriver, TooOld
from devfw_vulkan.driver import api
from devfw_vulkan.driver.api import NULL, ffi, vk
from devfw_vulkan.driver.instance import NO_DRIVER, VERSION_1_2, Instance

ATOMIC_FLOAT = "VK_EXT_shader_atomic_float"
COOPERATIVE_MATRIX = "VK_KHR_cooperative_matrix"
EXTERNAL_MEMORY_HOST = "VK_EXT_external_memory_host"
INTEGER_DOT_PRODUCT = "VK_KHR_shader_integer_dot_product"
SUBGROUP_SIZE_CONTROL = "VK_EXT_subgroup_size_control"
_MAINTENANCE_4 = "VK_KHR_maintenance4"

_TYPES = {  # Best first.
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU: "discrete",
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU: "integrated",
    vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU: "virtual",
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU: "software",
}
# Only NVIDIA and AMD say how many cores they have. These are for others whose family has no figure.
_USUAL_UNITS = {"discrete": 32, "integrated": 8, "virtual": 16, "software": 2}
_MAPPABLE = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT | vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT


def _version(packed: int) -> str:
    return f"{packed >> 22 & 0x7F}.{packed >> 12 & 0x3FF}.{packed & 0xFFF}"


class PhysicalDevice:
    """Raises `DeviceError` for a device that devfw cannot use."""

    def __init__(self, instance: Instance, handle: Any) -> None:
        self.instance, self.handle = instance, handle
        self._properties = vk.VkPhysicalDeviceProperties2()
        self.properties = self._properties.properties
        api.lib.vkGetPhysicalDeviceProperties(handle, ffi.addressof(self.properties))
        self.name = api.text(self.properties.deviceName)
        if self.properties.apiVersion < VERSION_1_2:
            version = _version(self.properties.apiVersion)
            raise TooOld(f"the driver of {self.name} is too old: it has Vulkan {version}, and devfw needs 1.2")
        offered = api.listing(api.lib.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", handle, NULL)
        self.extensions = {api.text(extension.extensionName) for extension in offered}
        self.memory = vk.VkPhysicalDeviceMemoryProperties()
        api.lib.vkGetPhysicalDeviceMemoryProperties(handle, ffi.addressof(self.memory))
        self.features = self._features(vk.VkPhysicalDeviceVulkan12Features())
        if not self.features.bufferDeviceAddress:
            raise TooOld(f"{self.name} lacks the feature bufferDeviceAddress, which devfw needs")
        self.queue_family, self.timestamp_bits = self._queue_family()
        imports = self._more(vk.VkPhysicalDeviceExternalMemoryHostPropertiesEXT(), EXTERNAL_MEMORY_HOST)
        self.import_alignment = int(imports.minImportedHostPointerAlignment)  # 0 if it cannot use the host's arrays.
        self.attrs = self._attributes()

    def _features(self, struct: Any, extension: str = "") -> Any:
        if not extension or extension in self.extensions:
            head = vk.VkPhysicalDeviceFeatures2()
            api.lib.vkGetPhysicalDeviceFeatures2(self.handle, api.chain(head, struct))
        return struct

    def _more(self, struct: Any, extension: str = "") -> Any:
        """Further properties. Those of an extension that is not offered stay zero."""
        if not extension or extension in self.extensions:
            head = vk.VkPhysicalDeviceProperties2()
            api.lib.vkGetPhysicalDeviceProperties2(self.handle, api.chain(head, struct))
        return struct

    def _queue_family(self) -> tuple[int, int]:
        """A compute-only family if there is one: it does not wait behind the desktop's drawing."""
        families = api.listing(api.lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", self.handle)
        usable = [index for index, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT]
        if not usable:
            raise DeviceError(f"{self.name} has no compute queue")
        best = min(usable, key=lambda index: families[index].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT)
        return best, families[best].timestampValidBits

    def _family(self) -> str:
        if self.properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU:
            return "software"
        sizes = self._more(vk.VkPhysicalDeviceSubgroupSizeControlProperties(), SUBGROUP_SIZE_CONTROL)
        dots = self._more(vk.VkPhysicalDeviceShaderIntegerDotProductProperties(), INTEGER_DOT_PRODUCT)
        return families.identify(
            self.properties.vendorID,
            self.properties.deviceID,
            narrowest_subgroup=sizes.minSubgroupSize,
            has_mixed_dots=bool(dots.integerDotProduct4x8BitPackedMixedSignednessAccelerated),
        )

    def _compute_units(self) -> int:
        nvidia = self._more(vk.VkPhysicalDeviceShaderSMBuiltinsPropertiesNV(), "VK_NV_shader_sm_builtins")
        amd = self._more(vk.VkPhysicalDeviceShaderCorePropertiesAMD(), "VK_AMD_shader_core_properties")
        amd_units = amd.shaderEngineCount * amd.shaderArraysPerEngineCount * amd.computeUnitsPerShaderArray
        return int(nvidia.shaderSMCount or amd_units)

    def _matrix_subgroup_size(self, wanted: int) -> int:
        """The size to which cooperative kernels pin their subgroups, or 0 if they cannot run here."""
        matrix = self._features(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(), COOPERATIVE_MATRIX)
        control = self._features(vk.VkPhysicalDeviceSubgroupSizeControlFeatures(), SUBGROUP_SIZE_CONTROL)
        sizes = self._more(vk.VkPhysicalDeviceSubgroupSizeControlProperties(), SUBGROUP_SIZE_CONTROL)
        needs = (
            matrix.cooperativeMatrix,
            control.subgroupSizeControl and control.computeFullSubgroups,
            sizes.requiredSubgroupSizeStages & vk.VK_SHADER_STAGE_COMPUTE_BIT,
            self.features.shaderFloat16 and self.features.vulkanMemoryModel,
            self.features.vulkanMemoryModelDeviceScope,
        )
        return int(max(sizes.minSubgroupSize, min(wanted, sizes.maxSubgroupSize))) if all(needs) else 0

    def _matrix_shapes(self) -> list[tuple[int, int, int]]:
        """(M, N, K) of the subgroup matrices that multiply halves into float32 sums."""
        offered = api.listing(
            self.instance.function("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"),
            "VkCooperativeMatrixPropertiesKHR",
            self.handle,
            structure_type=vk.VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,
        )
        half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
        wanted = (half, half, single, single, vk.VK_SCOPE_SUBGROUP_KHR)
        shapes = {
            (m.MSize, m.NSize, m.KSize) for m in offered if (m.AType, m.BType, m.CType, m.ResultType, m.scope) == wanted
        }
        return sorted(shapes, reverse=True)

    def _heap_size(self, flags: int) -> int:
        kinds = self.memory.memoryTypes[0 : self.memory.memoryTypeCount]
        heaps = [self.memory.memoryHeaps[kind.heapIndex] for kind in kinds if kind.propertyFlags & flags == flags]
        return max((int(heap.size) for heap in heaps), default=0)

    def _attributes(self) -> dict[str, Any]:
        properties, limits, features = self.properties, self.properties.limits, self.features
        eleven = self._more(vk.VkPhysicalDeviceVulkan11Properties())
        twelve = self._more(vk.VkPhysicalDeviceVulkan12Properties())
        basic = vk.VkPhysicalDeviceFeatures()
        api.lib.vkGetPhysicalDeviceFeatures(self.handle, ffi.addressof(basic))
        device_type = _TYPES.get(properties.deviceType, "virtual")
        family = families.FAMILIES[family_name := self._family()]
        is_emulated = family.matrices is False
        matrix_subgroup_size = 0 if is_emulated else self._matrix_subgroup_size(family.simd or eleven.subgroupSize)
        buffer_bytes = self._more(vk.VkPhysicalDeviceMaintenance4Properties(), _MAINTENANCE_4).maxBufferSize
        dots = self._features(vk.VkPhysicalDeviceShaderIntegerDotProductFeatures(), INTEGER_DOT_PRODUCT)
        dot_speeds = self._more(vk.VkPhysicalDeviceShaderIntegerDotProductProperties(), INTEGER_DOT_PRODUCT)
        return {
            "name": self.name,
            "device_type": device_type,
            "family": family_name,
            "uuid": str(uuid.UUID(bytes=bytes(eleven.deviceUUID))),
            "vendor_id": properties.vendorID,
            "device_id": properties.deviceID,
            "driver_name": api.text(twelve.driverName),
            "driver_info": api.text(twelve.driverInfo),
            "driver_version": properties.driverVersion,
            "vulkan_api_version": _version(properties.apiVersion),
            "compute_units": self._compute_units() or family.units or _USUAL_UNITS[device_type],
            "memory_size": self._heap_size(vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT),
            "mappable_memory_size": self._heap_size(_MAPPABLE),
            # Each allocation is one buffer.
            "max_allocation_size": min(filter(None, (eleven.maxMemoryAllocationSize, buffer_bytes))),
            "max_num_threads": limits.maxComputeWorkGroupInvocations,
            **{
                f"max_block_size_{axis}": size for axis, size in zip("xyz", limits.maxComputeWorkGroupSize, strict=True)
            },
            "max_workgroup_count": limits.maxComputeWorkGroupCount[0],
            "max_shared_memory_per_block": limits.maxComputeSharedMemorySize,
            "max_push_constants_size": limits.maxPushConstantsSize,
            "max_uniform_buffer_range": limits.maxUniformBufferRange,
            "max_storage_buffer_range": limits.maxStorageBufferRange,
            "max_per_stage_descriptor_storage_buffer": limits.maxPerStageDescriptorStorageBuffers,
            "thread_warp_size": eleven.subgroupSize,
            "supported_subgroup_operations": eleven.subgroupSupportedOperations,
            "supports_float16": bool(features.shaderFloat16),
            "supports_float64": bool(basic.shaderFloat64),
            "supports_int8": bool(features.shaderInt8),
            "supports_int16": bool(basic.shaderInt16),
            "supports_int64": bool(basic.shaderInt64),
            "supports_8bit_buffer": bool(features.storageBuffer8BitAccess),
            "supports_16bit_buffer": bool(
                self._features(vk.VkPhysicalDeviceVulkan11Features()).storageBuffer16BitAccess
            ),
            "supports_integer_dot_product": bool(dots.shaderIntegerDotProduct),
            "accelerates_integer_dot_product": bool(dot_speeds.integerDotProduct4x8BitPackedSignedAccelerated),
            "supports_float32_atomic_add": bool(
                self._features(
                    vk.VkPhysicalDeviceShaderAtomicFloatFeaturesEXT(), ATOMIC_FLOAT
                ).shaderBufferFloat32AtomicAdd
            ),
            "preserves_inf_nan": bool(twelve.shaderSignedZeroInfNanPreserveFloat32),
            "cooperative_matrix_shapes": self._matrix_shapes() if matrix_subgroup_size else [],
            "cooperative_matrix_subgroup_size": matrix_subgroup_size,
        }


def physical_devices(instance: Instance) -> list[PhysicalDevice]:
    """The usable devices, best first, each once even where two drivers offer it."""
    usable, problems = [], []
    try:
        handles = api.listing(api.lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance.handle)
    except Error as error:
        raise NoDriver(f"{NO_DRIVER} ({error}.)") from error
    for handle in handles:
        try:
            usable.append(PhysicalDevice(instance, handle))
        except Error as error:
            problems.append(error)
    if not usable:
        kind = TooOld if any(isinstance(problem, TooOld) for problem in problems) else DeviceError
        raise kind("; ".join(map(str, problems))) if problems else NoDriver(NO_DRIVER)
    ranks = list(_TYPES.values())
    usable.sort(key=lambda device: (ranks.index(device.attrs["device_type"]), -device.attrs["memory_size"]))
    distinct: dict[str, PhysicalDevice] = {}
    for device in usable:
        first = distinct.setdefault(device.attrs["uuid"], device)
        # Some drivers give all their devices one UUID, so only another driver's can be a repeat.
        if first is not device and first.attrs["driver_name"] == device.attrs["driver_name"]:
            distinct[f"{device.attrs['uuid']} {len(distinct)}"] = device
    return list(distinct.values())
