"""Depthwise convolution in one pass: a few neighbouring pixels at a time, which share their loads.

Narrow groups run the same way, since a vector holds several. Each lane takes the members of its group in turn.
"""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from devfw.ir import Constant, Shape, dtypes
from devfw.ir.dtypes import Array
from devfw.kit import always, ceil_div, varies
from devfw_cpu.codegen.convert import convert
from devfw_cpu.codegen.function import Variable
from devfw_cpu.codegen.integers import add_short_products
from devfw_cpu.codegen.values import Index, Pointer, Value
from devfw_cpu.kernels.access import Cursor, digits, evaluate, finish
from devfw_cpu.kernels.step import Build, Span
from devfw_cpu.kernels.windows import Axis, axes_of, image_of, padded_image, padding_value, taps_inside
from devfw_cpu.memory import CACHE_LINE, Empty

_MOST_PIXELS = 8
_MOST_TAPS = 32  # The last axis's taps are unrolled.


@dataclass(frozen=True)
class TapsFirst:
    """The weight as [taps][members of a group][channels]."""

    is_short: bool  # Whether to keep only the low 16 bits of each integer.

    def pack(self, constant: Constant, empty: Empty) -> Array:
        taps = dtypes.convert(constant.value, dtypes.widened(constant.dtype)).reshape(constant.shape[0], -1).T
        packed = empty(taps.shape, taps.dtype)
        packed[...] = taps & 0xFFFF if self.is_short else taps
        return packed


def is_depthwise(attrs: Mapping[str, Any], weight: Shape) -> bool:
    return bool(weight[-1] == 1 and attrs["groups"] == weight[0] and weight[-2] <= _MOST_TAPS)


def suits(build: Build) -> bool:
    node, weight = build.anchor, build.anchor.inputs[1].shape
    if is_depthwise(node.attrs, weight) or build.is_integer or varies(weight):
        return is_depthwise(node.attrs, weight)
    members, groups = weight[-1], node.attrs["groups"]
    is_narrow = groups > 1 and weight[0] == groups * members and build.isa.lanes(node.dtype) % (2 * members) == 0
    return bool(is_narrow and weight[-2] * members <= _MOST_TAPS)


def _stretches(axis: Axis, pixels: int) -> list[tuple[int, int, frozenset[int]]]:
    """The first and last start of each stretch of tiles, and the inputs of its tiles that are padding."""
    if not axis.is_padded:
        return [(0, axis.outputs - pixels, frozenset())]
    offsets = {pixel * axis.stride + tap * axis.dilation for pixel in range(pixels) for tap in range(axis.taps)}
    reach = max(offsets)

    def padding(start: int) -> frozenset[int]:
        first = start * axis.stride - axis.before
        inside = first >= 0 and first + reach < axis.inputs
        return frozenset(() if inside else (at for at in offsets if not 0 <= first + at < axis.inputs))

    starts = [min(start, axis.outputs - pixels) for start in range(0, axis.outputs, pixels)]
    groups = ((skipped, list(group)) for skipped, group in itertools.groupby(starts, padding))
    return [(group[0], group[-1], skipped) for skipped, group in groups]


def _pixels_a_tile(width: int) -> int:
    if varies(width):
        return next(pixels for pixels in (_MOST_PIXELS, 4, 2, 1) if width >= pixels)
    return ceil_div(width, ceil_div(width, _MOST_PIXELS))


