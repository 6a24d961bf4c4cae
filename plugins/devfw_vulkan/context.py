"""The devices of this process, each opened at its first use."""

from __future__ import annotations

import functools
import os
import threading
from dataclasses import replace

from devfw import DeviceError, Target
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.driver.device import LogicalDevice
from devfw_vulkan.driver.instance import Instance
from devfw_vulkan.driver.physical import PhysicalDevice, physical_devices
from devfw_vulkan.driver.pipelines import Pipelines
from devfw_vulkan.options import Options

_lock = threading.RLock()
_open: dict[int, Context] = {}
_inherited = False


def _after_fork() -> None:
    global _inherited, _lock
    _inherited, _lock = _found.cache_info().currsize > 0, threading.RLock()


@functools.cache
def _found() -> list[PhysicalDevice]:
    return physical_devices(Instance())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def refuse_if_forked() -> None:
    if _inherited:
        raise DeviceError(
            "Vulkan was opened before this process was forked, and a driver does not survive that. "
            'Start workers with multiprocessing.get_context("spawn").'
        )


def devices() -> list[PhysicalDevice]:
    refuse_if_forked()
    with _lock:
        return _found()


def physical(target: Target) -> PhysicalDevice:
    if target.device.index >= len(found := devices()):
        raise DeviceError(f"{target.device} does not exist: this machine has {len(found)} Vulkan device(s)")
    return found[target.device.index]


@functools.lru_cache(maxsize=64)
def capabilities(target: Target, options: Options) -> Capabilities:
    limits = Capabilities.of(physical(target).attrs, target.attrs, cooperative=options.cooperative_matrix)
    return replace(limits, float_atomics=False) if options.deterministic else limits


class Context:
    """What all the models on one device share."""

    def __init__(self, device: PhysicalDevice) -> None:
        self.device = LogicalDevice(device)
        self.pipelines = Pipelines(self.device)
        # What is measured or checked on a device holds until its driver changes.
        self.identity = " ".join(str(device.attrs[key]) for key in ("name", "uuid", "driver_info", "driver_version"))
        self.sound_matrices: dict[str, bool] = {}

    @staticmethod
    def of(target: Target) -> Context:
        """A lost device is opened afresh."""
        device, index = physical(target), target.device.index
        with _lock:
            if index not in _open or _open[index].device.lost:
                _open[index] = Context(device)
            return _open[index]
