"""Taking torch's one free device type for a backend."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import optimizer

from devfw import store
from devfw.backends.selection import AUTO, parse_request
from devfw.errors import DeviceError
from devfw.pytorch import private
from devfw.pytorch.device import autocast, draws, kernels, transfers
from devfw.pytorch.device.bridge import Bridge
from devfw.pytorch.device.module import DeviceModule
from devfw.pytorch.device.queue import Queue, lock
from devfw.pytorch.device.storage import is_ours, queues
from devfw.runtime.placement import Request

_OF_TORCH = ("cpu", "cuda")
# `torch.accelerator` would look for these in C++.
_OF_ACCELERATORS = """synchronize empty_cache memory_stats memory_allocated max_memory_allocated memory_reserved
    max_memory_reserved reset_peak_memory_stats""".split()  # noqa: SIM905
_BEFORE_TORCHS_OWN = 5  # The priority of a way to load storages.

_libraries: list[torch.library.Library] = []  # Kernels last for as long as these do.


def open_device(name: Any, strict: bool | None, options: Mapping[str, Any] | None) -> torch.device:
    placement = Request(None if parse_request(name) == [AUTO] else name, "native", strict, options).place()
    kind, index = dataclasses.astuple(placement.site.target.device)
    if kind in _OF_TORCH:
        return torch.device(kind) if kind == "cpu" else torch.device(kind, index)
    with lock:
        if not queues:
            _take_slot(kind)
        elif (taken := private.name_of_the_slot()) != kind:
            raise DeviceError(
                f"torch has room for one more device type, and {taken!r} has it. Use {kind!r} in another process, "
                "or through devfw.compile."
            )
        if index not in queues:
            site = dataclasses.replace(placement.site, store=store.Store(is_queued=True))
            queues[index] = Queue(dataclasses.replace(placement, site=site), torch.device(kind, index))
        if strict is not None or placement.strict:
            queues[index].set_strict(placement.strict)
        return queues[index].device


def _take_slot(kind: str) -> None:
    if (taken := private.name_of_the_slot()) is not None:
        raise DeviceError(
            f"torch has room for one more device type, and another package has taken it, as {taken!r}. "
            f"Do without that package, or use {kind!r} through devfw.compile."
        )
    if not kind.replace("_", "").isalpha() or hasattr(torch, kind):
        raise DeviceError(
            f"torch cannot call a device {kind!r}. Register the backend under a name of letters that `torch` lacks."
        )
    private.take_the_slot(kind, module := DeviceModule(kind))
    for name in _OF_ACCELERATORS:
        setattr(torch.accelerator, name, getattr(module, name))
    torch.backends.mha.set_fastpath_enabled(False)  # It wants nested tensors, and fused kernels for whole layers.
    named, anything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend((named, anything))
    kernels.register(named, anything)
    autocast.register(named, anything, kind)
    private.complete_shape_rules(named)
    private.move_parameters_in_place(named, is_ours)
    private.pin_by_copying(named)
    private.admit_to_hub_kernels(kind)
    private.print_from_the_host(lambda tensor: transfers.to_host(tensor) if is_ours(tensor.device) else tensor)
    transfers.serve_storages()
    torch.serialization.register_package(_BEFORE_TORCHS_OWN, lambda storage: None, transfers.restored)
    torch.Generator, store.torch_bridge = draws.Generator, Bridge()
    # A step is where a training loop turns. The device also works on the gradients while the update is recorded.
    for register in (optimizer.register_optimizer_step_pre_hook, optimizer.register_optimizer_step_post_hook):
        register(_flush)


def _flush(*_: object) -> None:
    if not torch.compiler.is_compiling():
        for queue in queues.values():
            queue.flush()
