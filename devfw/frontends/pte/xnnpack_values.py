"""The values of an XNNPACK graph, and how quantized ones become floats.

A quantized activation is held as the float that it stands for, and is rounded to its grid wherever the graph would
have stored it. A dynamically quantized one is rounded only for a linear layer with 8-bit weights, which can then
multiply integers. Quantized weights stay packed.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from devfw.errors import ProgramError, Unsupported
from devfw.frontends.pte.builder import Builder
from devfw.frontends.pte.container import DelegateBlob
from devfw.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, DType
from devfw.program import Argument
from devfw.program.binary import Table, item
from devfw.program.limits import tensor_bytes

_PER_CHANNEL, _PER_TENSOR, _PER_TOKEN, _PER_GROUP = range(1, 5)
_FOUR_BIT = (8, 10)
# How the elements of each of XNNPACK's types are stored. Dynamically quantized ones are never stored.
_TYPES = {
    1: FLOAT32,
    2: FLOAT16,
    3: INT8,
    4: UINT8,
    5: INT32,
    6: INT8,
    7: INT32,
    12: INT32,
    14: BFLOAT16,
    **dict.fromkeys((9, 11, 13), FLOAT32),
    **dict.fromkeys(_FOUR_BIT, UINT8),
}


@dataclass(frozen=True)
class Grid:
    """The numbers that a tensor with one scale can hold."""

    scale: float
    zero_point: int
    dtype: DType

    @property
    def arguments(self) -> tuple[Argument, ...]:
        limits = np.iinfo(self.dtype)
        return self.scale, self.zero_point, int(limits.min), int(limits.max), self.dtype

    def quantize(self, builder: Builder, x: Argument) -> Argument:
        return builder.call("quantized_decomposed.quantize_per_tensor.default", x, *self.arguments)

    def dequantize(self, builder: Builder, x: Argument) -> Argument:
        return builder.call("quantized_decomposed.dequantize_per_tensor.default", x, *self.arguments, None)

    def round(self, builder: Builder, x: Argument) -> Argument:
        return builder.call("xnnpack.round_to_grid.default", x, *self.arguments[:4])


class Value:
    def __init__(self, entry: Table) -> None:
        tag, table = entry.union(0)
        self._scheme, self._quantization = table.union(1) if tag == 2 else (0, table)
        tensor = table.table(0) if tag == 2 else table
        self._type = tensor.integer(0, "h")
        if self._type not in _TYPES:
            raise Unsupported(f"devfw has no XNNPACK tensors of type number {self._type}")
        self.dtype = _TYPES[self._type]
        self.dims: tuple[int, ...] = tensor.numbers(2, "I")
        tensor_bytes(self.dims, self.dtype)
        self.constant_index, self.argument, flags, self.id = (tensor.integer(slot, "I") for slot in range(3, 7))
        self.is_input, self.is_output = bool(flags & 1), bool(flags & 2)
        self.is_dynamically_quantized = self._scheme == _PER_TOKEN or self._type in (9, 11)
        self.grid = None
        if self._scheme == _PER_TENSOR:
            self.grid = Grid(self._quantization.real(0, "f"), self._quantization.integer(1, "i"), self.dtype)
            if self.dtype.kind not in "iu" or not 0 < self.grid.scale < math.inf:
                raise ProgramError("the file is damaged: a quantized tensor has no scale, or is not of integers")

    def constant(self, builder: Builder, constants: Constants) -> Argument:
        """A constant's value, as floats if it is quantized."""
        stored = constants.get(self.constant_index)
        if self._type in _FOUR_BIT:
            return self._four_bit(builder, constants, stored)
        weight = builder.stored_weight(stored, self.dims, self.dtype)
        if self.grid:
            return self.grid.dequantize(builder, weight)
        if self._scheme != _PER_CHANNEL:
            return weight
        axis = self._quantization.integer(1, "i")
        scales = self._scales(builder, constants, (item(self.dims, axis, "axis"),))
        limits = Grid(1.0, 0, self.dtype).arguments[2:]
        return builder.call(
            "quantized_decomposed.dequantize_per_channel.default", weight, scales, None, axis, *limits, None
        )

    def _four_bit(self, builder: Builder, constants: Constants, stored: tuple[object, memoryview]) -> Argument:
        if len(self.dims) < 2 or self._scheme not in (_PER_CHANNEL, _PER_GROUP) or self._quantization.integer(1, "i"):
            raise Unsupported("devfw reads XNNPACK's 4-bit weights only with scales for each output channel")
        rows, columns = self.dims[0], math.prod(self.dims[1:])
        groups = columns // max(self._quantization.integer(2, "i"), 1) if self._scheme == _PER_GROUP else 1
        codes = builder.stored_weight(stored, (rows, (columns + 1) // 2), UINT8)
        weight = builder.call("devfw.dequantize.default", codes, self._scales(builder, constants, (rows, groups)), 4)
        if columns % 2:
            weight = builder.call("aten.slice.Tensor", weight, 1, 0, columns, 1)
        return weight if len(self.dims) == 2 else builder.reshape(weight, self.dims)

    def _scales(self, builder: Builder, constants: Constants, shape: Sequence[int]) -> Argument:
        grouped = self._scheme == _PER_GROUP
        if index := self._quantization.integer(4 if grouped else 2, "I"):
            return builder.stored_weight(constants.get(index), shape, BFLOAT16 if grouped else FLOAT32)
        # Older files keep the scales in the table.
        scales = np.array(self._quantization.numbers(0, "f"), FLOAT32)
        if grouped and not scales.size:
            scales = np.array(self._quantization.numbers(3, "H"), np.uint16).view(BFLOAT16)
        return builder.stored_weight((self, scales.view(UINT8).data), shape, scales.dtype)


class Constants:
    """The constant data of one graph."""

    def __init__(self, blob: DelegateBlob, root: Table) -> None:
        self._blob, self._inline, self._entries = blob, root.tables(6), root.tables(8)

    def get(self, index: int) -> tuple[object, memoryview]:
        if not self._entries:
            return (self, index), item(self._inline, index, "XNNPACK constant").blob(0)
        return self._blob.constant(item(self._entries, index, "XNNPACK constant"))
