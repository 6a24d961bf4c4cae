"""Naming devices. Nothing here but `Device.exists` loads a plugin or opens a driver."""

from __future__ import annotations

import numbers
import re
import sys
from dataclasses import dataclass
from typing import Any

from devfw.errors import DeviceError
from devfw.support.wording import suggestion

TYPE_PATTERN = r"[a-z][a-z0-9_-]*"
_NAME = re.compile(rf"({TYPE_PATTERN})(?::([0-9]{{1,9}}))?", re.ASCII | re.IGNORECASE)
_OTHER_GPU_NAMES = frozenset({"gpu", "hip", "metal", "mps", "rocm", "xpu"})


@dataclass(frozen=True)
class Device:
    """One device of a backend. Index 0 is the backend's best. `devfw.device` makes one."""

    type: str
    index: int = 0

    @property
    def exists(self) -> bool:
        """Whether this machine has the device."""
        from devfw.backends import registry

        return self in (target.device for target in registry.available_targets(self.type))

    def __str__(self) -> str:
        return f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        return f"devfw.device({str(self)!r})"


def parse(name: Any, index: int | None = None) -> Device:
    """The device that `name` spells, whether or not a backend of its type is installed."""
    if isinstance(name, tuple) and len(name) == 2 and index is None:
        name, index = name
    torch = sys.modules.get("torch")
    if isinstance(name, Device) or (torch and isinstance(name, torch.device)):
        name = str(name)
    if not isinstance(name, str):
        raise DeviceError(f"{name!r} does not name a device. Give a string such as 'vulkan:0' or 'cpu'.")
    match = _NAME.fullmatch(name.strip())
    if match is None:
        raise DeviceError(f"{name!r} is not a device name. Write type or type:index, such as 'vulkan:0' or 'cpu'.")
    if index is None:
        return Device(match[1].lower(), int(match[2] or 0))
    if match[2] is not None:
        raise DeviceError(f"{name!r} has an index already, so it cannot also take {index!r}. Give one of the two.")
    if isinstance(index, bool) or not isinstance(index, numbers.Integral) or index < 0:
        raise DeviceError(f"the index of a {name!r} device must be a whole number from 0, not {index!r}.")
    return Device(match[1].lower(), int(index))


def device(name: Any, index: int | None = None) -> Device:
    """The device named by `"vulkan:0"`, `("vulkan", 0)`, `"vulkan"`, a Device or a `torch.device`. It may not exist."""
    from devfw.backends import registry

    parsed = parse(name, index)
    known = registry.names()
    if parsed.type in known:
        return parsed
    advice = suggestion(parsed.type, known)
    if parsed.type in _OTHER_GPU_NAMES:
        advice = f"Did you mean 'vulkan'? It reaches the GPUs of every vendor. Valid choices: {', '.join(known)}."
    raise DeviceError(f"there is no device type {parsed.type!r}. {advice}")
