"""The one table that lowers a Program's calls to the IR, whichever frontend made them."""

from collections.abc import Callable
from typing import Any, TypeVar

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

# Saved programs name these entries, so an entry keeps its name and its arguments for good.
TABLE: dict[str, Callable[..., Any]] = {}
# The entries that draw random numbers. Each takes the keyword `key`: an int32[4] node, with a 64-bit seed and the
# 64-bit number of the draw.
RANDOM: set[str] = set()


def lowers(*names: str) -> Callable[[Lowering], Lowering]:
    """Enter a function as the meaning of these calls.

    It receives the call's arguments by position: nodes for tensors, and Python values for the rest, sizes included. It
    returns a node or a number, or a sequence of them.
    """

    def enter(function: Lowering) -> Lowering:
        for name in names:
            if TABLE.setdefault(name, function) is not function:
                raise ValueError(f"{name} is lowered twice")
        return function

    return enter
