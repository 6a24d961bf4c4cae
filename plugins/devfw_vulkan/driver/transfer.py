"""Moving bulk data to and from device memory through a bounded staging buffer."""

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from devfw.ir.dtypes import Array
from devfw_vulkan.driver.commands import COPY, HOST, Stream
from devfw_vulkan.driver.device import LogicalDevice
from devfw_vulkan.driver.memory import Memory, Region, aligned, allocate

_STAGING_BYTES = 16 << 20


def _staging(device: LogicalDevice, total: int) -> Region:
    (region,) = allocate(device, [min(aligned(total), _STAGING_BYTES)], Memory.HOST, _STAGING_BYTES)
    return region


def upload(device: LogicalDevice, items: Sequence[tuple[Region, Callable[[], Array]]]) -> None:
    """Fill each region with what its function gives. One array at a time is in host memory."""
    if not items:
        return
    staging, used = _staging(device, sum(region.size for region, _ in items)), 0
    with contextlib.closing(Stream(device)) as stream:
        commands = stream.commands()

        def send() -> None:
            staging.allocation.flush()
            stream.run([commands.end()])
            commands.begin()

        for region, make in items:
            data, done = np.ascontiguousarray(make()).reshape(-1).view(np.uint8), 0
            while done < data.size:
                if used == staging.size:
                    send()
                    used = 0
                piece = staging.part(used, min(data.size - done, staging.size - used))
                piece.bytes[:] = data[done : done + piece.size]
                commands.copy(piece, region.part(done, piece.size))
                done, used = done + piece.size, used + piece.size
        send()
    staging.allocation.free()


def download(device: LogicalDevice, region: Region) -> Array:
    """The region's bytes."""
    staging, data = _staging(device, region.size), np.empty(region.size, np.uint8)
    with contextlib.closing(Stream(device)) as stream:
        for done in range(0, region.size, staging.size):
            piece = staging.part(0, min(staging.size, region.size - done))
            commands = stream.commands()
            commands.copy(region.part(done, piece.size), piece)
            commands.barrier(COPY, HOST)
            stream.run([commands.end()])
            staging.allocation.invalidate()
            data[done : done + piece.size] = piece.bytes
    staging.allocation.free()
    return data
