"""Dividing a kernel's work, and putting the parts in order."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from devfw import sizes

Item = TypeVar("Item")
Step = TypeVar("Step")


def ceil_div(count: int, unit: int) -> int:
    return sizes.apply(ceil_div, count, unit) if sizes.is_size(unit) else (count + (unit - 1)) // unit


def stages(levels: Iterable[Iterable[Item]], steps_of: Callable[[Item], Sequence[Step]]) -> list[list[Step]]:
    """Steps that may run at once, between barriers: the first of each kernel of a level, then the second, and so on."""
    return [
        [step for step in stage if step is not None]
        for level in levels
        for stage in itertools.zip_longest(*map(steps_of, level))
    ]
