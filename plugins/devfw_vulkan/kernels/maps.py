"""Pointwise kernels and scatters."""

import dataclasses
import math

from devfw.ir import Node
from devfw.ir.dtypes import FLOAT32, INT64
from devfw.kit import Expr, IndexCheck, Kernel, Layout, Place, Write, ceil_div, varies
from devfw_vulkan import expressions
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.choices import Chooser
from devfw_vulkan.expressions import Lanes, storage
from devfw_vulkan.launch import Launch

_THREADS = 128
_STEPS_PER_LAUNCH = 512  # Mesa ends an invocation's loops after 65,535 iterations, and an expression may loop too.
_WORTH_A_TAIL = 1 << 19  # Elements. From here on, quads save more than a second launch takes.
SHORT_LINE = 16  # Of a scatter's updates. In order, each waits for memory, and these take as long as a few launches.


def _launch(chooser: Chooser, items: int, shader: str = "map", **constants: int) -> Launch:
    launch = Launch(shader, chooser.device, ceil_div(items, _THREADS), _THREADS, **constants)
    launch.sizes(items=items)
    return launch


def _cut(writes: list[Write], size: int) -> list[Write]:
    """The writes of the first `size` indices alone. A single run is then seen to hold whole quads."""

    def shorter(place: Place) -> Place:
        offset, dims = place.layout
        return Place(place.buffer, Layout(offset, ((size, dims[0][1]),))) if len(dims) == 1 else place

    def cut(expr: Expr) -> Expr:
        return dataclasses.replace(expr, place=expr.place and shorter(expr.place))

    values = expressions.rewritten([write.value for write in writes], cut)
    return [Write(shorter(write.place), value) for write, value in zip(writes, values, strict=True)]


def plain(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    def part(writes: list[Write], size: int, width: int) -> Launch:
        launch = _launch(chooser, size // width, WIDTH=width)
        expressions.write_quad(launch, "apply", writes, width)
        return launch

    left = kernel.size % 4
    if left == 0:
        return [part(kernel.writes, kernel.size, 4)]
    if varies(kernel.size) or kernel.size < _WORTH_A_TAIL:
        return [part(kernel.writes, kernel.size, 1)]
    quads, tail = part(_cut(kernel.writes, kernel.size - left), kernel.size - left, 4), part(kernel.writes, left, 1)
    tail.sizes(first_index=kernel.size - left)
    return [quads, tail]


def has_atomic(scatter: Node, device: Capabilities) -> bool:
    """Whether shaders/lib/atomics.glsl can apply its updates."""
    if scatter.attrs["combine"] == "add":
        return scatter.dtype != FLOAT32 or device.float_atomics
    return scatter.attrs["combine"] in ("maximum", "minimum") and scatter.dtype != INT64


def _apply_updates(launch: Launch, kernel: Kernel, width: int, *, atomic: bool = False) -> None:
    node, (indices, updates), (buffer, layout) = kernel.anchor, kernel.operands, kernel.writes[0].place
    assert node is not None
    axis, combine, strides = node.attrs["axis"], node.attrs["combine"], layout.strides(node.shape)
    assert strides is not None
    others = Layout.of((size, 0 if at == axis else strides[at]) for at, size in enumerate(node.inputs[1].shape))
    lanes = Lanes(hook := launch.hook("apply"), width)
    check = IndexCheck(node.source, node.shape[axis])
    offsets = [
        lanes.indexed("store", lanes.offset(others, lane), indices, lane, check, strides[axis])
        for lane in range(1 if lanes.is_quad(buffer, others, 0, indices, strides[axis]) else width)
    ]
    values = [lanes.value(updates, lane) for lane in range(width)]
    if atomic:
        hook.effect(f"atomic_{combine}_{storage(buffer)}", hook.address(buffer), offsets[0], values[0])
        return
    if combine != "replace":
        old = hook.effect(f"reload_{storage(buffer)}", hook.address(buffer), offsets[0])
        values = [hook.call(f"{combine}_{storage(buffer)}", old, values[0])]
    lanes.store(buffer, offsets, values)


def scatter(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    node = kernel.anchor
    assert node is not None
    shape, axis = node.inputs[1].shape, node.attrs["axis"]
    length = shape[axis]
    if node.attrs["unique"] or length == 1:
        width = 4 if kernel.size % 4 == 0 and node.attrs["combine"] == "replace" else 1
        launch = _launch(chooser, kernel.size // width, WIDTH=width)
        _apply_updates(launch, kernel, width)
        return [launch]
    if has_atomic(node, chooser.device) and length > SHORT_LINE:
        is_summing = (node.attrs["combine"], node.dtype) == ("add", FLOAT32)
        launch = _launch(chooser, kernel.size, "map_summing" if is_summing else "map")
        _apply_updates(launch, kernel, 1, atomic=True)
        return [launch]
    launches = []
    for first in range(0, length, _STEPS_PER_LAUNCH):
        launch = _launch(chooser, kernel.size // length, IN_ORDER=True)
        launch.sizes(line_length=length, first_step=first, last_step=min(first + _STEPS_PER_LAUNCH, length))
        launch.divisors(inner=math.prod(shape[axis + 1 :]))
        _apply_updates(launch, kernel, 1)
        launches.append(launch)
    return launches
