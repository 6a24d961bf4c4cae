"""The `cpu` backend: vector code generated for this machine through LLVM, and run by a native thread pool."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pydantic

import devfw
from devfw import DeviceTensor, Store
from devfw.ir import Graph
from devfw.ir.dtypes import Array

if TYPE_CHECKING:
    from devfw.kit import KernelTime
    from devfw_cpu.plan import Plan

INTERFACE_VERSION = 1
OPSET_VERSION = 1

MAX_THREADS = 1024


class Options(pydantic.BaseModel, extra="forbid", frozen=True):
    """The table `[backends.cpu]` of the config."""

    threads: int | None = pydantic.Field(default=None, ge=1, le=MAX_THREADS, description="Default: the target's cores.")
    fusion: bool = pydantic.Field(default=True, description="Fuse pointwise ops with their neighbours.")
    winograd: bool = pydantic.Field(default=True, description="Let 3x3 convolutions take fewer multiplications.")
    strassen: bool = pydantic.Field(default=True, description="Let large products take fewer multiplications.")
    integers: bool = pydantic.Field(default=True, description="Multiply quantized tensors as integers.")


class Handle:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan


@devfw.hookimpl
def is_available() -> bool:
    # LLVM is loaded only now, so that a program which never asks for this device does not pay for it.
    try:
        import llvmlite.binding  # noqa: F401
    except (ImportError, OSError) as error:
        raise devfw.DeviceError(f"llvmlite cannot be loaded ({error}). Install it again with pip.") from error
    return True


@devfw.hookimpl
def targets() -> list[devfw.Target]:
    from devfw_cpu import host

    return [host.describe()]


@devfw.hookimpl
def options_model() -> type[Options]:
    return Options


@devfw.hookimpl
def init(graph: Graph, target: devfw.Target, options: Options | None, store: Store) -> Handle:
    from devfw_cpu.host import Machine
    from devfw_cpu.plan import Plan

    options = options or Options()
    machine = Machine.of(target, options)
    return Handle(Plan(graph, machine, target.device, store, fuse=options.fusion))


@devfw.hookimpl
def execute(handle: Handle, inputs: Sequence[Array | DeviceTensor]) -> list[Array | DeviceTensor]:
    return handle.plan.run(inputs)


@devfw.hookimpl
def destroy(handle: Handle) -> None:
    del handle.plan


@devfw.hookimpl
def profile(handle: Handle, inputs: Sequence[Array]) -> list[KernelTime]:
    from devfw_cpu import profiling

    return profiling.profile(handle.plan, inputs)


@devfw.hookimpl
def resize(handle: Handle) -> None:
    handle.plan.resize()
