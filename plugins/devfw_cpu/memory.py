"""Aligned host memory, on huge pages where that pays."""

import math
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from devfw.ir.dtypes import UINT8, Array, DType
from devfw.kit import ceil_div

CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_SLAB_BYTES = 32 << 20

Empty = Callable[[tuple[int, ...], DType], Array]


def round_up(count: int, unit: int) -> int:
    return ceil_div(count, unit) * unit


def spread(count: int) -> int:
    """A stride for `count` floats that is an odd number of cache lines, so that rows fall in different cache sets."""
    line = CACHE_LINE // 4
    return (ceil_div(count, line) | 1) * line


def address_of(array: Array) -> int:
    return array.ctypes.data


def allocate(nbytes: int) -> Array:
    """Uninitialised bytes. numpy asks Linux for huge pages for any block of 4 MiB, which spares TLB misses."""
    alignment = _HUGE_PAGE if nbytes >= _HUGE_PAGE // 2 else CACHE_LINE
    block = np.empty(round_up(nbytes, alignment) + alignment, UINT8)
    start = -address_of(block) % alignment
    return block[start : start + nbytes]


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> Array:
    return allocate(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)


class Slabs:
    """Room for a model's weights, side by side, so that small ones share huge pages too."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._taken = 0
        self._room = np.empty(0, UINT8)

    def _take(self, nbytes: int) -> Array:
        with self._lock:
            self._taken += nbytes
            if nbytes > len(self._room):
                self._room = allocate(max(nbytes, min(self._taken, _SLAB_BYTES)))
            taken, self._room = self._room[:nbytes], self._room[nbytes:]
        return taken

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        return self._take(round_up(nbytes, CACHE_LINE))[:nbytes].view(dtype).reshape(shape)


class Block(NamedTuple):
    array: Array
    address: int


class Workspace:
    """The working memory of all a model's plans, which never run at once. It is an entry of the store."""

    def __init__(self) -> None:
        self._block = Block(np.empty(0, UINT8), 0)

    def take(self, nbytes: int) -> Block:
        """A block of at least that size. A smaller one goes when no call is using it."""
        block = self._block
        if len(block.array) < nbytes:
            array = allocate(nbytes)
            block = self._block = Block(array, address_of(array))
        return block
