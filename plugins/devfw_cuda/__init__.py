"""The `cuda` backend: the IR on PyTorch's CUDA kernels, replayed as a CUDA graph.

The hooks import the rest as they need it, because that imports torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import devfw
from devfw.ir import Graph, Node, dtypes
from devfw_cuda import driver

if TYPE_CHECKING:
    from devfw_cuda.options import Options
    from devfw_cuda.plan import Plan, Value

INTERFACE_VERSION = 1
OPSET_VERSION = 1
SECOND_CHOICE = True  # Asking for the devices imports torch and starts CUDA, which takes seconds.


@devfw.hookimpl
def is_available() -> bool:
    driver.library()
    try:
        import torch
    except (ImportError, OSError) as error:
        raise devfw.DeviceError(f"it needs PyTorch, built for CUDA, which cannot be imported: {error}") from error
    if torch.version.cuda is None:
        raise devfw.DeviceError(f"this PyTorch ({torch.__version__}) is built without CUDA. Install a CUDA build.")
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise devfw.DeviceError(f"PyTorch cannot start CUDA: {error}") from error
    if (allocator := torch.cuda.get_allocator_backend()) != "native":
        raise devfw.DeviceError(f"it needs PyTorch's own allocator. Take {allocator} out of PYTORCH_CUDA_ALLOC_CONF.")
    return True


@devfw.hookimpl
def targets() -> list[devfw.Target]:
    """In torch's order, so that `cuda:1` is the same GPU in both."""
    import torch

    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [
        devfw.Target(
            f"cuda:{index}",
            {
                "name": gpu.name,
                "device_type": "integrated" if gpu.is_integrated else "discrete",
                "uuid": str(gpu.uuid),
                "compute_capability": (gpu.major, gpu.minor),
                "cuda_version": torch.version.cuda,
                "memory_size": gpu.total_memory,
                "compute_units": gpu.multi_processor_count,
                "thread_warp_size": gpu.warp_size,
                "max_num_threads": gpu.max_threads_per_block,
                "max_shared_memory_per_block": gpu.shared_memory_per_block,
                "supports_float16": True,
                "supports_bfloat16": gpu.major >= 8,
            },
        )
        for index, gpu in enumerate(found)
    ]


@devfw.hookimpl
def options_model() -> type[Options]:
    from devfw_cuda.options import Options

    return Options


@devfw.hookimpl
def supports(node: Node) -> bool | str:
    """What is declined here arrives as its decomposition."""
    if node.op == "attention" and node.attrs["softcap"]:
        return "torch's attention has no softcap"
    if node.op == "norm" and not node.attrs["center"] and (node.shape[-1] % 4 or node.dtype == dtypes.FLOAT64):
        return "without vector loads, torch's RMS norm turns a row that holds an infinity into NaN"
    return True


@devfw.hookimpl
def init(graph: Graph, target: devfw.Target, options: Options, store: devfw.Store) -> Plan:
    from devfw_cuda.plan import prepare

    return prepare(graph, target, options, store)


@devfw.hookimpl
def execute(handle: Plan, inputs: Sequence[Value], on_device: bool) -> list[Value]:
    return handle.execute(inputs, on_device)


@devfw.hookimpl
def destroy(handle: Plan) -> None:
    handle.close()
