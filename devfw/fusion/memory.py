"""Planning temporaries into one arena."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from devfw.fusion.kernel import Buffer


class Arena(NamedTuple):
    size: int
    offsets: dict[Buffer, int]


def plan_memory(levels: Sequence[Sequence[Buffer]], alignment: int, page: int = 1 << 62) -> Arena:
    """Byte offsets for the temporaries among the buffers that each level touches; a backend may add its own scratch.

    Lifetimes count in levels, not kernels, so reusing memory never needs a barrier of its own. No buffer
    crosses a multiple of `page`, for a device that must allocate the arena in pieces.
    """
    last = {buffer: index for index, level in enumerate(levels) for buffer in level if buffer.role == "temporary"}
    ending = defaultdict(list)
    for buffer, index in last.items():
        ending[index].append(buffer)
    offsets: dict[Buffer, int] = {}
    holes = _Holes(page)
    for index, level in enumerate(levels):
        for buffer in sorted(level, key=lambda buffer: -buffer.nbytes):
            if buffer in last and buffer not in offsets:
                offsets[buffer] = holes.take(_rounded(buffer.nbytes, alignment))
        for buffer in ending[index]:
            holes.give(offsets[buffer], _rounded(buffer.nbytes, alignment))
    return Arena(holes.end, offsets)


def _rounded(nbytes: int, alignment: int) -> int:
    return -(-max(nbytes, 1) // alignment) * alignment


class _Holes:
    """A best-fit allocator over a range that grows."""

    def __init__(self, page: int) -> None:
        self.end, self._page = 0, page
        self._free: list[tuple[int, int]] = []  # (start, stop), sorted

    def take(self, size: int) -> int:
        fitting = [hole for hole in self._free if hole[1] - hole[0] >= size]
        if fitting:
            start, stop = hole = min(fitting, key=lambda hole: hole[1] - hole[0])
            at = self._free.index(hole)
            self._free[at : at + 1] = [(start + size, stop)] if start + size < stop else []
            return start
        start = self._free.pop()[0] if self._free and self._free[-1][1] == self.end else self.end
        if (room := -start % self._page) and size > room:
            self._free.append((start, start + room))
            start += room
        self.end = start + size
        return start

    def give(self, start: int, size: int) -> None:
        stop, at = start + size, bisect.bisect(self._free, (start, 0))
        if at < len(self._free) and self._free[at][0] == stop and stop % self._page:
            stop = self._free.pop(at)[1]
        if at and self._free[at - 1][1] == start and start % self._page:
            at -= 1
            start = self._free.pop(at)[0]
        self._free.insert(at, (start, stop))
