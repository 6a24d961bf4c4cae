"""Telling the user what does not run on the chosen device."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType

from devfw.backends.names import Device
from devfw.errors import FallbackWarning, Unsupported
from devfw.support.wording import printable

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SOURCES_SHOWN = 3


@dataclass(frozen=True)
class Fallback:
    """`op`, which came from `source` in the user's model, runs on `place` because of `reason`."""

    op: str
    source: str
    place: str
    reason: str


def summary(fallbacks: Iterable[Fallback], *, complete: bool = False) -> str:
    """One indented line for each distinct reason. Unless `complete`, it names only the first few sources."""
    groups: dict[tuple[str, str], list[Fallback]] = {}
    for fallback in fallbacks:
        groups.setdefault((fallback.place, fallback.reason), []).append(fallback)
    lines = []
    for (place, reason), members in groups.items():
        names = ", ".join(dict.fromkeys(member.op for member in members))
        sources = list(dict.fromkeys(member.source for member in members if member.source))
        if not complete and len(sources) > _SOURCES_SHOWN:
            sources[_SOURCES_SHOWN:] = [f"{len(sources) - _SOURCES_SHOWN} more"]
        origin = f" from {', '.join(sources)}" if sources else ""
        lines.append(f"  {names}{origin}{f' runs on {place}' if place else ''} [{reason}]")
    return printable("\n".join(lines))


def refusal(fallbacks: Iterable[Fallback], device: Device) -> Unsupported:
    return Unsupported(
        f"the model does not run wholly on {device}, and strict is set:\n{summary(fallbacks)}\n"
        "Turn strict off to let these ops fall back."
    )


def warn(message: str, category: type[Warning] = FallbackWarning) -> None:
    """Issue a warning that points at the caller's own line."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
