"""The right operand of a product, laid out in the order in which the microkernels read it.

A panel holds a few vectors of columns for each `k` in turn. Where vectors do not divide the columns, the last vector
overlaps the one before, just as `Step.vectors` does.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from devfw.ir import Constant, Node, dtypes
from devfw.ir.dtypes import Array, DType
from devfw.kit import ceil_div, unwidened
from devfw_cpu.codegen.convert import convert
from devfw_cpu.codegen.values import Index, Pointer, Value
from devfw_cpu.isa import Isa
from devfw_cpu.memory import Empty

_ROWS_AT_ONCE = 256


def in_panels(matrix: Array, isa: Isa, dtype: DType, empty: Empty = np.empty) -> Array:
    """A copy of [..., columns, depth] as [..., panels, depth, width]."""
    *batch, columns, depth = matrix.shape
    lanes, width = isa.lanes(dtype), isa.panel_width(dtype)
    panels, whole = empty((*batch, ceil_div(columns, width), depth, width), matrix.dtype), columns // width
    source = matrix[..., : whole * width, :].reshape(*batch, whole, width, depth).swapaxes(-1, -2)
    # Where each `k` is on a page of its own, a whole panel at a time would run out of the TLB.
    block = _ROWS_AT_ONCE if matrix.strides[-1] > matrix.strides[-2] else max(depth, 1)
    for start in range(0, depth, block):
        panels[..., :whole, start : start + block, :] = source[..., start : start + block, :]
    if columns % width:
        order = np.arange(whole * width, (whole + 1) * width)
        if columns > lanes:
            order[order >= columns - columns % lanes] -= -columns % lanes
        panels[..., whole, :, :] = matrix[..., np.minimum(order, columns - 1), :].swapaxes(-1, -2)
    return panels


@dataclass(frozen=True)
class Filters:
    """A convolution's weight."""

    isa: Isa
    groups: int

    def pack(self, constant: Constant, empty: Empty) -> Array:
        dtype = dtypes.widened(constant.dtype)
        filters = dtypes.convert(constant.value, dtype).reshape(self.groups, constant.shape[0] // self.groups, -1)
        return in_panels(filters, self.isa, dtype, empty)


@dataclass(frozen=True)
class Dense:
    """A matmul's weight in its own type, so that halves stay halves.

    To the kernels a panel is a row of *chunks*, each of `group` values of `k`. They decode `stride` of those at a time.
    """

    isa: Isa
    stored: DType
    group: int

    @property
    def dtype(self) -> DType:
        return dtypes.widened(self.stored)

    @property
    def stride(self) -> int:
        return 1

    @property
    def part(self) -> int:
        return self.group

    @property
    def chunk_bytes(self) -> int:
        return self.group * self.isa.panel_width(self.dtype) * self.stored.itemsize

    def pack(self, constant: Constant, empty: Empty) -> Array:
        return in_panels(value_of(unwidened(constant)).swapaxes(-1, -2), self.isa, self.dtype, empty)

    def decode(self, chunk: Pointer, k: Index, vector: int) -> list[Value]:
        lanes = self.isa.lanes(self.dtype)
        stored = (chunk.to(self.stored) + k * self.isa.panel_width(self.dtype) + vector * lanes).load(lanes)
        return [convert(stored, self.dtype)]


def value_of(fixed: Node) -> Array:
    """The array of a constant, or of a broadcast one."""
    base = fixed.inputs[0] if fixed.op == "expand" else fixed
    assert isinstance(base, Constant)
    return np.broadcast_to(base.value, fixed.shape)


def dense_format(isa: Isa, stored: DType, depth: int) -> Dense:
    return Dense(isa, stored, min(depth & -depth, 8))
