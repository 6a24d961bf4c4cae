"""What a backend makes of one kernel, for each range of sizes in which it holds."""

from collections.abc import Callable
from typing import Generic, TypeVar

from devfw import sizes

Made = TypeVar("Made")

_KEPT = 48  # A kernel that pins a size has a variant for each.


class Variants(Generic[Made]):
    """Choices of tile and alignment differ from kernel to kernel. Kept here, they bind no other kernel."""

    def __init__(self) -> None:
        self._known: list[tuple[sizes.Guards, Made]] = []

    def get(self, make: Callable[[], Made]) -> Made:
        """What `make` gave at sizes for which it would do the same now, or else what it gives."""
        known = self._known
        for position, (guards, made) in enumerate(known):
            if guards.hold():
                if position:
                    known.insert(0, known.pop(position))
                return made
        guards = sizes.Guards()
        with guards.recording():
            made = make()
        self._known = [(guards, made), *known[: _KEPT - 1]]
        return made
