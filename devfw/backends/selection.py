"""Ranking the devices of this machine, and finding the one that a request names."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from devfw.backends import names, registry
from devfw.backends.names import Device
from devfw.errors import DeviceError, Error
from devfw.target import Target

AUTO = "auto"
_GPUS = ("discrete", "integrated", "virtual")
_RANKING = (*_GPUS, "cpu", "software")


def is_software(target: Target) -> bool:
    """Whether the device is a GPU driver that runs on the CPU, far slower than the `cpu` backend."""
    return bool(target.attrs.get("device_type") == "software")


def ranked(targets: Iterable[Target]) -> list[Target]:
    """Best first. A device that does not state its type comes after all that do, and the reference comes last."""

    def rank(target: Target) -> tuple[bool, int, bool]:
        kind = target.attrs.get("device_type")
        place = _RANKING.index(kind) if kind in _RANKING else len(_RANKING)
        return kind not in _GPUS or registry.is_second_choice(target.kind), place, target.kind == "reference"

    return sorted(targets, key=rank)


def _targets_of(backends: Iterable[str]) -> list[Target]:
    return ranked(target for name in backends for target in registry.available_targets(name))


def _all_targets() -> list[Target]:
    return _targets_of(registry.names())


def devices() -> list[Device]:
    """The devices that exist here, best first."""
    return [target.device for target in _all_targets()]


def _missing(problem: str) -> DeviceError:
    return DeviceError(f"{problem.rstrip('.')}.\nDevices here: {', '.join(map(str, _all_targets())) or 'none'}.")


def best() -> Target:
    second_choices = list(filter(registry.is_second_choice, registry.names()))
    targets = _targets_of(name for name in registry.names() if name not in second_choices)
    if not any(target.attrs.get("device_type") in _GPUS for target in targets):
        targets = ranked([*targets, *_targets_of(second_choices)])
    for target in targets:
        if not is_software(target):
            return target
    raise _missing("no device can be chosen automatically. Run `devfw doctor` to see why")


def _detect(device: Device) -> Target:
    try:
        targets = registry.backend(device.type).targets()
    except Error as error:
        raise DeviceError(f"{device} is not available: {error}") from error
    if device.index >= len(targets):
        raise DeviceError(f"{device} does not exist: the last {device.type} device is {targets[-1].device}")
    return targets[device.index]


def _completed(wanted: Target) -> Target:
    """`wanted`, with the attributes that it leaves out. It may come from another machine, and so claim too much."""
    real = _detect(wanted.device)
    if claimed := [name for name, value in wanted.attrs.items() if value is True and real.attrs.get(name) is False]:
        raise DeviceError(f"the target asks for {', '.join(claimed)}, which {real} lacks")
    return Target(real.device, {**real.attrs, **wanted.attrs})


def parse_request(request: Any) -> list[Any]:
    """The alternatives in a request, each of them AUTO, a Device or a Target. No driver is opened."""
    is_pair = isinstance(request, tuple) and len(request) == 2 and isinstance(request[1], int)
    if isinstance(request, list | tuple) and not is_pair:
        if not request:
            raise DeviceError("the list of devices is empty. Name at least one, or 'auto'.")
        return [entry for item in request for entry in parse_request(item)]
    if isinstance(request, str) and request.strip().lower() == AUTO:
        return [AUTO]
    return [request if isinstance(request, Target) else names.device(request)]


def find(request: Any) -> Target:
    """The target for a device, a Target, "auto", or the first of a list that exists and is no software driver."""
    software: list[Target] = []
    problems = []
    for entry in parse_request(request):
        try:
            target = best() if entry == AUTO else _completed(entry) if isinstance(entry, Target) else _detect(entry)
        except DeviceError as error:
            if entry == AUTO and not software:
                raise
            problems.append(str(error))
            continue
        if not is_software(target):
            return target
        software.append(target)
    if software:
        return software[0]
    raise _missing("\n".join(problems))
