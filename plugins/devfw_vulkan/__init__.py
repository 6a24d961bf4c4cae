"""The Vulkan backend. The hooks import the rest as they need it, because importing it opens the loader."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import devfw
from devfw.ir import Graph, Node
from devfw.ir.dtypes import Array

if TYPE_CHECKING:
    from devfw.kit import Finding, KernelTime
    from devfw_vulkan.options import Options
    from devfw_vulkan.plan import Plan, Tensor
    from devfw_vulkan.queued import Queued

INTERFACE_VERSION = 1
OPSET_VERSION = 1


@devfw.hookimpl
def is_available() -> bool:
    return bool(targets())


@devfw.hookimpl
def targets() -> list[devfw.Target]:
    from devfw_vulkan.context import devices

    return [devfw.Target(f"vulkan:{index}", device.attrs) for index, device in enumerate(devices())]


@devfw.hookimpl
def options_model() -> type[Options]:
    from devfw_vulkan.options import Options

    return Options


@devfw.hookimpl
def supports(node: Node, target: devfw.Target, options: Options) -> bool | str:
    from devfw_vulkan.context import capabilities
    from devfw_vulkan.support import reason_against

    return reason_against(node, capabilities(target, options)) or True


@devfw.hookimpl
def init(graph: Graph, target: devfw.Target, options: Options, store: devfw.Store) -> Plan | Queued:
    from devfw_vulkan.prepare import prepare
    from devfw_vulkan.queued import Queued

    plan = prepare(graph, target, options, store)
    return Queued(plan) if store.is_queued else plan


@devfw.hookimpl
def execute(handle: Plan | Queued, inputs: Sequence[Tensor], on_device: bool) -> list[Tensor]:
    return handle.execute(inputs, on_device)


@devfw.hookimpl
def resize(handle: Plan | Queued) -> None:
    handle.resize()


@devfw.hookimpl
def destroy(handle: Plan | Queued) -> None:
    handle.close()


@devfw.hookimpl
def finish(store: devfw.Store) -> None:
    from devfw_vulkan.queued import Line

    Line.of(store).finish()


@devfw.hookimpl
def upload(array: Array, target: devfw.Target, store: devfw.Store) -> devfw.DeviceTensor:
    from devfw_vulkan.context import Context
    from devfw_vulkan.tensors import Pool

    return Pool.of(target.device, Context.of(target).device, store).copy_of(array)


@devfw.hookimpl
def memory(target: devfw.Target, store: devfw.Store, release: bool) -> int:
    from devfw_vulkan.context import Context
    from devfw_vulkan.queued import Line
    from devfw_vulkan.tensors import local_bytes

    device = Context.of(target).device
    if release:
        Line.of(store).release(target.device, device, store)
    return local_bytes(device)[0]


@devfw.hookimpl
def profile(handle: Plan, inputs: Sequence[Tensor]) -> list[KernelTime]:
    from devfw_vulkan import profiling

    return profiling.profile(handle, inputs)


@devfw.hookimpl
def tune(handle: Plan, inputs: Sequence[Tensor], report: Callable[[int, int], None]) -> None:
    from devfw_vulkan import tuning

    tuning.tune(handle, inputs, report)


@devfw.hookimpl
def diagnose() -> list[Finding]:
    from devfw_vulkan.remedies import findings

    try:
        return list(findings(targets()))
    except devfw.Error as error:
        return list(findings([], error))
