"""Finding backends. Each is imported when it is first needed, and one that is broken does not disturb the rest."""

from __future__ import annotations

import functools
import logging
import os
import re
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from devfw.backends.bound import Backend
from devfw.backends.names import TYPE_PATTERN
from devfw.errors import BackendError, DeviceError, Error
from devfw.support.wording import cause
from devfw.target import Target

_log = logging.getLogger(__name__)
_lock = threading.RLock()  # Reentrant: a plugin may use devfw while it is imported.


@dataclass
class _Entry:
    name: str
    origin: str
    load: Callable[[], object]
    backend: Backend | None = None
    fault: str = ""


@dataclass(frozen=True)
class Status:
    """What became of one plugin. `reason` explains any state but "available"."""

    name: str
    origin: str
    state: Literal["available", "unavailable", "disabled", "broken"]
    reason: str = ""
    targets: tuple[Target, ...] = ()


@functools.cache
def _installed() -> list[_Entry]:
    from importlib import metadata  # It is a tenth of the time that importing devfw would take.

    def package(point: metadata.EntryPoint) -> str:
        return (point.dist and point.dist.name) or point.value

    entries: list[_Entry] = []
    # devfw's own come first, so that no other package can take their names, unless they give way.
    for point in sorted(metadata.entry_points(group="devfw"), key=lambda p: (package(p) != "devfw", package(p))):
        name = point.name.lower()
        entries = [entry for entry in entries if entry.name != name or not _gives_way(entry)]
        entries.append(_Entry(name, package(point), point.load, fault=_fault_of_name(name, entries)))
    return entries


_registered: dict[str, _Entry] = {}


def _entries() -> list[_Entry]:
    with _lock:
        return [*(entry for entry in _installed() if entry.name not in _registered), *_registered.values()]


def _gives_way(entry: _Entry) -> bool:
    """A built-in second choice leaves its name to any other plugin, which may have had it first."""
    return entry.origin == "devfw" and _bind(entry.name, entry.load()).is_second_choice


def _fault_of_name(name: str, earlier: list[_Entry]) -> str:
    if not re.fullmatch(TYPE_PATTERN, name) or name == "auto":
        return f"{name!r} cannot name a device. Use a letter, then letters, digits, '_' or '-', and not 'auto'."
    owner = next((entry for entry in earlier if entry.name == name and not _gives_way(entry)), None)
    return f"it is a duplicate: the name {name!r} is already taken by {owner.origin}" if owner else ""


def is_enabled(name: str) -> bool:
    """Whether `DEVFW_PLUGINS` lets the plugin load."""
    allowed = os.environ.get("DEVFW_PLUGINS", "").lower().replace(",", " ").split()
    return not allowed or name in allowed or name in _registered


def _bind(name: str, plugin: object) -> Backend:
    return Backend(name, plugin() if isinstance(plugin, type) else plugin)


def _load(entry: _Entry) -> Backend:
    if not is_enabled(entry.name):
        raise DeviceError(f"the plugin {entry.name} is not among those that DEVFW_PLUGINS lets load")
    with _lock:
        if entry.backend is None and not entry.fault:
            try:
                entry.backend = _bind(entry.name, entry.load())
            except (Exception, SystemExit) as error:
                entry.fault = str(error) if isinstance(error, Error) else f"it failed to load: {cause(error)}"
                _log.info("the plugin %s is broken", entry.name, exc_info=True)
    if entry.backend is None:
        raise BackendError(f"the plugin {entry.name} of {entry.origin} is broken: {entry.fault}")
    return entry.backend


def names() -> list[str]:
    """Every device type, working or not. No plugin is imported."""
    return list(dict.fromkeys(entry.name for entry in _entries()))


def backend(name: str) -> Backend:
    """The backend for a device type. Raises a `devfw.Error` if it is unknown, disabled or broken."""
    for entry in _entries():
        if entry.name == name:
            return _load(entry)
    raise DeviceError(f"no backend named {name!r} is installed")


def is_second_choice(name: str) -> bool:
    """Whether the backend's GPUs are wanted only where no other backend has one."""
    try:
        return backend(name).is_second_choice
    except Error:
        return False


def available_targets(name: str) -> list[Target]:
    """The devices of one type: none, if anything is wrong with its backend."""
    try:
        return backend(name).targets()
    except Error as error:
        _log.info("there is no %s device: %s", name, error)
        return []


def survey() -> list[Status]:
    """Load every plugin, and ask it for its devices."""
    return [_status(entry) for entry in _entries()]


def _status(entry: _Entry) -> Status:
    try:
        return Status(entry.name, entry.origin, "available", targets=tuple(_load(entry).targets()))
    except BackendError as error:
        return Status(entry.name, entry.origin, "broken", entry.fault or str(error))
    except Error as error:
        return Status(entry.name, entry.origin, "unavailable" if is_enabled(entry.name) else "disabled", str(error))


def register_backend(name: str, plugin: object, *, replace: bool = False) -> None:
    """Add a backend without installing it. `plugin` is a module, class or object with `@devfw.hookimpl` functions.

    With `replace`, it may take the place of one that was added in this way, as when a notebook's cell runs again.
    """
    name = str(name).strip().lower()
    with _lock:
        try:
            if fault := _fault_of_name(name, _installed() if replace else _entries()):
                raise BackendError(fault)
            _registered[name] = _Entry(name, "register_backend", lambda: plugin, _bind(name, plugin))
        except BackendError as error:
            raise BackendError(f"cannot register the backend {name!r}: {error}") from error


def unregister_backend(name: str) -> None:
    """Undo `register_backend`. Models that use the backend go on working."""
    with _lock:
        del _registered[name]
