"""Group and instance norm of channels-last pictures: one pass for the statistics, and a map that applies them."""

import math

from devfw.ir import Node, ops, opset
from devfw.ir.dtypes import FLOAT32
from devfw.kit import Kernel, always, bucket, ceil_div, varies
from devfw_vulkan import expressions
from devfw_vulkan.choices import Chooser
from devfw_vulkan.launch import Launch, float_bits, power_of_two, scratch

_MOST_LANES = 16  # Their quads fill a cache line, even of halves.
_LOADS = 8  # That an invocation of moments.comp has in flight.
_MOST_LOADS = 1024  # Of an invocation, which bounds the rounding errors of its sums.
_WORKGROUPS_PER_UNIT = 4
_SEARCHED_NODES = 64
_KEEP_AXES = opset.POINTWISE | {"cast", "concat", "pad", "slice", "gather"}


def _is_innermost(x: Node, axis: int) -> bool:
    """Whether a heavy op has made `x` with neighbours along `axis`. Fusion keeps that order through light ones."""
    pending = [(x, axis)]
    for _ in range(_SEARCHED_NODES):
        if not pending:
            break
        x, axis = pending.pop(0)
        if x.op in ("conv", "pool", "matmul"):
            return axis == x.ndim - 1
        if x.op == "permute":
            pending.append((x.inputs[0], x.attrs["axes"][axis]))
        elif x.op in ("reshape", "expand"):
            (source,), size = x.inputs, x.shape[axis]
            same = [at for at in range(source.ndim) if always(source.shape[at], size)]
            pending += [(source, at) for at in same if always(math.prod(source.shape[:at]), math.prod(x.shape[:axis]))]
        elif x.op in _KEEP_AXES:
            pending += [(part, axis) for part in x.inputs if part.ndim == x.ndim and not ops.is_fixed(part)]
    return False


def in_two_passes(norm: Node) -> Node:
    """`norm`, through the op `moments` if its rows are whole channels of such pictures."""
    (rows,) = norm.inputs
    x = rows.inputs[0] if rows.op == "reshape" else rows
    if not norm.attrs["center"] or norm.dtype != FLOAT32 or x.ndim < 3 or varies(x.shape[1]):
        return norm
    pictures, channels, pixels = *x.shape[:2], math.prod(x.shape[2:])
    if not always(norm.shape[-1] % pixels, 0) or varies(group := norm.shape[-1] // pixels):
        return norm
    if channels % group or always(pixels, 1) or not _is_innermost(x, 1):
        return norm
    attrs = {"eps": norm.attrs["eps"], "group_channels": group}
    both = Node("moments", (ops.move_axis(x, 1, -1),), attrs, (pictures, 2, channels), FLOAT32)
    mean, factor = (ops.reshape(ops.narrow(both, 1, at, 1), (pictures, channels, *[1] * (x.ndim - 2))) for at in (0, 1))
    return ops.reshape((x - mean) * factor, norm.shape)


def launches(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    node, device = kernel.anchor, chooser.device
    assert node is not None
    (pictures, *area, channels), group = node.inputs[0].shape, node.attrs["group_channels"]
    pixels, threads, width = math.prod(area), min(device.threads, 256), 1 if channels % 4 else 4
    lanes = min(_MOST_LANES, power_of_two(channels // width))
    tiles, loads = ceil_div(channels // width, lanes), ceil_div(bucket(pixels), threads // lanes)
    filling = ceil_div(_WORKGROUPS_PER_UNIT * device.units, bucket(pictures) * tiles)
    pieces = max(min(filling, ceil_div(loads, _LOADS)), ceil_div(loads, _MOST_LOADS))

    measure = Launch("moments", device, pictures * pieces * tiles, threads, LANES=lanes, WIDTH=width)
    measure.divisors(channel_tiles=tiles)
    expressions.read_quad(measure, "read_x", kernel.operands[0], width)
    join = Launch("moments", device, pictures * (channels // group), threads, JOINS=True)
    join.divisors(groups=channels // group, group_channels=group)
    join.sizes(epsilon_bits=float_bits(node.attrs["eps"]))
    expressions.write_scalar(join, "write_item", kernel.writes, FLOAT32, FLOAT32)
    parts = scratch(8 * bucket(pictures) * pieces * channels)
    for launch in (measure, join):
        launch.sizes(pixels=pixels, channels=channels, piece_length=ceil_div(pixels, pieces))
        launch.divisors(pieces=pieces)
        launch.addresses(parts=parts)
    return [measure, join]
