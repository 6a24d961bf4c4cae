"""The weights of torch.compile's graphs: one copy of each, under a name that no other value has, and never stale.

A tensor's version counter misses writes through `.data`, numpy and DLPack. Marking its storage copy-on-write would show
some of them, but breaks `resize_`. So only a comparison can tell.
"""

import dataclasses
import hashlib
import itertools
import weakref
from collections.abc import Collection, Hashable

import numpy as np
import torch

from devfw.ir.dtypes import UINT8, Array
from devfw.program import Argument, Program, WeightRef, walk
from devfw.pytorch import private
from devfw.pytorch.values import snapshot, tensor_over

_serials = itertools.count()
_latest: "weakref.WeakValueDictionary[int, Snapshot]" = weakref.WeakValueDictionary()  # By the id of their tensor.
_by_content: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()


def _bits(tensor: torch.Tensor, unit: torch.dtype) -> torch.Tensor:
    """As integers, which tell -0.0 from 0.0 and find NaN equal to itself."""
    return tensor.detach().cpu().contiguous().view(-1).view(unit)


class Snapshot:
    """`value` is a copy of a tensor as it was."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.name, self.value = f"snapshot {next(_serials)}", snapshot(tensor)
        self._tensor = tensor_over(self.value)

    def equals(self, tensor: torch.Tensor) -> bool:
        if (tensor.shape, tensor.dtype) != (self._tensor.shape, self._tensor.dtype):
            return False
        unit = torch.uint8 if tensor.nbytes % 8 or tensor.storage_offset() * tensor.itemsize % 8 else torch.int64
        return not tensor.numel() or bool(torch.equal(_bits(tensor, unit), _bits(self._tensor, unit)))


def _stamp(tensor: torch.Tensor) -> Hashable:
    return private.version(tensor), tensor.data_ptr(), tensor.shape, tensor.stride()


class WatchedWeight:
    """With `frozen`, the user promises that every write is one that torch counts."""

    def __init__(self, tensor: torch.Tensor, frozen: bool) -> None:
        self._stamp = _stamp(tensor) if frozen else None
        found = _latest.get(id(tensor))
        self.snapshot = _latest[id(tensor)] = found if found and found.equals(tensor) else Snapshot(tensor)

    def matches(self, tensor: torch.Tensor) -> bool:
        if self._stamp is None:
            return self.snapshot.equals(tensor)
        if (stamp := _stamp(tensor)) != self._stamp and self.snapshot.equals(tensor):
            self._stamp = stamp
        return stamp == self._stamp


def named_by_content(program: Program, snapshots: Collection[str]) -> Program:
    """For a store that programs share. A graph's constants, and packed weights, get names from their values."""
    names, weights = {}, {}
    for name, array in program.weights.items():
        if name in snapshots:
            names[name], weights[name] = name, array
        else:
            digest = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(UINT8).data).hexdigest()
            names[name] = f"{array.dtype}{list(array.shape)} {digest}"
            weights[names[name]] = _by_content.setdefault(names[name], array)

    def renamed(argument: Argument) -> Argument:
        return WeightRef(names[argument.name]) if isinstance(argument, WeightRef) else argument

    methods = {name: walk.substituted_method(method, renamed) for name, method in program.methods.items()}
    return dataclasses.replace(program, methods=methods, weights=weights)
