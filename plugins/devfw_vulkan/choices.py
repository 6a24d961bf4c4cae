"""Choosing among a kernel's configurations: the measured winner if there is one, else the rule's favourite."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import TypeVar

import devfw.cache
from devfw_vulkan.capabilities import Capabilities

Config = TypeVar("Config", bound=tuple[int, ...])


class Chooser:
    """`winners` maps a problem to a configuration. `asked` records each problem with its candidates, for the tuner."""

    def __init__(self, device: Capabilities, winners: Mapping[str, Sequence[int]]) -> None:
        self.device, self._winners = device, winners
        self.asked: list[tuple[str, Sequence[tuple[int, ...]]]] = []

    def choose(self, problem: object, candidates: Sequence[Config]) -> Config:
        """`candidates` come best first. A winner that is not among them, as after a Target is lowered, is passed over."""
        self.asked.append((key := repr(problem), candidates))
        winner = tuple(self._winners.get(key, ()))
        return candidates[candidates.index(winner) if winner and winner in candidates else 0]


def read_winners(identity: str) -> dict[str, Sequence[int]]:
    """What the tuner has measured on the device and driver that `identity` names."""
    return dict(json.loads(devfw.cache.read("vulkan-tuning", identity) or b"{}"))


def add_winners(identity: str, winners: Mapping[str, Sequence[int]]) -> None:
    devfw.cache.write("vulkan-tuning", identity, json.dumps({**read_winners(identity), **winners}).encode())
