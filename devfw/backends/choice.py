"""Which device a model gets: the order in which arguments, the environment, the config and the file have their say."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from devfw.backends.config import Config
from devfw.backends.names import Device
from devfw.backends.selection import AUTO, best, find, parse_request
from devfw.errors import DeviceError
from devfw.target import Target

DETECTED = "auto-detection"


@dataclass(frozen=True)
class Choice:
    """A target, and for people, what chose it."""

    target: Target
    chosen_by: str


def _find_for(origin: str, request: Any) -> Target:
    try:
        return find(request)
    except DeviceError as error:
        raise DeviceError(f"{origin}: {error}") from error


def from_config(config: Config) -> Target:
    return _find_for(f"{config.path}: device", config.device or AUTO)


def choose(request: Any, config: Config, annotated: Sequence[Device] = ()) -> Choice:
    """Apply the order of choice. `annotated` holds the accelerators that the program's file names and that exist."""
    if request is not None:
        target = find(request)
        return Choice(target, DETECTED if parse_request(request) == [AUTO] else "the device argument")
    if (current := Target.current()) is not None:
        return Choice(find(current), "the enclosing `with target` block")
    if variable := os.environ.get("DEVFW_DEVICE", "").strip():
        return Choice(_find_for("DEVFW_DEVICE", variable.split(",")), f"DEVFW_DEVICE={variable}")
    if config.device:
        return Choice(from_config(config), f"the config file {config.path}")
    if annotated:
        return Choice(find(annotated[0]), "the device annotation in the program")
    return Choice(best(), DETECTED)
