"""Moving data to and from device memory through a bounded staging buffer."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devfw.ir.dtypes import Array
from devfw.kit import parallel_map
from devfw_vulkan.driver.commands import COPY, HOST, SHADER, Commands, Stream, either
from devfw_vulkan.driver.device import LogicalDevice
from devfw_vulkan.driver.memory import Memory, Region, aligned, allocate

_STAGING_BYTES = 16 << 20
# One core copies at a fraction of the bus's speed. Each thread holds one array, which may be large.
_BYTES_A_THREAD, _MOST_THREADS = 256 << 20, 6
_FILLED_BY_A_THREAD = 4 << 20

Item = tuple[Region, Callable[[], Array]]
Items = Sequence[Item]


def _as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def fill(mapped: Array, given: Any) -> None:
    """`mapped[...] = given`, with as many threads as pay for their start."""
    if mapped.nbytes < 2 * _FILLED_BY_A_THREAD:
        mapped[...] = given
        return
    count = min(_MOST_THREADS, mapped.nbytes // _FILLED_BY_A_THREAD)
    pieces = (np.array_split(_as_bytes(array), count) for array in (mapped, given))
    parallel_map(lambda pair: np.copyto(*pair), zip(*pieces, strict=True))


class Courier:
    """Its staging buffer and its commands last, since making them takes far longer than a small transfer does."""

    def __init__(self, device: LogicalDevice) -> None:
        self._device, self._stream, self._lock = device, Stream(device), threading.Lock()
        self._commands = self._stream.commands().end()
        self._room: Region | None = None

    def _staging(self, total: int) -> Region:
        size = min(aligned(total), _STAGING_BYTES)
        if self._room is None or self._room.size < size:
            self._room = None
            (self._room,) = allocate(self._device, [size], Memory.HOST, _STAGING_BYTES)
        return self._room

    def _begin(self) -> Commands:
        self._commands.begin()
        return self._commands

    def upload(self, items: Items) -> None:
        """Fill each region with what its function gives. One array at a time is in host memory."""
        with self._lock:
            staging, used = self._staging(sum(region.size for region, _ in items)), 0
            copies: list[tuple[Region, Region]] = []
            for region, make in items:
                data, done = _as_bytes(make()), 0
                while done < data.size:
                    if used == staging.size:
                        self._send(staging, copies)
                        used, copies = 0, []
                    piece = staging.part(used, min(data.size - done, staging.size - used))
                    piece.bytes[:] = data[done : done + piece.size]
                    copies.append((piece, region.part(done, piece.size)))
                    done, used = done + piece.size, used + piece.size
            self._send(staging, copies)

    def _send(self, staging: Region, copies: Sequence[tuple[Region, Region]]) -> None:
        staging.allocation.flush()
        commands = self._begin()
        for source, destination in copies:
            commands.copy(source, destination)
        commands.barrier(COPY, either(SHADER, COPY))
        self._stream.run([commands.end()])

    def download(self, region: Region) -> Array:
        """The region's bytes, after all the work that has been submitted."""
        with self._lock:
            staging, data = self._staging(region.size), np.empty(region.size, np.uint8)
            for done in range(0, region.size, staging.size):
                piece, commands = staging.part(0, min(staging.size, region.size - done)), self._begin()
                commands.copy(region.part(done, piece.size), piece)
                commands.barrier(COPY, HOST)
                self._stream.run([commands.end()])
                staging.allocation.invalidate()
                data[done : done + piece.size] = piece.bytes
            return data

    def release(self) -> None:
        with self._lock:
            self._room = None

    def close(self) -> None:
        self.release()
        self._stream.close()


def upload(device: LogicalDevice, items: Items) -> None:
    """Mapped regions are written in place, so no submitted work may be using them."""
    count = min(_MOST_THREADS, 1 + sum(region.size for region, _ in items) // _BYTES_A_THREAD)
    shares, totals = [list[Item]() for _ in range(count)], [0] * count
    for item in items:
        least = totals.index(min(totals))
        shares[least].append(item)
        totals[least] += item[0].size
    parallel_map(functools.partial(_upload_in_turn, device), shares)
    for allocation in {region.allocation for region, _ in items if region.allocation.is_mapped}:
        allocation.flush()


def _upload_in_turn(device: LogicalDevice, items: Items) -> None:
    for region, make in items:
        if region.allocation.is_mapped:
            region.bytes[:] = _as_bytes(make())
    if staged := [(region, make) for region, make in items if not region.allocation.is_mapped]:
        with contextlib.closing(Courier(device)) as courier:
            courier.upload(staged)


def download(device: LogicalDevice, region: Region) -> Array:
    with contextlib.closing(Courier(device)) as courier:
        return courier.download(region)
