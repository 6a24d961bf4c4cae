"""Writing to the caller's own tensors, for a method that changes its inputs."""

import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from devfw.errors import InputError
from devfw.ir.dtypes import Array
from devfw.program import Method
from devfw.runtime import tensors


def check(method: Method, leaves: Sequence[Any]) -> None:
    """The method was traced on inputs that lie apart, and would not see a write to one in another."""
    places = [_place(leaf) for leaf in leaves]
    for position in method.changed_inputs:
        place, subject = places[position], f"the model changes its input {method.inputs[position].name!r} in place"
        if place is None or not place.flags.writeable or _repeats_elements(place):
            raise InputError(f"{subject}, so that must be a writable numpy array or torch tensor, and not a broadcast")
        for spec, other in zip(method.inputs, places, strict=True):
            if other is not None and other is not place and np.shares_memory(place, other):
                raise InputError(f"{subject}, and {spec.name!r} shares its memory. Give a copy for one of them.")


def write(target: Any, value: Any) -> None:
    if isinstance(target, np.ndarray):
        target[...] = tensors.on_host(value)
        return
    stays = tensors.is_on_torch_device(target)
    with sys.modules["torch"].inference_mode(target.is_inference()):
        (new,) = tensors.to_torch([value], target) if stays else tensors.to_torch([tensors.on_host(value)], None)
        target.detach().copy_(new)


def _repeats_elements(place: Array) -> bool:
    return place.size > 0 and any(size > 1 and not step for size, step in zip(place.shape, place.strides, strict=True))


def _place(leaf: Any) -> Array | None:
    """A new array at the addresses of a tensor. They may be a GPU's, so it must never be read."""
    if isinstance(leaf, np.ndarray):
        return leaf.view()
    if not tensors.is_torch_tensor(leaf):
        return None
    layout = {"shape": tuple(leaf.shape), "strides": tuple(step * leaf.itemsize for step in leaf.stride())}
    layout |= {"typestr": f"|V{leaf.itemsize}", "data": (leaf.data_ptr(), False), "version": 3}  # type: ignore[dict-item]
    return np.asarray(SimpleNamespace(__array_interface__=layout)) if leaf.numel() else np.empty(0)
