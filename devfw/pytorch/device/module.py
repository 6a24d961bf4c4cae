"""`torch.vulkan`, or whatever the backend is called. The names are those of `torch.cuda`."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import Any

import torch

from devfw.backends import registry
from devfw.pytorch.device import draws
from devfw.pytorch.device.queue import Queue
from devfw.pytorch.device.storage import queue_of, queues


class DeviceModule:
    """A `device` is an index, a name, a `torch.device`, or None for the one that was opened first."""

    _initialized = True  # Or else `checkpoint` would not put back the state of the generator.

    def __init__(self, kind: str) -> None:
        self._kind, self._process = kind, os.getpid()
        self._targets = registry.available_targets(kind)

    def _queue(self, device: Any) -> Queue:
        return queue_of(
            torch.device(self._kind, device) if isinstance(device, int) else torch.device(device or self._kind)
        )

    def is_available(self) -> bool:
        return True

    is_initialized = is_bf16_supported = is_available

    def _is_in_bad_fork(self) -> bool:
        return os.getpid() != self._process

    def device_count(self) -> int:
        return len(self._targets)

    def current_device(self) -> int:
        return int(self._queue(None).device.index)

    def set_device(self, device: Any) -> None:
        """Choose what a name without an index means."""
        chosen = self._queue(device)
        others = {index: queues.pop(index) for index, queue in list(queues.items()) if queue is not chosen}
        queues.update(others)

    @contextlib.contextmanager
    def device(self, device: Any) -> Iterator[None]:
        before = self.current_device()
        self.set_device(device)
        try:
            yield
        finally:
            self.set_device(before)

    def get_device_name(self, device: Any = None) -> str:
        target = self._queue(device).site.target
        return str(target.attrs.get("name", target.device))

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device: Any = None) -> None:
        self._queue(device).synchronize()

    def empty_cache(self) -> None:
        for queue in queues.values():
            queue.measure(release=True)

    def memory_stats(self, device: Any = None) -> dict[str, int]:
        queue = self._queue(device)
        allocated, reserved = queue.measure()
        return {
            "allocated_bytes.all.current": allocated,
            "allocated_bytes.all.peak": queue.most_allocated,
            "reserved_bytes.all.current": reserved,
            "reserved_bytes.all.peak": queue.most_reserved,
        }

    def memory_allocated(self, device: Any = None) -> int:
        return self.memory_stats(device)["allocated_bytes.all.current"]

    def max_memory_allocated(self, device: Any = None) -> int:
        return self.memory_stats(device)["allocated_bytes.all.peak"]

    def memory_reserved(self, device: Any = None) -> int:
        return self.memory_stats(device)["reserved_bytes.all.current"]

    def max_memory_reserved(self, device: Any = None) -> int:
        return self.memory_stats(device)["reserved_bytes.all.peak"]

    def reset_peak_memory_stats(self, device: Any = None) -> None:
        queue = self._queue(device)
        queue.most_allocated, queue.most_reserved = queue.measure()

    def manual_seed(self, seed: int) -> None:
        draws.state.reset(int(seed))

    manual_seed_all = manual_seed

    def seed(self) -> None:
        self.manual_seed(secrets.randbits(64))

    def initial_seed(self) -> int:
        return draws.state.seed

    def get_rng_state(self, device: Any = None) -> torch.Tensor:
        return draws.state.to_tensor()

    def set_rng_state(self, state: torch.Tensor, device: Any = None) -> None:
        draws.state.from_tensor(state)
