"""Convolutions and pools that are not matrix products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32
from devfw.kit import Kernel, Layout, bucket, ceil_div, reindex
from devfw_vulkan import expressions
from devfw_vulkan.choices import Chooser
from devfw_vulkan.kernels import rows
from devfw_vulkan.kernels.operands import load_constant
from devfw_vulkan.launch import Launch

_MAX_SPAN = 16  # The pixels of a row, and the rows, that depthwise.comp unrolls.
_MAX_ROWS = 512


def in_3d(values: Sequence[int], fill: int = 1) -> tuple[int, ...]:
    return (fill,) * (3 - len(values)) + tuple(values)


def window_of(node: Node) -> tuple[int, ...]:
    return in_3d(node.inputs[1].shape[1:-1] if node.op == "conv" else node.attrs["window"])


def describe_sliding(launch: Launch, node: Node, *, fixed: bool) -> None:
    padding = in_3d([before for before, _ in node.attrs["padding"]], 0)
    launch.triples(
        fixed=fixed, stride=in_3d(node.attrs["stride"]), dilation=in_3d(node.attrs["dilation"]), padding=padding
    )
    launch.triples(fixed=False, image=in_3d(node.inputs[0].shape[1:-1]))


class Run(NamedTuple):
    threads: int
    pixels: int
    rows_at_once: int


def upright(conv: Node) -> Node:
    """A long depthwise filter over a sequence as one down a column, whose rows depthwise.comp need not unroll."""
    (x, weight), attrs = conv.inputs, conv.attrs
    is_of_sequence = conv.ndim == 3 and not weight.varies and weight.shape[-1] == 1
    if not is_of_sequence or (weight.shape[1] - 1) * attrs["dilation"][0] < _MAX_SPAN:
        return conv
    x, weight = (ops.reshape(operand, (*operand.shape[:2], 1, operand.shape[2])) for operand in conv.inputs)
    geometry = (*attrs["stride"], 1), (*attrs["padding"], (0, 0)), (*attrs["dilation"], 1)
    return ops.reshape(ops.conv(x, weight, *geometry, attrs["groups"]), conv.shape)


def depthwise(kernel: Kernel, chooser: Chooser) -> list[Launch] | None:
    node, device = kernel.anchor, chooser.device
    assert node is not None
    channels, (_, height, width) = node.shape[-1], window_of(node)
    kind = "conv" if node.op == "conv" else node.attrs["kind"]
    stride, dilation = node.attrs["stride"][-1], node.attrs["dilation"][-1]
    by_channel = kind != "conv" or node.attrs["groups"] == channels == node.inputs[0].shape[-1]
    widths = [pixels for pixels in (1, 2, 4) if (pixels - 1) * stride + (width - 1) * dilation < _MAX_SPAN]
    is_small = widths and height <= _MAX_ROWS
    if not (by_channel and is_small and node.dtype == FLOAT32 and node.ndim <= 4 and channels % 4 == 0):
        return None
    # Sharing loads between pixels pays once there are invocations to spare.
    spare = 1 if device.software else max(1, bucket(kernel.size, 1 << 16) // 4 // (device.units * 512))
    counts = (1, height) if 1 < height <= _MAX_SPAN else (1,)
    options = [Run(128, pixels, count) for pixels in widths for count in counts]
    options.sort(key=lambda run: (run.pixels > spare, -run.pixels if run.pixels <= spare else run.pixels))
    run = chooser.choose((kind, node.shape, height, width, stride, node.inputs[0].dtype.name), options)
    _, out_height, out_width = in_3d(node.shape[1:-1])
    runs = ceil_div(out_width, run.pixels)
    items = node.shape[0] * out_height * runs * channels // 4
    launch = Launch(
        "depthwise",
        device,
        ceil_div(items, run.threads),
        run.threads,
        KIND=("conv", "sum", "max").index(kind),
        PIXELS=run.pixels,
        ROWS_AT_ONCE=run.rows_at_once,
        WINDOW_HEIGHT=height,
        WINDOW_WIDTH=width,
        STRIDE_X=stride,
        DILATION_X=dilation,
    )
    if kind == "conv":
        weight, taps = node.inputs[1], height * width
        if ops.is_fixed(weight):
            by_tap = [load_constant(ops.move_axis(weight, 0, -1))]
        elif (moved := reindex([kernel.operands[1]], Layout.of([(taps, 1), (channels, taps)]))) is not None:
            by_tap = moved
        else:
            return None
        expressions.read_quad(launch, "read_weight", by_tap[0])
    launch.sizes(items=items, out_width=out_width)
    launch.divisors(quads=channels // 4, runs=runs, out_height=out_height)
    describe_sliding(launch, node, fixed=True)
    expressions.read_quad(launch, "read_x", kernel.operands[0])
    expressions.write_quad(launch, "write", kernel.writes, 4)
    launch.rereads = kernel.size * steps_per_result(node)
    launch.detail = str(run)
    return [launch]


def steps_per_result(node: Node) -> int:
    return math.prod(window_of(node)) * (node.inputs[1].shape[-1] if node.op == "conv" else 1)


def direct(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    node, threads = kernel.anchor, 128
    assert node is not None
    channels = node.inputs[0].shape[-1]
    groups = node.attrs.get("groups", channels)
    constants = {"KIND": rows.KINDS.index(node.attrs.get("kind", "sum")), "WEIGHTED": node.op == "conv"}
    launch = rows.typed_launch("window", kernel, chooser.device, ceil_div(kernel.size, threads), threads, **constants)
    launch.rereads = kernel.size * steps_per_result(node)
    launch.sizes(items=kernel.size, channels=channels, out_channels=node.shape[-1])
    launch.sizes(group_channels=channels // groups, group_out_channels=node.shape[-1] // groups)
    launch.triples(fixed=False, out_image=in_3d(node.shape[1:-1]), window=window_of(node))
    describe_sliding(launch, node, fixed=False)
    if node.op == "conv":
        expressions.read_scalar(launch, "read_weight", kernel.operands[1], rows.value_type(node))
    return [launch]
