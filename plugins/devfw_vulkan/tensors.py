"""Tensors that outlive a call: weights, state, and results that stay on the device."""

from __future__ import annotations

import math
import weakref

from devfw import Device, DeviceTensor
from devfw.ir.dtypes import Array, DType
from devfw_vulkan.context import refuse_if_forked
from devfw_vulkan.driver.device import LogicalDevice
from devfw_vulkan.driver.memory import Memory, Region, aligned, allocate
from devfw_vulkan.driver.transfer import download

_SLAB_BYTES = 4 << 20


class Resident:
    """An entry of the model's store. It has a region once its contents are there."""

    region: Region | None = None


class VulkanTensor(DeviceTensor):
    def __init__(
        self, name: Device, owner: LogicalDevice, region: Region, shape: tuple[int, ...], dtype: DType
    ) -> None:
        super().__init__(name, shape, dtype)
        self.owner, self.region = owner, region

    def numpy(self) -> Array:
        refuse_if_forked()
        return download(self.owner, self.region).view(self.dtype).reshape(self.shape)


class Pool:
    """Regions of one size for results. Allocating is slow and rationed, so a dead tensor leaves its region."""

    def __init__(self, name: Device, device: LogicalDevice, nbytes: int) -> None:
        self._name, self._device, self._nbytes = name, device, nbytes
        self._free: list[Region] = []

    def take(self, shape: tuple[int, ...], dtype: DType) -> VulkanTensor:
        if not self._free:
            count = max(1, min(256, _SLAB_BYTES // aligned(self._nbytes)))
            self._free += allocate(self._device, [self._nbytes] * count, Memory.DEVICE, _SLAB_BYTES)
        region = self._free.pop()
        tensor = VulkanTensor(self._name, self._device, region.part(0, math.prod(shape) * dtype.itemsize), shape, dtype)
        weakref.finalize(tensor, Pool._give_back, weakref.ref(self), region)
        return tensor

    @staticmethod
    def _give_back(reference: weakref.ref[Pool], region: Region) -> None:
        if (pool := reference()) is not None:
            pool._free.append(region)
