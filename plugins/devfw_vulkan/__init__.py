"""The Vulkan backend. The hooks import the rest as they need it, because importing it opens the loader."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import devfw
from devfw.ir import Graph, Node

if TYPE_CHECKING:
    from devfw.kit import Finding, KernelTime
    from devfw_vulkan.options import Options
    from devfw_vulkan.plan import Plan, Tensor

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
def init(graph: Graph, target: devfw.Target, options: Options, store: devfw.Store) -> Plan:
    from devfw_vulkan.prepare import prepare

    return prepare(graph, target, options, store)


@devfw.hookimpl
def execute(handle: Plan, inputs: Sequence[Tensor], on_device: bool) -> list[Tensor]:
    return handle.execute(inputs, on_device)


@devfw.hookimpl
def resize(handle: Plan) -> None:
    handle.resize()


@devfw.hookimpl
def destroy(handle: Plan) -> None:
    handle.close()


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
