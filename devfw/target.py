"""A device and what it can do, as plain data."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from devfw.backends.names import Device, parse
from devfw.errors import ConfigError
from devfw.support.wording import suggestion

_entered: ContextVar[tuple[Target, ...]] = ContextVar("devfw_targets", default=())


class _Attributes(dict[str, Any]):
    """A dict that cannot be changed. Unlike a mapping proxy, it pickles and `json` takes it."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a Target does not change: use target.replace(name=value)")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Attributes, (dict(self),)


def _frozen(value: object) -> Any:
    """`value` in the one form that comes back unchanged from JSON."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Mapping):
        return _Attributes({str(key): _frozen(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return tuple(map(_frozen, value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise ConfigError(f"a target's attributes are numbers, strings, lists and dicts, and {value!r} is none of these")


@dataclass(frozen=True, init=False)
class Target:
    """Backends choose kernels from `attrs`, so a copy with an attribute lowered takes a slower, safer path.

    The core reads two attributes. `name` is shown to people. `device_type` ranks devices, and is one of "discrete",
    "integrated", "virtual", "cpu" and "software".
    """

    device: Device
    attrs: Mapping[str, Any]

    def __init__(self, device: Device | str, attrs: Mapping[str, Any] | None = None) -> None:
        object.__setattr__(self, "device", parse(device))
        object.__setattr__(self, "attrs", _frozen(dict(attrs or {})))

    @property
    def kind(self) -> str:
        """The backend's name."""
        return self.device.type

    @staticmethod
    def auto_detect() -> Target:
        """The best device here: a discrete, integrated or virtual GPU, else the CPU. Never a software driver."""
        from devfw.backends import selection

        return selection.best()

    @staticmethod
    def from_device(device: Any) -> Target:
        """What this machine's `device` can do. Raises `DeviceError` with the cause if it has none such."""
        from devfw.backends import selection

        return selection.find(device)

    @staticmethod
    def from_file(path: str | os.PathLike[str]) -> Target:
        """The device that a config file chooses."""
        from devfw.backends import choice, config

        return choice.from_config(config.read(path))

    @staticmethod
    def from_json(text: str | bytes) -> Target:
        """The inverse of `to_json`. The device need not exist here."""
        try:
            fields = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (RecursionError, TypeError, ValueError) as error:
            raise ConfigError(f"a target's JSON cannot be read: {error}") from error
        if not isinstance(fields, dict) or "device" not in fields or not isinstance(fields.get("attrs", {}), dict):
            raise ConfigError('a target\'s JSON must look like {"device": "cpu:0", "attrs": {...}}')
        return Target(fields["device"], fields.get("attrs"))

    def to_json(self) -> str:
        return json.dumps({"kind": self.kind, "device": str(self.device), "attrs": self.attrs})

    def replace(self, **attrs: Any) -> Target:
        """A copy with these attributes changed."""
        for name, value in attrs.items():
            if name not in self.attrs:
                raise ConfigError(f"{self.device} has no attribute {name!r}. {suggestion(name, self.attrs)}")
            old, new = self.attrs[name], _frozen(value)
            if old is not None and type(new) is not type(old) and (type(old), type(new)) != (float, int):
                raise ConfigError(f"the attribute {name} of {self.device} takes a value like {old!r}, not {value!r}")
        return Target(self.device, {**self.attrs, **attrs})

    @staticmethod
    def current() -> Target | None:
        """The target of the innermost `with` block of this thread or task, if there is one."""
        entered = _entered.get()
        return entered[-1] if entered else None

    def __enter__(self) -> Target:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __str__(self) -> str:
        return f"{self.device} ({self.attrs['name']})" if self.attrs.get("name") else str(self.device)
