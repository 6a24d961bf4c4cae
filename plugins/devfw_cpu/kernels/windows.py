"""The geometry of a window that slides over a channels-last image, and pooling."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from devfw.ir import Node
from devfw.ir.dtypes import INT64
from devfw.kit import Expr, Layout, Place, Write, load
from devfw_cpu.codegen.convert import convert
from devfw_cpu.codegen.values import Index, Value
from devfw_cpu.kernels.access import Cursor, digits, evaluate, finish
from devfw_cpu.kernels.maps import staged, write_map
from devfw_cpu.kernels.rows import COMBINE, exact_type, identity
from devfw_cpu.kernels.step import Build, Span, Step

_SHORT_WINDOW = 64  # A float32 sum of more terms than this is made in float64.


class Axis(NamedTuple):
    """One spatial axis."""

    inputs: int
    outputs: int
    taps: int
    stride: int
    dilation: int
    before: int  # Padding.

    @property
    def reach(self) -> int:
        """How many inputs and padding the windows cover."""
        return (self.outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def is_padded(self) -> bool:
        return self.before > 0 or self.reach - self.before > self.inputs

    def source(self, code: Step, output: Index, tap: Index) -> Value:
        """The input under a tap, which may lie in the padding."""
        return code.index(output) * self.stride + tap * self.dilation - self.before

    def taps_inside(self, code: Step, output: Index) -> Span:
        if not self.is_padded:
            return Span(0, self.taps)
        first = self.source(code, output, 0)
        skipped, within = (-first).at_least(0), (code.stride(self.inputs) - first).at_least(0)
        start, stop = ((count + (self.dilation - 1)) // self.dilation for count in (skipped, within))
        return Span(start, stop.at_most(self.taps))


def axes_of(node: Node) -> list[Axis]:
    window = node.attrs["window"] if node.op == "pool" else node.inputs[1].shape[1:-1]
    before = [pair[0] for pair in node.attrs["padding"]]
    sizes = (node.inputs[0].shape[1:-1], node.shape[1:-1], window)
    return [Axis(*values) for values in zip(*sizes, node.attrs["stride"], node.attrs["dilation"], before, strict=True)]


@contextmanager
def taps_inside(code: Step, axes: Sequence[Axis], outputs: Sequence[Index]) -> Iterator[tuple[Index, list[Value]]]:
    """Loop over the taps that miss the padding, giving the tap's row-major number and the input's coordinates."""
    with ExitStack() as loops:
        number: Index = 0
        sources = []
        for axis, output in zip(axes, outputs, strict=True):
            tap = loops.enter_context(code.loop(*axis.taps_inside(code, output)))
            number = number * axis.taps + tap
            sources.append(axis.source(code, output, tap))
        yield number, sources


class Image(NamedTuple):
    """A convolution's input, in the type that it is read in, with neighbouring channels side by side."""

    place: Place
    strides: tuple[int, ...]  # Of the batch and of each spatial axis.


def _row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def image_of(build: Build) -> Image:
    operand, source, dtype = build.kernel.operands[0], build.anchor.inputs[0], build.left_dtype
    place = operand.plain
    strides = place.layout.strides(source.shape) if place and place.buffer.dtype == dtype else None
    if place and strides and (strides[-1] == 1 or source.shape[-1] == 1):
        return Image(place, strides[:-1])
    return Image(staged(build, operand, source.size, dtype), _row_major(source.shape)[:-1])


def padding_value(build: Build, size: int) -> Expr:
    """What a convolution finds in its padding, `size` times."""
    if not build.is_integer:
        return Expr("literal", build.anchor.dtype, value=0)
    code = build.kernel.operands[2]
    return load(code.place.buffer, Layout.of([(size, 0)], code.place.layout.offset)) if code.place else code


def padded_image(build: Build, axes: Sequence[Axis]) -> tuple[Image, list[Axis]]:
    """A dense copy of the input with its zeros written out, and the axes that slide over that."""
    source, dtype = build.anchor.inputs[0], build.left_dtype
    sizes = [max(axis.reach, axis.before + axis.inputs) for axis in axes]
    shape = (source.shape[0], *sizes, source.shape[-1])
    size = math.prod(shape)
    whole = Place(build.workspace(dtype, size), Layout.contiguous(size))
    if size > source.size:
        write_map(build, size, [Write(whole, padding_value(build, size))])
    strides = _row_major(shape)
    corner = sum(axis.before * stride for axis, stride in zip(axes, strides[1:], strict=False))
    inside = Layout.of(zip(source.shape, strides, strict=True), corner)
    write_map(build, source.size, [Write(Place(whole.buffer, inside), build.kernel.operands[0])])
    unpadded = [axis._replace(inputs=size, before=0) for axis, size in zip(axes, sizes, strict=True)]
    return Image(whole, strides[:-1]), unpadded


def generate_pool(build: Build) -> None:
    code, node, axes = build.step(), build.anchor, axes_of(build.anchor)
    source, kind, window = node.inputs[0], node.attrs["kind"], math.prod(node.attrs["window"])
    grid = (math.prod(node.shape[:-2]), *node.shape[-2:])
    lanes = code.lanes_for(grid[2], source.dtype)
    dtype = exact_type(kind, source.dtype) if window > _SHORT_WINDOW else source.dtype
    lines, columns, channels = code.divide(grid, build.blocks(grid, cost=window, unit=lanes))
    with (
        code.loop(*lines) as line,
        code.loop(*columns) as column,
        code.vectors(channels, grid[2], lanes) as (_, channel),
    ):
        batch, *outputs = digits(code, line, node.shape[:-2])
        combined = kind.removeprefix("arg")
        total = code.variable(code.constant(identity(combined, dtype), dtype, lanes))
        winner = code.variable(code.constant(-1, INT64, lanes))
        with taps_inside(code, axes, (*outputs, column)) as (_, sources):
            value = evaluate(code, build.kernel.operands[0], Cursor(source.shape, (batch, *sources, channel), lanes))
            if kind == "argmax":
                units = _row_major(source.shape[1:-1])
                position = sum(at * code.stride(unit) for at, unit in zip(sources, units, strict=True))
                wins = (value > total.value) | value.is_nan() | (winner.value < 0)
                winner.value = wins.select(position, winner.value)
            total.value = COMBINE[combined](total.value, convert(value, dtype))
        result = winner.value if kind == "argmax" else convert(total.value, node.dtype)
        finish(code, build.kernel.writes, Cursor(grid, (line, column, channel), lanes), result)
