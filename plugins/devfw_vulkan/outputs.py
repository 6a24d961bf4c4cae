"""Host memory that the device copies a large output into, and that the caller then gets with no further copy.

The memory is numpy's own, and the driver only borrows it. So an output outlives its model and its device, and a forked
child has it too.
"""

from __future__ import annotations

import os
import weakref
from typing import NamedTuple

import numpy as np

from devfw import BackendError, OutOfMemory, Store
from devfw.ir.dtypes import Array
from devfw.kit import ceil_div
from devfw_vulkan.driver.device import LogicalDevice
from devfw_vulkan.driver.memory import Allocation, Memory, Region

LEAST_BYTES = 1 << 20  # Copying less takes hardly longer than the submit that this needs.
_BLOCKS_AN_OUTPUT = 3  # For the call, for the result of the one before, and for one that another thread still works on.
_MOST_BYTES = 1 << 30  # The system cannot page these out.
_MISSES_A_BLOCK = 16  # Lending memory to the driver takes longer than a copy, so it is rare while no block comes back.

_forks = 0


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


class _Block(NamedTuple):
    allocation: Allocation
    user: weakref.ref[Array]  # The base of every view of the output.


class Outputs:
    """An entry of the store."""

    def __init__(self, device: LogicalDevice) -> None:
        self._device, self._alignment = device, device.physical.import_alignment
        self._blocks: list[_Block] = []  # The one that was lent last is last.
        self._forks, self._most_blocks, self._misses = _forks, 0, 0

    @staticmethod
    def of(device: LogicalDevice, store: Store) -> Outputs:
        return store.get((device, Outputs), lambda: Outputs(device))

    def lend(self, like: Array, count: int) -> tuple[Region, Array] | None:
        """Room for one of a call's `count` large outputs, and the array that it then is. None if there is no room."""
        if self._forks != _forks:  # After a fork, a write may copy a page away from the driver.
            self._forks, self._blocks = _forks, []
        self._most_blocks = max(self._most_blocks, _BLOCKS_AN_OUTPUT * count)
        allocation = self._unused(like.nbytes) or self._new(like.nbytes)
        if allocation is None:
            return None
        base = np.frombuffer(allocation.bytes.data, np.uint8, like.nbytes)
        self._blocks.append(_Block(allocation, weakref.ref(base)))
        return Region(allocation, 0, like.nbytes), base.view(like.dtype).reshape(like.shape)

    def _unused(self, nbytes: int) -> Allocation | None:
        for at, (allocation, user) in enumerate(self._blocks):
            if user() is None and nbytes <= allocation.bytes.size <= 2 * nbytes:
                return self._blocks.pop(at).allocation
        return None

    def _has_room(self, size: int) -> bool:
        held = sum(block.allocation.bytes.size for block in self._blocks)
        return len(self._blocks) < self._most_blocks and held + size <= _MOST_BYTES

    def _new(self, nbytes: int) -> Allocation | None:
        if not self._alignment or (size := ceil_div(nbytes, self._alignment) * self._alignment) > _MOST_BYTES:
            return None
        if not self._has_room(size):
            self._misses += 1
            if self._misses % _MISSES_A_BLOCK == 0:
                del self._blocks[0]  # Whoever has its output keeps that, as an ordinary array.
            if not self._has_room(size):
                return None
        room = np.empty(size + self._alignment, np.uint8)
        start = -room.ctypes.data % self._alignment
        try:
            return Allocation(self._device, size, Memory.IMPORTED, room[start : start + size])
        except (BackendError, OutOfMemory):
            self._alignment = 0
            return None
