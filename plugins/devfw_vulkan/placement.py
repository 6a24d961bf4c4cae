"""Giving every buffer of a plan its place in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from devfw import Device, OutOfMemory, Store, Unsupported
from devfw.ir import Constant, Graph
from devfw.ir.dtypes import Array
from devfw.kit import Buffer, Schedule, plan_memory
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.driver.device import LogicalDevice
from devfw_vulkan.driver.memory import ALIGNMENT, Allocation, Memory, Region, allocate
from devfw_vulkan.driver.transfer import upload
from devfw_vulkan.launch import FAULT_FLAG
from devfw_vulkan.steps import Stage
from devfw_vulkan.support import too_large
from devfw_vulkan.tensors import Resident, VulkanTensor

_WEIGHT_BLOCK_BYTES = 256 << 20  # Small enough to find room in a fragmented heap, large enough to be few.


class Placement:
    """`regions` is where the shaders find each buffer. The host writes to `inbox` and reads from `outbox`."""

    def __init__(
        self, device: LogicalDevice, limits: Capabilities, scheduled: Schedule, stages: Sequence[Stage]
    ) -> None:
        self._device, self._limits, self._scheduled = device, limits, scheduled
        self._used = [[buffer for step in stage for buffer in step.launch.buffers] for stage in stages]
        # Padding, a rewrite or a kernel's scratch space may be larger than any tensor of the graph.
        largest = max((buffer.nbytes for stage in self._used for buffer in stage), default=0)
        if reason := too_large("a kernel's buffer", 0, largest, limits):
            raise Unsupported(reason)
        self._zeroed = [buffer for stage in stages for step in stage for buffer in step.launch.zeroed]
        self._own: set[Allocation] = set()
        self._residents: list[Resident] = []
        self.regions: dict[Buffer, Region] = {}
        self.inbox: dict[Buffer, Region] = {}
        self.outbox: dict[Buffer, Region] = {}
        self.state: dict[Buffer, VulkanTensor] = {}

    def allocate(self, sizes: Sequence[int], kind: Memory) -> list[Region]:
        regions = allocate(self._device, sizes, kind, self._limits.allocation_bytes)
        self._own.update(region.allocation for region in regions)
        return regions

    def _place(self, buffers: Sequence[Buffer], kind: Memory) -> dict[Buffer, Region]:
        return dict(zip(buffers, self.allocate([buffer.nbytes for buffer in buffers], kind), strict=True))

    def place_activations(self) -> None:
        page = self._limits.allocation_bytes
        arena = plan_memory(self._used, ALIGNMENT, page)
        pages = self.allocate([min(page, arena.size - start) for start in range(0, arena.size, page)], Memory.DEVICE)
        for buffer, offset in arena.offsets.items():
            self.regions[buffer] = pages[offset // page].part(offset % page, buffer.nbytes)

        inputs = [buffer for buffer in self._scheduled.inputs if buffer.role == "input"]
        outputs = [buffer for buffer in self._scheduled.outputs if buffer.role == "output"]
        # Mappable device memory spares a copy, but may be a window of 256 MiB that every process shares.
        direct = sum(buffer.nbytes for buffer in inputs) < self._limits.mappable_bytes // 256
        try:
            self.inbox = self._place(inputs, Memory.MAPPED if direct else Memory.HOST)
        except OutOfMemory:
            if not direct:
                raise
            self.inbox, direct = self._place(inputs, Memory.HOST), False
        self.outbox = self._place([*outputs, FAULT_FLAG], Memory.HOST)
        self.regions |= self.inbox | self._place([*outputs, *self._zeroed, *([] if direct else inputs)], Memory.DEVICE)
        self.regions[FAULT_FLAG] = self.outbox[FAULT_FLAG]
        upload(self._device, [(self.regions[buffer], _zeros(buffer)) for buffer in self._zeroed])

    def place_weights(self, store: Store) -> None:
        """Upload those that no other plan of the model has."""
        constants = {buffer: buffer.constant for stage in self._used for buffer in stage if buffer.constant is not None}
        entries = {buffer: store.get((self._device, value.key), Resident) for buffer, value in constants.items()}
        missing = {entry: constants[buffer] for buffer, entry in entries.items() if entry.region is None}
        limit = min(self._limits.allocation_bytes, _WEIGHT_BLOCK_BYTES)
        regions = allocate(self._device, [value.nbytes for value in missing.values()], Memory.DEVICE, limit)
        upload(self._device, list(zip(regions, map(_value, missing.values()), strict=True)))
        for entry, region in zip(missing, regions, strict=True):
            entry.region = region
        self._residents = list(entries.values())
        self.regions |= {buffer: entry.region for buffer, entry in entries.items() if entry.region is not None}

    def place_state(self, store: Store, graph: Graph, name: Device) -> None:
        for key, buffer in self._scheduled.state.items():
            shape = graph.inputs[graph.state[key][0]].shape

            def make(buffer: Buffer = buffer, shape: tuple[int, ...] = shape) -> VulkanTensor:
                (region,) = allocate(self._device, [buffer.nbytes], Memory.DEVICE, self._limits.allocation_bytes)
                return VulkanTensor(name, self._device, region, shape, buffer.dtype)

            self.state[buffer] = store.get((self._device, key, shape, buffer.dtype), make)
            self.regions[buffer] = self.state[buffer].region

    def release(self) -> None:
        """Free what is the plan's own now. Weights and state go with their last user."""
        for allocation in self._own:
            allocation.free()
        for holder in (self._own, self._residents, self.regions, self.inbox, self.outbox, self.state):
            holder.clear()


def _zeros(buffer: Buffer) -> Callable[[], Array]:
    return lambda: np.zeros(buffer.size, buffer.dtype)


def _value(constant: Constant) -> Callable[[], Array]:
    return lambda: constant.value
