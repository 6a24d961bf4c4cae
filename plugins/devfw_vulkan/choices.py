"""Choosing among a kernel's configurations: the measured winner if there is one, else the rule's favourite."""

from __future__ import annotations

import json
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeVar

import devfw.cache
from devfw_vulkan.capabilities import Capabilities

Config = TypeVar("Config", bound=tuple[int, ...])

# Compiling a pipeline costs hundreds of calls, so for a new input shape one that exists may be this much slower.
_TOLERATED = 1.3


class Habits:
    """The pipelines that a model's earlier plans have needed."""

    def __init__(self) -> None:
        self.known: set[Hashable] = set()


class Chooser:
    """`winners` maps a problem to a configuration. `asked` records each problem with its candidates, for the tuner."""

    def __init__(
        self, device: Capabilities, winners: Mapping[str, Sequence[int]], habits: Habits | None = None
    ) -> None:
        self.device, self._winners, self._habits = device, winners, habits or Habits()
        self._familiar = frozenset(self._habits.known)
        self.asked: list[tuple[str, Sequence[tuple[int, ...]]]] = []

    def later(self) -> Chooser:
        """One for other sizes, which knows the pipelines that this one has needed."""
        return Chooser(self.device, self._winners, self._habits)

    def choose(self, problem: object, candidates: Sequence[Config], favourite: Config | None = None) -> Config:
        """`candidates` come best first. A winner not among them, as after a Target is lowered, is passed over."""
        self.asked.append((key := repr(problem), candidates))
        winner = tuple(self._winners.get(key, ()))
        return candidates[candidates.index(winner)] if winner in candidates else favourite or candidates[0]

    def choose_by_cost(
        self, problem: object, costs: Mapping[Config, float], pipeline: Callable[[Config], Hashable]
    ) -> Config:
        """The same for estimated `costs`. `pipeline` names what must be compiled for a configuration."""
        limit = _TOLERATED * min(costs.values())
        familiar = (config for config, cost in costs.items() if cost <= limit and pipeline(config) in self._familiar)
        chosen = self.choose(problem, list(costs), next(familiar, None))
        self._habits.known.add(pipeline(chosen))
        return chosen


def read_winners(identity: str) -> dict[str, Sequence[int]]:
    """What the tuner has measured on the device and driver that `identity` names."""
    return dict(json.loads(devfw.cache.read("vulkan-tuning", identity) or b"{}"))


def add_winners(identity: str, winners: Mapping[str, Sequence[int]]) -> None:
    devfw.cache.write("vulkan-tuning", identity, json.dumps({**read_winners(identity), **winners}).encode())
