"""Convolution: the choice of method, and the indirect product that serves any case."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from devfw.kit import Layout
from devfw_cpu.codegen.convert import convert
from devfw_cpu.codegen.values import Index, Pointer, Value
from devfw_cpu.kernels import depthwise, gemm, winograd
from devfw_cpu.kernels.access import Cursor, digits, evaluate, moved
from devfw_cpu.kernels.blocks import Sizes
from devfw_cpu.kernels.integer_gemm import IntegerGemm
from devfw_cpu.kernels.panels import Dense, Filters
from devfw_cpu.kernels.step import Build, Span, Step
from devfw_cpu.kernels.windows import Axis, Image, axes_of, image_of, padded_image, padding_value
from devfw_cpu.memory import CACHE_LINE, round_up

FEW_CHANNELS = 8  # Shorter runs than this spend their time on addresses.


def generate_conv(build: Build) -> None:
    if depthwise.suits(build):
        depthwise.generate(build)
    elif not build.is_integer and (tile := winograd.tile_size(build)):
        winograd.generate(build, tile)
    else:
        _generate_indirect(build)


def _generate_indirect(build: Build) -> None:
    node, axes, groups = build.anchor, axes_of(build.anchor), build.anchor.attrs["groups"]
    depth, columns, pixels = node.inputs[1].shape[-1], node.shape[-1] // groups, node.size // node.shape[-1]
    joins = groups == 1 and axes[-1].dilation == 1 and axes[-1].taps > 1
    image, axes = padded_image(build, axes) if joins and depth < FEW_CHANNELS else (image_of(build), axes)
    if joins and not axes[-1].is_padded and image.strides[-1] == depth:
        # The taps of the last axis follow each other in memory, and make one run.
        depth, axes[-1] = depth * axes[-1].taps, axes[-1]._replace(taps=1)
    sizes = Sizes(groups, pixels, math.prod(axis.taps for axis in axes), depth, columns)

    def in_weight(group: Index, k: Index, column: Index, lanes: int) -> Cursor:
        return Cursor((groups, columns, sizes.taps * depth), (group, column, k), lanes, axis=1)

    def in_result(group: Index, pixel: Index, column: Index, lanes: int) -> Cursor:
        return Cursor((pixels, groups, columns), (pixel, group, column), lanes)

    fill = partial(_fill_table, build, image, axes, depth)
    if build.is_integer:
        build.step()
        IntegerGemm(build, sizes, in_result).write(fill)
        return
    form, packed = Dense(build.isa, node.dtype, 1), gemm.packed_weights(build, Filters(build.isa, groups))
    weights = packed or gemm.pack_each_run(build, sizes, form, in_weight)
    build.step()
    gemm.Gemm(build, sizes, form, weights, in_result).write(fill)


def _run_of_padding(build: Build, code: Step, depth: int) -> Pointer:
    if not build.is_integer:
        return code.zeros(build.anchor.dtype, depth)
    run = code.scratch(build.left_dtype, round_up(depth, CACHE_LINE))
    value = convert(evaluate(code, padding_value(build, 1), Cursor((1,), (0,))), run.dtype).splat(CACHE_LINE)
    with code.loop(0, code.size(depth), CACHE_LINE) as k:
        (run + k).store(value)
    return run


def _fill_table(
    build: Build, image: Image, axes: Sequence[Axis], depth: int, code: Step, table: Pointer, group: Value, pixels: Span
) -> None:
    """Write the address under each tap of each pixel. A tap in the padding gets a run of zeros."""
    batch = build.anchor.shape[0]
    start = code.pointer(image.place.buffer, image.place.layout.offset) + group * code.size(depth)
    steps = [(axis.outputs, axis.stride * stride) for axis, stride in zip(axes, image.strides[1:], strict=True)]
    corners = Layout.of([(batch, image.strides[0]), *steps]).dims
    taps, padded = math.prod(axis.taps for axis in axes), any(axis.is_padded for axis in axes)
    if taps == 1 and not padded:
        with code.loop(*pixels) as pixel:
            (table + (pixel - pixels.start)).store(moved(code, start, pixel, corners).address)
        return
    width, zeros = code.size(axes[-1].outputs), _run_of_padding(build, code, depth)
    with code.loop(pixels.start // width, (pixels.stop + width - 1) // width) as line, ExitStack() as loops:
        number, *outputs = digits(code, line, (batch, *(axis.outputs for axis in axes[:-1])))
        tap_numbers = [loops.enter_context(code.loop(0, axis.taps)) for axis in axes]
        columns = ((pixels.start - line * width).at_least(0), (pixels.stop - line * width).at_most(width))
        outputs.append(loops.enter_context(code.loop(*columns)))
        run, inside, entry = start + number * code.stride(image.strides[0]), code.index(1).nonzero(), code.index(0)
        for axis, stride, output, tap in zip(axes, image.strides[1:], outputs, tap_numbers, strict=True):
            source = axis.source(code, output, tap)
            run, entry = run + source * code.stride(stride), entry * axis.taps + tap
            if axis.is_padded:
                inside &= source.within(code.stride(axis.inputs))
        home = table + ((line * width - pixels.start) * taps + entry) + outputs[-1] * taps
        home.store(inside.select(run.address, zeros.address))
