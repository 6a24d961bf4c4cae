"""Joining tensors, and padding them."""

from collections.abc import Iterator, Sequence

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import Array
from devfw.ir.node import Scalar
from devfw.lowering.aten.common import Ints, aten, positions, require
from devfw.lowering.aten.promotion import result_type
from devfw.lowering.aten.views import take_by, unsqueeze


@aten("cat", "concat", "concatenate")
def cat(parts: Sequence[Node], dim: int = 0) -> Node:
    dtype = result_type(*parts)
    # torch passes over a part of shape [0], whatever the rank of the others.
    kept = [ops.cast(part, dtype) for part in parts if part.shape != (0,)]
    return ops.concat(kept, dim) if kept else ops.full((0,), 0, dtype)


@aten("stack")
def stack(parts: Sequence[Node], dim: int = 0) -> Node:
    return cat([unsqueeze(part, dim) for part in parts], dim)


def padded_axes(x: Node, widths: Ints) -> Iterator[tuple[int, int, int]]:
    """(axis, before, after). torch lists the last axis first."""
    require(len(widths) % 2 == 0 and len(widths) <= 2 * x.ndim, f"the padding {list(widths)} does not fit {x}")
    return zip(reversed(range(x.ndim)), widths[::2], widths[1::2], strict=False)


@aten("constant_pad_nd")
def constant_pad(x: Node, widths: Ints, value: Scalar = 0) -> Node:
    """A negative width cuts."""
    pairs = [(0, 0)] * x.ndim
    for axis, before, after in padded_axes(x, widths):
        x = ops.narrow(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
        pairs[axis] = (max(before, 0), max(after, 0))
    return ops.pad(x, pairs, value)


def padded_positions(mode: str, size: int, before: int, after: int) -> Array:
    source = positions(size + before + after) - before
    if mode == "reflect":
        return np.asarray(size - 1 - np.abs(size - 1 - np.abs(source)))
    return source % size if mode == "circular" else np.clip(source, 0, size - 1)


@aten("pad")
def pad(x: Node, widths: Ints, mode: str = "constant", value: float | None = None) -> Node:
    if mode == "constant":
        return constant_pad(x, widths, value or 0)
    require(mode in ("reflect", "replicate", "circular"), f"unknown padding mode {mode!r}")
    for axis, before, after in padded_axes(x, widths):
        if mode == "circular":
            x = ops.narrow(x, axis, max(-before, 0), x.shape[axis] + min(before, 0) + min(after, 0))
            before, after = max(before, 0), max(after, 0)
        size = x.shape[axis]
        require(
            mode != "reflect" or max(before, after) < size, f"the padding {list(widths)} is too wide to reflect {x}"
        )
        if before or after:
            x = take_by(x, axis, [size + before + after], padded_positions, mode, size, before, after)
    return x


@aten("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflection_pad(x: Node, widths: Ints) -> Node:
    return pad(x, widths, "reflect")


@aten("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replication_pad(x: Node, widths: Ints) -> Node:
    return pad(x, widths, "replicate")
