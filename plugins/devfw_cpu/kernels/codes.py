"""Panels of quantized weights, and the choice between them and dense ones."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from devfw.ir import Constant, Node, dtypes
from devfw.ir.dtypes import FLOAT32, INT8, INT32, UINT8, Array, DType
from devfw.kit import Quantized, quantized, unwidened
from devfw_cpu.codegen.convert import convert
from devfw_cpu.codegen.values import Index, Pointer, Value
from devfw_cpu.isa import Isa
from devfw_cpu.kernels.panels import Dense, dense_format, in_panels, value_of
from devfw_cpu.memory import Empty

_LONGEST_GROUP = 256


@dataclass(frozen=True)
class Codes:
    """A quantized weight. A chunk is several *parts*: a scale and maybe an offset for each column, then codes.

    `numbers` has the types of those two. Where they are int8, they count steps, with which the chunk starts.

    Eight codes of a column, or their low four bits, share a 32-bit lane. Masking one out where it lies saves a shift,
    and leaves it multiplied by a power of two: the weight is `(decoded * factor - zero) * scale + offset`.
    """

    isa: Isa
    bits: int
    part: int
    parts: int
    numbers: tuple[DType, ...]

    @property
    def dtype(self) -> DType:
        return FLOAT32

    @property
    def group(self) -> int:
        return self.part * self.parts

    @property
    def stride(self) -> int:
        return {4: 8, 5: 32, 6: 16, 8: 1}[self.bits]

    @property
    def factors(self) -> list[float]:
        return [16.0 ** -(k % 4) if self.bits == 4 else 256.0 ** -(k % 8 // 2) for k in range(self.stride)]

    @property
    def zero(self) -> int:
        bias = 0 if len(self.numbers) > 1 else 1 << self.bits - 1
        return bias - 128 if self.bits == 8 else bias  # Bytes are kept signed.

    @property
    def needs_sums(self) -> bool:
        """Whether a product takes the sum of the left operand over each part."""
        return self.bits < 8 or len(self.numbers) > 1

    @property
    def chunk_bytes(self) -> int:
        return self._steps_bytes + self.parts * self._part_bytes

    @property
    def _width(self) -> int:
        return self.isa.panel_width(FLOAT32)

    @property
    def _steps_bytes(self) -> int:
        return self._width * FLOAT32.itemsize * self.numbers.count(INT8)

    @property
    def _part_bytes(self) -> int:
        return self._width * (sum(dtype.itemsize for dtype in self.numbers) + self.part * self.bits // 8)

    def pack(self, constant: Constant, empty: Empty) -> Array:
        source = quantized(constant)
        assert source is not None
        chunks = source.depth // self.group

        def spread(array: Array, count: int) -> Array:
            """The panels' bytes for each of `count` stretches of k. What covers several is repeated."""
            array = np.repeat(array, count // array.shape[1], axis=1) if array.shape[1] < count else array
            panels = in_panels(array, self.isa, FLOAT32)
            return panels.view(UINT8).reshape(len(panels), chunks, count // chunks, -1)

        numbers = _numbers_of(source)
        inner = [coded for x in numbers if source.block and (coded := Quantized.of(x))]
        steps = [dtypes.convert(value_of(coded.scales), FLOAT32) for coded in inner]
        fields = [_signed(coded.codes) for coded in inner] or list(map(value_of, numbers))
        pieces = [spread(array, chunks * self.parts) for array in (*fields, *self._units(source))]
        packed = empty((len(pieces[0]), chunks, self.chunk_bytes), UINT8)
        if steps:
            np.concatenate([spread(x, chunks)[:, :, 0] for x in steps], -1, out=packed[..., : self._steps_bytes])
        np.concatenate(pieces, -1, out=packed[..., self._steps_bytes :].reshape(*pieces[0].shape[:3], -1))
        return packed

    def _units(self, source: Quantized) -> list[Array]:
        if self.bits < 8:
            planes = [source.codes] if source.high is None else [source.codes, source.high]
            return [np.ascontiguousarray(value_of(plane)).view(INT32) for plane in planes]
        if source.bits == 8:
            return [_signed(source.codes)]
        codes = value_of(source.codes)
        values = np.stack([codes & 15, codes >> 4], axis=-1).reshape(len(codes), -1).view(INT8)
        return [values + np.int8(self.zero - source.bias)]

    def part_of(self, chunk: Pointer, number: Index) -> Pointer:
        return chunk + self._steps_bytes + number * self._part_bytes

    def scale_and_offset(self, chunk: Pointer, part: Pointer, vector: int) -> list[Value]:
        """Without the offset, if there is none."""
        lanes, found = self.isa.lanes(FLOAT32), []
        for at, dtype in enumerate(self.numbers):
            value = convert((part.to(dtype) + vector * lanes).load(lanes), FLOAT32)
            if dtype == INT8:
                value *= (chunk.to(FLOAT32) + (at * self._width + vector * lanes)).load(lanes)
            found.append(value)
            part += self._width * dtype.itemsize
        return found

    def decode(self, part: Pointer, k: Index, vector: int) -> Iterator[Value]:
        """One at a time, so that each is used before the next takes a register."""
        lanes, width = self.isa.lanes(FLOAT32), self._width
        start = part + width * sum(dtype.itemsize for dtype in self.numbers)
        if self.bits == 8:
            yield convert((start.to(INT8) + k * width + vector * lanes).load(lanes), FLOAT32)
            return
        words = start.to(INT32) + vector * lanes
        if self.bits == 4:
            low = (words + k // 8 * width).load(lanes)
            yield from (convert(half & (15 << shift), FLOAT32) for half in (low, low >> 16) for shift in (0, 4, 8, 12))
            return
        high, extra = (words + (k // self.stride + self.part // 8) * width).load(lanes), self.bits - 4
        for word in range(self.stride // 8):
            low, fours = (words + (k // 8 + word) * width).load(lanes), []
            for odd in (0, 1):
                place = (2 * word + odd) * extra
                fields = (high << 4 - place if place < 4 else high >> place - 4) & (2**extra - 1) * 0x10101010
                fours.append(low >> 4 * odd & 0x0F0F0F0F | fields)
            yield from (convert(four & 63 << shift, FLOAT32) for shift in (0, 8, 16, 24) for four in fours)


Format = Dense | Codes


def _numbers_of(source: Quantized) -> list[Node]:
    return [source.scales] if source.offsets is None else [source.scales, source.offsets]


def _signed(codes: Node) -> Array:
    return (value_of(codes) ^ np.uint8(128)).view(INT8)


def _largest_divisor(number: int, step: int, most: int) -> int:
    return max(size for size in range(step, most + 1, step) if number % size == 0)


def format_of(weight: Node, isa: Isa) -> Format:
    """How to keep a matmul's constant operand."""
    source = quantized(weight) if dtypes.widened(weight.dtype) == FLOAT32 else None
    if source is None:
        return dense_format(isa, unwidened(weight).dtype, weight.shape[-2])
    step = next(size for size in (32 // (source.bits % 4 or 4), 1) if source.group % size == 0)
    part = _largest_divisor(source.group, step, _LONGEST_GROUP)
    parts = _largest_divisor(source.block * source.group // part, 1, _LONGEST_GROUP // part) if source.block else 1
    numbers = tuple(INT8 if source.block else x.dtype for x in _numbers_of(source))
    return Codes(isa, source.bits if step > 1 else 8, part, parts, numbers)
