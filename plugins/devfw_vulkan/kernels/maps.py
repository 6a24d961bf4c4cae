"""Pointwise kernels and scatters."""

import math

from devfw.kit import IndexCheck, Kernel, Layout, ceil_div
from devfw_vulkan import expressions
from devfw_vulkan.choices import Chooser
from devfw_vulkan.expressions import Lanes, storage
from devfw_vulkan.launch import Launch

_THREADS = 128
_STEPS_PER_LAUNCH = 512  # Mesa ends an invocation's loops after 65,535 iterations, and an expression may loop too.


def _launch(chooser: Chooser, items: int, **constants: int) -> Launch:
    launch = Launch("map", chooser.device, ceil_div(items, _THREADS), _THREADS, **constants)
    launch.sizes(items=items)
    return launch


def plain(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    width = 4 if kernel.size % 4 == 0 else 1
    launch = _launch(chooser, kernel.size // width, WIDTH=width)
    expressions.write_quad(launch, "apply", kernel.writes, width)
    return [launch]


def _apply_updates(launch: Launch, kernel: Kernel, width: int) -> None:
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
    launches = []
    for first in range(0, length, _STEPS_PER_LAUNCH):
        launch = _launch(chooser, kernel.size // length, IN_ORDER=True)
        launch.sizes(line_length=length, first_step=first, last_step=min(first + _STEPS_PER_LAUNCH, length))
        launch.divisors(inner=math.prod(shape[axis + 1 :]))
        _apply_updates(launch, kernel, 1)
        launches.append(launch)
    return launches
