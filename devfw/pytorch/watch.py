"""Noticing that a weight has changed, as a rule without reading it.

A tensor's version counter misses writes through `.data`. Copy-on-write storage does not: torch clears that mark before
it hands out any writable pointer. With no other owner left, clearing it copies nothing.
"""

import threading
import weakref
from collections.abc import Hashable

import torch

from devfw.pytorch import private
from devfw.pytorch.values import snapshot, tensor_over

_lock = threading.Lock()
# One token for each storage, replaced whenever it may have been written. All watchers share it, as they do the mark.
_epochs: "weakref.WeakKeyDictionary[torch.UntypedStorage, object]" = weakref.WeakKeyDictionary()


def _stamp(tensor: torch.Tensor) -> Hashable | None:
    """Equal stamps mean equal values. Memory that numpy, a mapped file or another process can write has none."""
    storage = tensor.untyped_storage()
    if not tensor.is_cpu or not storage.resizable() or storage.is_shared():
        return None
    with _lock:
        if not private.is_copy_on_write(tensor) or storage not in _epochs:
            try:
                private.mark_copy_on_write(tensor)
            except RuntimeError:  # Its allocator does not allow it.
                return None
            _epochs[storage] = object()
        return _epochs[storage], tensor.storage_offset(), tensor.shape, tensor.stride()


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    """As integers, which tell -0.0 from 0.0 and find NaN equal to itself."""
    flat = tensor.detach().cpu().contiguous().view(-1)
    wide = flat.nbytes % 8 == 0 and flat.storage_offset() * flat.itemsize % 8 == 0
    return flat.view(torch.int64 if wide else torch.uint8)


class WatchedWeight:
    """`value` is a copy of the tensor as it was."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._stamp = _stamp(tensor)
        self.value = snapshot(tensor)

    def matches(self, tensor: torch.Tensor) -> bool:
        stamp = _stamp(tensor)
        if stamp is not None and stamp == self._stamp:
            return True
        if tensor.shape != self.value.shape:
            return False
        if tensor.numel() and not torch.equal(_bits(tensor), _bits(tensor_over(self.value))):
            return False
        self._stamp = stamp
        return True
