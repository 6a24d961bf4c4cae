"""Giving every buffer of a plan its place in memory."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from devfw import Device, OutOfMemory, Store, Unsupported
from devfw.ir import Constant, Graph
from devfw.ir.dtypes import Array
from devfw.kit import Arena, Buffer, Kernel, Schedule, now
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.driver.device import LogicalDevice
from devfw_vulkan.driver.memory import ALIGNMENT, Memory, Region, allocate
from devfw_vulkan.driver.transfer import upload
from devfw_vulkan.support import too_large
from devfw_vulkan.tensors import Resident, VulkanTensor
from devfw_vulkan.workspace import Pages, Workspace

_WEIGHT_BLOCK_BYTES = 256 << 20  # Small enough to find room in a fragmented heap, large enough to be few.
# Shaders write an output of this size across the bus sooner than a copy could start. Their writes may be scattered.
_DIRECT_OUTPUT_BYTES = 16 << 10


class Working(NamedTuple):
    """The memory of one call. The host writes to `inbox` and reads from `outbox`."""

    device: Pages
    inbox: Pages
    outbox: Pages

    @property
    def serials(self) -> tuple[int, int, int]:
        return self.device.serial, self.inbox.serial, self.outbox.serial


class Placement:
    """`moves` counts the times that a buffer's offset has changed. Shaders write `direct_outputs` in the outbox."""

    def __init__(self, device: LogicalDevice, limits: Capabilities, scheduled: Schedule, store: Store) -> None:
        self._device, self._limits, self._scheduled, self._store = device, limits, scheduled, store
        self.inputs = [buffer for buffer in scheduled.inputs if buffer.role == "input"]
        self.outputs = [buffer for buffer in scheduled.outputs if buffer.role == "output"]
        # The number, among a call's addresses, of each buffer that may be read or written where its tensor lies.
        self.lent = {buffer: number for number, buffer in enumerate([*self.inputs, *self.outputs])}
        if store.is_queued:
            self.inputs, self.outputs = [], []
        page = limits.allocation_bytes
        self._arena = Arena(scheduled.levels, ALIGNMENT, page, [*self.inputs, *self.outputs])
        self._inbox, self._outbox = (Arena([], ALIGNMENT, page, buffers) for buffers in (self.inputs, self.outputs))
        kinds = {"device": Memory.DEVICE, "mapped": Memory.MAPPED, "staging": Memory.HOST, "outbox": Memory.HOST}
        self.spaces = {
            name: store.get((device, name, page), functools.partial(Workspace, device, kind, page))
            for name, kind in kinds.items()
        }
        # Two plans may upload one weight at once, so each holds on to the region that it has seen.
        self._weights: dict[str, tuple[Resident, Region]] = {}
        self.state: dict[Buffer, VulkanTensor] = {}
        self.is_direct, self.moves = False, 0
        self.direct_outputs: set[Buffer] = set()

    def allocate(self, sizes: Sequence[int], kind: Memory) -> list[Region]:
        return allocate(self._device, sizes, kind, self._limits.allocation_bytes)

    def fit(self, scratch: Mapping[Kernel, Sequence[int]]) -> None:
        """Make room for the present sizes."""
        self.direct_outputs = set(filter(_is_written_directly, self.outputs))
        if self._arena.fit(scratch) | self._inbox.fit() | self._outbox.fit():
            # Mappable device memory spares a copy, but may be a window of 256 MiB that every process shares.
            self.is_direct, self.moves = self._inbox.size < self._limits.mappable_bytes // 256, self.moves + 1

    def take(self) -> Working:
        spaces = self.spaces
        try:
            device, inbox = spaces["device"].take(self._arena.size), self.take_inbox(self._inbox.size)
            return Working(device, inbox, spaces["outbox"].take(self._outbox.size))
        except OutOfMemory:
            for arena in (self._arena, self._inbox, self._outbox):
                arena.forget()
            raise

    def take_inbox(self, nbytes: int) -> Pages:
        if self.is_direct:
            try:
                return self.spaces["mapped"].take(nbytes)
            except OutOfMemory:
                self.is_direct = False
        return self.spaces["staging"].take(nbytes)

    def boxed(self, buffer: Buffer, memory: Working) -> Region:
        """Where the host finds an input or an output."""
        pages, arena = (memory.inbox, self._inbox) if buffer.role == "input" else (memory.outbox, self._outbox)
        return pages.part(arena.offsets[buffer], _nbytes(buffer))

    def region(self, buffer: Buffer, memory: Working) -> Region:
        """Where the shaders find one of the schedule's buffers, or a weight."""
        if buffer.constant is not None:
            return self._weights[buffer.constant.key][1]
        if buffer.role == "state":
            return self.state[buffer].region
        if (buffer.role == "input" and self.is_direct) or buffer in self.direct_outputs:
            return self.boxed(buffer, memory)
        return memory.device.part(self._arena.offsets[buffer], _nbytes(buffer))

    def scratch(self, kernel: Kernel, index: int, memory: Working) -> Region:
        return memory.device.part(self._arena.offsets[kernel, index], 0)

    def zeros(self, buffers: Sequence[Buffer]) -> dict[Buffer, Region]:
        regions = dict(zip(buffers, self.allocate([buffer.nbytes for buffer in buffers], Memory.DEVICE), strict=True))
        upload(self._device, [(region, _zeros(buffer)) for buffer, region in regions.items()])
        return regions

    def place_weights(self, buffers: Iterable[Buffer]) -> None:
        """Upload those that no other plan of the model has."""
        constants = {
            x.key: x for buffer in buffers if (x := buffer.constant) is not None and x.key not in self._weights
        }
        # Padding may make a weight larger than any tensor of the graph.
        largest = max((constant.nbytes for constant in constants.values()), default=0)
        if reason := too_large("a kernel's buffer", 0, largest, self._limits):
            raise Unsupported(reason)
        entries = {key: self._store.get((self._device, key), Resident) for key in constants}
        found = {key: entry.region for key, entry in entries.items() if entry.region is not None}
        missing = [constant for key, constant in constants.items() if key not in found]
        limit = min(self._limits.allocation_bytes, _WEIGHT_BLOCK_BYTES)
        kind = Memory.UNIFIED if self._limits.is_unified else Memory.DEVICE
        regions = allocate(self._device, [constant.nbytes for constant in missing], kind, limit)
        upload(self._device, list(zip(regions, map(_value, missing), strict=True)))
        for constant, region in zip(missing, regions, strict=True):
            entries[constant.key].region = found[constant.key] = region
        self._weights |= {key: (entries[key], region) for key, region in found.items()}

    def place_state(self, graph: Graph, name: Device) -> None:
        for key, buffer in self._scheduled.state.items():
            shape = graph.inputs[graph.state[key][0]].shape

            def make(buffer: Buffer = buffer, shape: tuple[int, ...] = shape) -> VulkanTensor:
                (region,) = self.allocate([buffer.nbytes], Memory.DEVICE)
                return VulkanTensor(name, self._device, region, shape, buffer.dtype)

            self.state[buffer] = self._store.get((self._device, key, shape, buffer.dtype), make)

    def release(self) -> None:
        """Working memory, weights and state go with their last user."""
        for holder in (self.spaces, self._weights, self.state):
            holder.clear()


def _is_written_directly(output: Buffer) -> bool:
    """No kernel reads an output or scatters into one. But part of a word takes atomics, which a bus may lack."""
    return output.dtype.itemsize >= 4 and _nbytes(output) <= _DIRECT_OUTPUT_BYTES


def _nbytes(buffer: Buffer) -> int:
    return int(now(buffer.size)) * buffer.dtype.itemsize


def _zeros(buffer: Buffer) -> Callable[[], Array]:
    return lambda: np.zeros(buffer.size, buffer.dtype)


def _value(constant: Constant) -> Callable[[], Array]:
    return lambda: constant.value
