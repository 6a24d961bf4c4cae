"""The `cuda` backend: the IR on PyTorch's CUDA kernels, replayed as a CUDA graph.

The hooks import the rest as they need it, because that imports torch.
"""

from __future__ import annotations

import devfw
from devfw_cuda import driver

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
def init() -> None:
    raise devfw.Unsupported("it has no kernels")


@devfw.hookimpl
def execute() -> None: ...


@devfw.hookimpl
def destroy() -> None: ...
