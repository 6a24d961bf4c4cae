"""The process's one Vulkan instance."""

import os
from typing import Any

from devfw import BackendError, DeviceError
from devfw_vulkan.absence import NoDriver, TooOld
from devfw_vulkan.driver import api
from devfw_vulkan.driver.api import NULL, ffi, vk

VERSION_1_2 = vk.VK_MAKE_VERSION(1, 2, 0)
_VALIDATION_LAYER = "VK_LAYER_KHRONOS_validation"
_PORTABILITY = "VK_KHR_portability_enumeration"  # Without it, the loader hides MoltenVK.
NO_DRIVER = (
    "there is no Vulkan driver. Install your GPU vendor's driver (on Linux, mesa-vulkan-drivers serves AMD and Intel). "
    "An NVIDIA container needs NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics."
)


def _loader_version() -> int:
    version = ffi.new("uint32_t*", vk.VK_MAKE_VERSION(1, 0, 0))
    if hasattr(api.lib, "vkEnumerateInstanceVersion"):
        api.lib.vkEnumerateInstanceVersion(version)
    return int(version[0])


class Instance:
    """With DEVFW_VULKAN_VALIDATE=1 it runs the validation layer, and `raise_complaints` reports what that finds."""

    def __init__(self) -> None:
        if _loader_version() < VERSION_1_2:
            raise TooOld("the Vulkan loader is too old: devfw needs Vulkan 1.2. Update it, or your GPU's driver.")
        self.process = os.getpid()
        self.complaints: list[str] = []
        validate = os.environ.get("DEVFW_VULKAN_VALIDATE", "").strip() not in ("", "0")
        self.handle = handle = self._create(validate)
        api.on_release(self, lambda: api.lib.vkDestroyInstance(handle, NULL))
        if validate:
            self._listen()

    @staticmethod
    def _create(validate: bool) -> Any:
        offered = api.listing(api.lib.vkEnumerateInstanceExtensionProperties, "VkExtensionProperties", NULL)
        portable = any(api.text(extension.extensionName) == _PORTABILITY for extension in offered)
        extensions = [_PORTABILITY] * portable + ["VK_EXT_debug_utils", "VK_EXT_validation_features"] * validate
        checks = vk.VkValidationFeaturesEXT(
            pEnabledValidationFeatures=[vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT]
        )
        application = vk.VkApplicationInfo(pEngineName="devfw", apiVersion=vk.VK_MAKE_VERSION(1, 3, 0))
        info = vk.VkInstanceCreateInfo(
            pNext=checks if validate else None,
            flags=vk.VK_INSTANCE_CREATE_ENUMERATE_PORTABILITY_BIT_KHR * portable,
            pApplicationInfo=application,
            ppEnabledLayerNames=[_VALIDATION_LAYER] * validate,
            ppEnabledExtensionNames=extensions,
        )
        handle = ffi.new("VkInstance*")
        result = api.lib.vkCreateInstance(ffi.addressof(info), NULL, handle)
        if result == vk.VK_ERROR_LAYER_NOT_PRESENT:
            raise DeviceError(f"DEVFW_VULKAN_VALIDATE is set, but {_VALIDATION_LAYER} is not installed")
        if result < 0:
            raise NoDriver(f"{NO_DRIVER} (vkCreateInstance gave {result}.)")
        return handle[0]

    def function(self, name: str) -> Any:
        """A function of an extension, which the loader does not export."""
        return ffi.cast(f"PFN_{name}", api.lib.vkGetInstanceProcAddr(self.handle, name.encode()))

    def _listen(self) -> None:
        handle, complaints = self.handle, self.complaints

        def record(severity: int, kind: int, data: Any, user: Any) -> int:
            complaints.append(api.text(data.pMessage))
            return 0

        callback = ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", record)
        info = vk.VkDebugUtilsMessengerCreateInfoEXT(
            messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
            messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
        )
        info.pfnUserCallback = self._callback = callback
        messenger = ffi.new("VkDebugUtilsMessengerEXT*")
        create, destroy = (self.function(f"vk{verb}DebugUtilsMessengerEXT") for verb in ("Create", "Destroy"))
        api.check(create(handle, ffi.addressof(info), NULL, messenger), "vkCreateDebugUtilsMessengerEXT")
        api.on_release(self, lambda: destroy(handle, messenger[0], NULL))

    def raise_complaints(self) -> None:
        if self.complaints:
            found, self.complaints[:] = self.complaints[:3], []
            raise BackendError("the Vulkan validation layer reports:\n" + "\n".join(found))