class _Depthwise:
    def __init__(self, build: Build) -> None:
        self._build, node, axes = build, build.anchor, axes_of(build.anchor)
        # Which taps miss the image is written into the code, so a width that varies needs its zeros in memory.
        is_copied = varies(axes[-1]) and axes[-1].is_padded
        self._image, axes = padded_image(build, axes) if is_copied else (image_of(build), axes)
        self._code = build.step()
        self._code.fixed_strides = True
        *self._outer, self._last = axes
        self._grid = (math.prod(node.shape[:-2]), *node.shape[-2:])
        self._lanes = self._code.lanes_for(self._grid[2], node.dtype)
        self._members = int(node.inputs[1].shape[-1])
        self._pixels = _pixels_a_tile(self._last.outputs)
        place = build.kernel.operands[1].plain
        fixed = place is not None and isinstance(node.inputs[1], Constant)
        packing = TapsFirst(build.is_integer)
        self._weights = self._code.packed(place.buffer, packing, node.dtype) if place and fixed else None
        zero = padding_value(build, 1)
        is_centered = zero.op == "literal" and zero.value == 0
        self._zero = None if is_centered else evaluate(self._code, zero, Cursor((1,), (0,)))

    def write(self) -> None:
        code, node, (line_count, width, channel_count) = self._code, self._build.anchor, self._grid
        sizes, cost = (line_count, channel_count), width * node.inputs[1].size // channel_count // 2 + 1
        lines, channels = code.divide(sizes, self._build.blocks(sizes, cost, unit=2 * code.isa.lanes(node.dtype)))
        with code.loop(*lines) as line:
            for first, last, skipped in _stretches(self._last, self._pixels):
                if always(first, last):
                    self._tiles(line, code.size(first), channels, skipped)
                    continue
                final = code.size(last)
                with code.loop(code.size(first), final + self._pixels, self._pixels) as start:
                    self._tiles(line, start.at_most(final), channels, skipped)

    def _tiles(self, line: Value, column: Value, channels: Span, skipped: frozenset[int]) -> None:
        code, node, image, last = self._code, self._build.anchor, self._image, self._last
        batch, *outputs = digits(code, line, node.shape[:-2])
        corner = code.pointer(image.place.buffer, image.place.layout.offset) + batch * code.size(image.strides[0])
        corner += last.source(code, column, 0) * image.strides[-1]
        with code.vectors(channels, self._grid[2], self._lanes) as (_, channel):
            sums = [code.variable(code.constant(0, node.dtype, self._lanes)) for _ in range(self._pixels)]
            with taps_inside(code, self._outer, outputs) as (number, sources):
                row = corner
                for source, stride in zip(sources, image.strides[1:], strict=False):
                    row += source * code.stride(stride)
                self._prefetch_next_tile(row, channel)
                for member in range(self._members):
                    self._add_row(sums, row + channel, number, member, channel, skipped)
            for pixel, total in enumerate(sums):
                at = Cursor(self._grid, (line, column + pixel, channel), self._lanes)
                finish(code, self._build.kernel.writes, at, total.value)

    def _prefetch_next_tile(self, row: Pointer, channel: Value) -> None:
        """A tile leaps from pixel to pixel, which the processor cannot foresee. Each turn fetches a share."""
        channels, source = self._grid[2], self._build.anchor.inputs[0]
        if self._image.strides[-1] == channels and source.nbytes > self._build.machine.l2_bytes:
            advance = self._pixels * self._last.stride
            start = row + channel * advance + (advance + self._last.before) * channels
            for offset in range(0, advance * self._lanes, CACHE_LINE // row.dtype.itemsize):
                (start + offset).prefetch(level=2)

    def _weight(self, number: Index, term: int, channel: Value) -> Value:
        """The `term`-th of a channel's weights in the row `number` of its window."""
        channels, terms, weight = self._grid[2], self._last.taps * self._members, self._build.anchor.inputs[1]
        if self._weights is not None:
            return (self._weights + channel + number * (terms * channels) + term * channels).load(self._lanes)
        at = Cursor((channels, weight.size // channels), (channel, number * terms + term), self._lanes, axis=0)
        return evaluate(self._code, self._build.kernel.operands[1], at)

    def _add_row(
        self, sums: list[Variable], row: Pointer, number: Index, member: int, channel: Value, skipped: frozenset[int]
    ) -> None:
        last = self._last
        terms = [
            (pixel * last.stride + tap * last.dilation, tap, pixel)
            for tap in range(last.taps)
            for pixel in range(len(sums))
        ]
        shares_loads = last.taps + len(sums) < self._code.isa.registers
        weights: dict[int, Value] = {}
        loaded: dict[int, Value] = {}
        for offset, tap, pixel in sorted(terms) if shares_loads else terms:
            if offset in skipped:
                continue
            if tap not in weights:
                weights[tap] = self._weight(number, tap * self._members + member, channel)
            if offset not in loaded or not shares_loads:
                value = convert((row + offset * self._image.strides[-1]).load(self._lanes), self._build.anchor.dtype)
                if self._members > 1:
                    value = value.shuffle([lane - lane % self._members + member for lane in range(self._lanes)])
                loaded[offset] = value if self._zero is None else value - self._zero
            sums[pixel].value = self._add_product(sums[pixel].value, loaded[offset], weights[tap])

    def _add_product(self, total: Value, x: Value, weight: Value) -> Value:
        if self._build.is_integer:
            return add_short_products(self._build.machine.dot, total, x, weight)
        return x.multiply_add(weight, total)


def generate(build: Build) -> None:
    _Depthwise(build).write()
