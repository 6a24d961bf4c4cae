"""The right operand of a product, laid out in the order in which the microkernels read it.

A panel holds a few vectors of columns for each `k` in turn. Where vectors do not divide the columns, the last vector
overlaps the one before, just as `Step.vectors` does.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from devfw.ir import Constant, Node, dtypes
from devfw.ir.dtypes import FLOAT32, INT8, INT32, UINT8, Array, DType
from devfw.kit import ceil_div, quantized, unwidened
from devfw_cpu.codegen.convert import convert
from devfw_cpu.codegen.values import Index, Pointer, Value
from devfw_cpu.isa import Isa
from devfw_cpu.memory import Empty

_LONGEST_GROUP = 256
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
    def chunk_bytes(self) -> int:
        return self.group * self.isa.panel_width(self.dtype) * self.stored.itemsize

    def pack(self, constant: Constant, empty: Empty) -> Array:
        return in_panels(_value(unwidened(constant)).swapaxes(-1, -2), self.isa, self.dtype, empty)

    def decode(self, chunk: Pointer, k: Index, vector: int) -> list[Value]:
        lanes = self.isa.lanes(self.dtype)
        stored = (chunk.to(self.stored) + k * self.isa.panel_width(self.dtype) + vector * lanes).load(lanes)
        return [convert(stored, self.dtype)]


@dataclass(frozen=True)
class Codes:
    """A quantized weight. A chunk is one scale for each column, then the codes of that group.

    Eight 4-bit codes of a column share a 32-bit lane. Masking one out where it lies saves a shift, and leaves it
    multiplied by a power of 16: the weight is `(decoded * factor - zero) * scale`.
    """

    isa: Isa
    bits: int
    group: int
    scale_type: DType

    @property
    def dtype(self) -> DType:
        return FLOAT32

    @property
    def stride(self) -> int:
        return 8 if self.bits == 4 else 1

    @property
    def factors(self) -> list[float]:
        return [16.0 ** -(k % 4) for k in range(self.stride)]

    @property
    def zero(self) -> int:
        return 8 if self.bits == 4 else 0

    @property
    def chunk_bytes(self) -> int:
        return self.isa.panel_width(FLOAT32) * (self.scale_type.itemsize + self.group * self.bits // 8)

    def pack(self, constant: Constant, empty: Empty) -> Array:
        source = quantized(constant)
        assert source is not None and isinstance(source.codes, Constant)
        codes, scales = np.ascontiguousarray(source.codes.value), _value(source.scales)
        if self.bits == 4:
            units = codes.view(INT32)
        elif source.bits == 4:
            units = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1).view(INT8) - np.int8(8)
        else:
            units = (codes ^ np.uint8(128)).view(INT8)
        chunks = constant.shape[0] // self.group
        parts = [np.repeat(scales, chunks // scales.shape[1], axis=1), units]
        panels = [in_panels(part, self.isa, FLOAT32) for part in parts]
        packed = empty((len(panels[0]), chunks, self.chunk_bytes), UINT8)
        return np.concatenate([part.view(UINT8).reshape(len(part), chunks, -1) for part in panels], -1, out=packed)

    def scale(self, chunk: Pointer, vector: int) -> Value:
        lanes = self.isa.lanes(FLOAT32)
        return convert((chunk.to(self.scale_type) + vector * lanes).load(lanes), FLOAT32)

    def decode(self, chunk: Pointer, k: Index, vector: int) -> list[Value]:
        lanes, width = self.isa.lanes(FLOAT32), self.isa.panel_width(FLOAT32)
        codes = (chunk + width * self.scale_type.itemsize).to(INT32 if self.bits == 4 else INT8)
        unit = (codes + k // self.stride * width + vector * lanes).load(lanes)
        if self.bits == 8:
            return [convert(unit, FLOAT32)]
        return [convert(half & (15 << shift), FLOAT32) for half in (unit, unit >> 16) for shift in (0, 4, 8, 12)]


Format = Dense | Codes


def _value(fixed: Node) -> Array:
    """The array of a constant, or of a broadcast one."""
    base = fixed.inputs[0] if fixed.op == "expand" else fixed
    assert isinstance(base, Constant)
    return np.broadcast_to(base.value, fixed.shape)


def dense_format(isa: Isa, stored: DType, depth: int) -> Dense:
    return Dense(isa, stored, min(depth & -depth, 8))


def format_of(weight: Node, isa: Isa) -> Format:
    """How to keep a matmul's constant operand."""
    source = quantized(weight) if dtypes.widened(weight.dtype) == FLOAT32 else None
    if source is None or not isinstance(source.codes, Constant):
        return dense_format(isa, unwidened(weight).dtype, weight.shape[-2])
    shared = weight.shape[0] // source.scales.shape[1]
    bits = 4 if source.bits == 4 and shared % 8 == 0 else 8
    step = 8 if shared % 8 == 0 else 1
    group = max(size for size in range(step, _LONGEST_GROUP + 1, step) if shared % size == 0)
    return Codes(isa, bits, group, source.scales.dtype)
