"""What this machine offers: cores that the process may use, caches, and a name."""

import ctypes
import math
import os
import platform
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from devfw import ConfigError, Target
from devfw_cpu import Options, dots, isa
from devfw_cpu.dots import Dot
from devfw_cpu.isa import Isa

_CPUS = Path("/sys/devices/system/cpu")
_RELATION_PROCESSOR_CORE = 0
_USUAL_CACHES = {"l1_bytes": 32 << 10, "l2_bytes": 512 << 10, "l3_bytes": 8 << 20}


@dataclass(frozen=True)
class Machine:
    """All that the choice of kernels depends on, besides the graph."""

    isa: Isa
    threads: int
    l1_bytes: int
    l2_bytes: int
    winograd: bool
    strassen: bool
    dot: Dot
    integers: bool = True

    @staticmethod
    def of(target: Target, options: Options) -> "Machine":
        attrs: dict[str, Any] = {**_hardware(), **target.attrs}
        if attrs["isa"] not in isa.runnable():
            choices = ", ".join(isa.runnable())
            raise ConfigError(f"this CPU cannot run the target's isa {attrs['isa']!r}. It can run: {choices}.")
        if attrs["dot_product"] not in dots.NAMES:
            raise ConfigError(
                f"there is no dot_product {attrs['dot_product']!r}. Choose from: {', '.join(dots.NAMES)}."
            )
        l1_bytes, l2_bytes = (max(attrs[name], 4096) for name in ("l1_bytes", "l2_bytes"))
        threads = options.threads or max(attrs.get("cores") or usable_cores(), 1)
        path = isa.runnable()[attrs["isa"]]
        dot = dots.best(path, attrs["dot_product"])
        return Machine(path, threads, l1_bytes, l2_bytes, options.winograd, options.strassen, dot, options.integers)


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (OSError, ValueError):
        return ""


def quotas(membership: str, root: Path) -> Iterator[float]:
    """The CPU quotas, in cores, of the control groups that /proc/self/cgroup lists, and of their parents."""
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        for part in (relative, *relative.parents):
            folder = root / controllers / part
            version_1 = [_read(folder / f"cpu.cfs_{name}_us") for name in ("quota", "period")]
            allowed, period = _read(folder / "cpu.max").split() or version_1
            if allowed.isdigit() and period.isdigit():
                yield int(allowed) / int(period)


def _count_records(records: bytes) -> int:
    """How many entries Windows gave for its processors. Each starts with its kind and its length."""
    count = offset = 0
    while offset < len(records):
        offset += struct.unpack_from("<II", records, offset)[1]
        count += 1
    return count


def _reported_cores() -> int:
    """The machine's physical cores by Windows or macOS, or else 0."""
    if sys.platform == "win32":
        query, length = ctypes.WinDLL("kernel32").GetLogicalProcessorInformationEx, ctypes.c_uint32()
        query(_RELATION_PROCESSOR_CORE, None, ctypes.byref(length))
        records = ctypes.create_string_buffer(length.value)
        return _count_records(records.raw) if query(_RELATION_PROCESSOR_CORE, records, ctypes.byref(length)) else 0
    if sys.platform == "darwin":
        cores, size = ctypes.c_int32(), ctypes.c_size_t(4)
        query = ctypes.CDLL(None).sysctlbyname
        query(b"hw.physicalcpu", ctypes.byref(cores), ctypes.byref(size), None, ctypes.c_size_t(0))
        return cores.value
    return 0


def usable_cores() -> int:
    """The physical cores within the process's affinity and its container's quota.

    A core's second hardware thread shares its vector units, which the first keeps busy.
    """
    if sys.platform != "linux":
        return _reported_cores() or os.cpu_count() or 1
    cores = {_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in os.sched_getaffinity(0)}
    limits = map(math.ceil, quotas(_read(Path("/proc/self/cgroup")), Path("/sys/fs/cgroup")))
    return max(1, min([len(cores), *limits]))


def _caches() -> dict[str, int]:
    sizes = dict(_USUAL_CACHES)
    for folder in _CPUS.glob("cpu0/cache/index*"):
        name, kibibytes = f"l{_read(folder / 'level')}_bytes", _read(folder / "size").removesuffix("K")
        if name in sizes and kibibytes.isdigit() and _read(folder / "type") != "Instruction":
            sizes[name] = int(kibibytes) << 10
    return sizes


def _name() -> str:
    try:
        with open("/proc/cpuinfo") as lines:
            return next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    except (OSError, StopIteration):  # Only Linux on x86 names the model there.
        family: str = llvm.get_host_cpu_name()
        return family if family not in ("", "generic") else platform.machine() or "CPU"


@cache
def _hardware() -> dict[str, object]:
    path = next(iter(isa.runnable().values()))
    code = {"isa": path.name, "dot_product": dots.runnable(path)[0].name}
    return {"name": _name(), "device_type": "cpu", **code, **_caches()}


def describe() -> Target:
    return Target("cpu:0", {**_hardware(), "cores": usable_cores()})
