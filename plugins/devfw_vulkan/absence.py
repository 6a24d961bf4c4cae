"""The reasons for having no Vulkan device that `devfw doctor` knows a remedy for."""

from devfw import DeviceError


class NoLoader(DeviceError):
    pass


class NoDriver(DeviceError):
    pass


class TooOld(DeviceError):
    """The loader or the driver is, or lacks a feature."""
