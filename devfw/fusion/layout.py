"""Where the elements of a tensor lie in a buffer."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from devfw.ir import Node
from devfw.sizes import always, now, optional

Dim = tuple[int, int]  # (size, stride)


class Layout(NamedTuple):
    """A map from a flat row-major index to an element's offset.

    The index is split into digits by the sizes in `dims`, slowest first, and each digit moves by its stride. The map
    knows no shape, so a reshape costs nothing. Neighbouring dims are always merged where they can be, which makes
    equal maps compare equal.
    """

    offset: int
    dims: tuple[Dim, ...]

    @staticmethod
    def of(dims: Iterable[Dim], offset: int = 0) -> Layout:
        merged: list[Dim] = []
        for size, stride in dims:
            if size == 1:
                continue
            if merged and always(merged[-1][1], size * stride):
                size *= merged.pop()[0]
            merged.append((size, stride))
        return Layout(offset, tuple(merged))

    @staticmethod
    def contiguous(size: int) -> Layout:
        return Layout(0, ((size, 1),) if size != 1 else ())

    @staticmethod
    def dense(shape: Sequence[int], order: Sequence[int]) -> Layout:
        """`shape` without gaps, with its axes in memory in `order`, slowest first."""
        strides = dict(zip(order, row_major([shape[axis] for axis in order]), strict=True))
        return Layout.of((size, strides[axis]) for axis, size in enumerate(shape))

    @property
    def size(self) -> int:
        return math.prod(size for size, _ in self.dims)

    @property
    def is_contiguous(self) -> bool:
        """Whether index `i` is at offset `i`."""
        return always(self.offset, 0) and (not self.dims or (len(self.dims) == 1 and self.dims[0][1] == 1))

    def is_vector(self, width: int) -> bool:
        """Whether each aligned run of `width` indices is an aligned run in memory."""
        if not self.dims or self.dims[-1][1] != 1 or not always(self.dims[-1][0] % width, 0):
            return width == 1
        return always(self.offset % width, 0) and all(always(stride % width, 0) for _, stride in self.dims[:-1])

    def is_uniform(self, width: int) -> bool:
        """Whether each aligned run of `width` indices is one element, broadcast."""
        return not self.dims or (self.dims[-1][1] == 0 and always(self.dims[-1][0] % width, 0))

    @optional
    def split(self, shape: Sequence[int]) -> list[tuple[Dim, ...]] | None:
        """The dims of each axis of `shape`, or None if a dim straddles two axes unevenly."""
        left, axes = list(self.dims), []
        for wanted in reversed(shape):
            taken: list[Dim] = []
            while wanted > 1:
                size, stride = left.pop()
                if size % wanted == 0 and size > wanted:
                    left.append((size // wanted, stride * wanted))
                    size = wanted
                if wanted % size:
                    return None
                taken.insert(0, (size, stride))
                wanted //= size
            axes.append(tuple(taken))
        return axes[::-1]

    @optional
    def strides(self, shape: Sequence[int]) -> tuple[int, ...] | None:
        """One stride for each axis of `shape` (0 for an axis of size 1), or None if that cannot describe the map."""
        axes = self.split(shape)
        if axes is None or any(len(dims) > 1 for dims in axes):
            return None
        return tuple(dims[0][1] if dims else 0 for dims in axes)

    @optional
    def after(self, first: Layout) -> Layout | None:
        """The map that takes `first`'s offsets as its indices, or None if no layout can express it."""
        if self.is_contiguous:
            return first
        if first.is_contiguous and always(first.size, self.size):
            return self
        units = row_major([size for size, _ in self.dims])
        start = [first.offset // unit % size for unit, (size, _) in zip(units, self.dims, strict=True)]
        low, high, dims, pending = list(start), list(start), [], list(first.dims)
        while pending:
            count, step = pending.pop()
            if step == 0:
                dims.append((count, 0))
                continue
            digit = next(i for i, unit in enumerate(units) if unit <= abs(step))
            (size, stride), (move, rest) = self.dims[digit], divmod(step, units[digit])
            if rest:
                return None
            if (count - 1) * abs(move) >= size:  # The run spills into the next digit: take the part that fits.
                fits = size // abs(move)
                if size % move or fits < 2 or count % fits:
                    return None
                pending.append((count // fits, step * fits))
                count = fits
            (high if move > 0 else low)[digit] += (count - 1) * move
            dims.append((count, move * stride))
        if any(a < 0 or b >= size for a, b, (size, _) in zip(low, high, self.dims, strict=True)):
            return None  # A digit would carry.
        offset = self.offset + sum(at * stride for at, (_, stride) in zip(start, self.dims, strict=True))
        return Layout.of(reversed(dims), offset)

    def memory_order(self) -> Layout:
        """The renumbering of indices that walks this layout from its largest stride to its smallest."""
        units = row_major([size for size, _ in self.dims])
        order = sorted(range(len(units)), key=lambda i: -abs(now(self.dims[i][1])))
        return Layout.of((self.dims[i][0], units[i]) for i in order)

    @optional
    def inverse(self) -> Layout | None:
        """The map from offsets back to indices, if this one covers the offsets from 0 exactly once."""
        order = self.memory_order()
        walked = self.after(order)
        return order if walked is not None and walked.is_contiguous else None


def row_major(shape: Sequence[int]) -> list[int]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return strides


def broadcast(shape: Sequence[int], wider: Sequence[int]) -> Layout:
    """From an index of `wider` to the index of `shape` that is broadcast there."""
    padded = (1,) * (len(wider) - len(shape)) + tuple(shape)
    axes = zip(padded, row_major(padded), wider, strict=True)
    return Layout.of((size, stride if own > 1 else 0) for own, stride, size in axes)


def window(shape: Sequence[int], starts: Sequence[int], sizes: Sequence[int]) -> Layout:
    """From an index of a box inside `shape` to the index of `shape`."""
    strides = row_major(shape)
    return Layout.of(zip(sizes, strides, strict=True), sum(a * b for a, b in zip(starts, strides, strict=True)))


def of_view(node: Node) -> Layout:
    """From an index of a view to the index of its input."""
    shape = node.inputs[0].shape
    strides, offset = row_major(shape), 0
    if node.op == "reshape":
        return Layout.contiguous(node.size)
    if node.op == "expand":
        return broadcast(shape, node.shape)
    if node.op == "permute":
        strides = [strides[axis] for axis in node.attrs["axes"]]
    else:
        offset = node.attrs["start"] * strides[node.attrs["axis"]]
        strides[node.attrs["axis"]] *= node.attrs["step"]
    return Layout.of(zip(node.shape, strides, strict=True), offset)
