"""The kernels of the ops that are about memory, which a graph knows nothing of."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from devfw.lowering.pairs import LOWERED_TYPES
from devfw.pytorch import private
from devfw.pytorch.device import transfers
from devfw.pytorch.device.queue import lock
from devfw.pytorch.device.recorder import Recorder
from devfw.pytorch.device.storage import Layout, Storage, is_ours, on_host, queue_of, row_major
from devfw.pytorch.device.transfers import is_plain, storage_of, to_device, to_host
from devfw.pytorch.values import numpy_type
from devfw.runtime.tensors import from_torch

aten = torch.ops.aten
Ints = Sequence[int]

KERNELS: dict[Any, Callable[..., Any]] = {}


def _kernel(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def enter(function: Callable[..., Any]) -> Callable[..., Any]:
        KERNELS.update(dict.fromkeys(ops, function))
        return function

    return enter


_record_cast = Recorder(private.aten("_to_copy"), "aten._to_copy.default")
_record_copy = Recorder(aten.copy_.default, "aten.copy.default")
_record_clone = Recorder(aten.clone.default, "aten.clone.default")
_record_empty = Recorder(aten.empty.memory_format, "aten.empty.memory_format")
_record_strided = Recorder(aten.empty_strided.default, "aten.empty_strided.default")


def _is_computed_in(dtype: torch.dtype) -> bool:
    return numpy_type(dtype) in LOWERED_TYPES


def _stays(source: torch.Tensor, device: torch.device, dtype: torch.dtype) -> bool:
    is_there = is_ours(source.device) and is_ours(device) and queue_of(device).device == source.device
    return is_there and is_plain(source) and _is_computed_in(dtype)


@_kernel(private.aten("_to_copy"))
def _to_copy(x: torch.Tensor, *, dtype: Any = None, device: Any = None, memory_format: Any = None, **_: Any) -> Any:
    device, dtype, order = device or x.device, dtype or x.dtype, memory_format or torch.preserve_format
    if _stays(x, device, dtype):
        return _record_cast(x, dtype=dtype, memory_format=order)
    if is_ours(device):
        source = to_host(x) if is_ours(x.device) else x
        with private.as_plain_tensors():
            return to_device(source.detach().to(dtype, memory_format=order), queue_of(device))
    source = to_host(x)
    fits = source.untyped_storage().nbytes() == source.nbytes and not (source.is_conj() or source.is_neg())
    return source.to(device, dtype, copy=not fits, memory_format=order)


@_kernel(aten.clone.default)
def _clone(x: torch.Tensor, *, memory_format: Any = None) -> Any:
    if is_plain(x):
        return _record_clone(x, memory_format=memory_format)
    return to_device(to_host(x).clone(memory_format=memory_format or torch.preserve_format), queue_of(x.device))


@_kernel(aten.copy_.default)
def _copy(target: torch.Tensor, source: Any, non_blocking: bool = False) -> Any:
    if not isinstance(source, torch.Tensor):
        return target.fill_(source)
    if not is_ours(target.device):
        return target.copy_(to_host(source))
    if torch.broadcast_shapes(target.shape, source.shape) != target.shape if target.shape != source.shape else False:
        raise RuntimeError(f"output with shape {list(target.shape)} doesn't match the shape {list(source.shape)}")
    if not target.is_contiguous() and any(
        n > 1 and not step for n, step in zip(target.shape, target.stride(), strict=True)
    ):
        raise RuntimeError("more than one element of the written-to tensor refers to a single memory location")
    if _stays(source, target.device, target.dtype) and is_plain(target):
        return _record_copy(target, source)
    source = to_host(source) if is_ours(source.device) else source
    with lock:
        storage = storage_of(target)
        layout = storage.value.layout
        if layout.is_that_of(target) and not (target.is_conj() or target.is_neg()):
            data = from_torch(source.to(target.dtype).expand(target.shape))
            storage.value = layout.queue.copy_of(layout, data)
        elif is_plain(target):
            _record_copy(target, to_device(source.to(target.dtype), layout.queue))
        else:
            transfers.overwrite(target, source)
    return target


@_kernel(private.aten("_local_scalar_dense"))
def _item(x: torch.Tensor) -> Any:
    return to_host(x).item()


@_kernel(aten.equal.default)
def _equal(x: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(x.shape == other.shape and torch.eq(x, other).all())


@_kernel(aten.is_set_to.default)
def _is_set_to(x: torch.Tensor, other: torch.Tensor) -> bool:
    return bool((x.data_ptr(), x.shape, x.stride()) == (other.data_ptr(), other.shape, other.stride()))


@_kernel(aten.record_stream.default)
def _record_stream(*_: object) -> None:
    """There is one stream."""


def _reach(shape: Ints, strides: Ints) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@_kernel(aten.empty.memory_format)
def _empty(shape: Ints, *, dtype: Any = None, device: Any, memory_format: Any = None, **_: Any) -> Any:
    if dtype is None or _is_computed_in(dtype):
        return _record_empty(shape, dtype=dtype, device=device, memory_format=memory_format)
    return to_device(
        torch.empty(shape, dtype=dtype, device="cpu", memory_format=memory_format).zero_(), queue_of(device)
    )


@_kernel(aten.empty_strided.default)
def _empty_strided(shape: Ints, strides: Ints, *, dtype: Any = None, device: Any, **_: Any) -> Any:
    if dtype is None or _is_computed_in(dtype):
        made = _record_strided(shape, strides, dtype=dtype, device=device)
        if made.stride() == tuple(strides):
            return made
    flat = _empty([_reach(shape, strides)], dtype=dtype, device=device)
    return private.set_storage(flat, flat.untyped_storage(), 0, shape, strides)


@_kernel(aten.resize_.default)
def _resize(x: torch.Tensor, shape: Ints, *, memory_format: Any = None) -> Any:
    """A storage that must grow is replaced, and its other views keep the old one."""
    if x.shape == tuple(shape) and memory_format is None:
        return x
    like = torch.empty(shape, dtype=x.dtype, device="meta", memory_format=memory_format)
    storage, offset = storage_of(x), x.storage_offset()
    held, needed = storage.nbytes() // x.itemsize, offset + like.numel()
    if not held and not offset:
        storage = _empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format).untyped_storage()
    elif like.numel() and needed > held:
        storage = torch.cat([x.as_strided((held,), (1,), 0), x.new_empty(needed - held)]).untyped_storage()
    return private.set_storage(x, storage, offset, shape, like.stride())


@_kernel(aten.set_.source_Storage_storage_offset)
def _set(x: torch.Tensor, storage: Storage, offset: int, shape: Ints, strides: Ints = ()) -> Any:
    strides = strides or row_major(shape)
    if storage.device != x.device:
        raise transfers.mixed_devices(x.device, storage.device)
    if math.prod(shape) and (offset + _reach(shape, strides)) * x.itemsize > storage.nbytes():
        raise RuntimeError(f"the sizes {list(shape)} reach beyond a storage of {storage.nbytes()} bytes")
    private.set_storage(x, storage, offset, shape, strides)
    layout = storage.value.layout
    if layout.dtype == torch.uint8 != x.dtype and not layout.nbytes % x.itemsize:  # As after `torch.load`.
        whole = torch.empty(0, dtype=x.dtype, device="cpu").set_(on_host(storage.value).untyped_storage())
        fills = whole.nbytes == x.nbytes and Layout.like(layout.queue, x).is_that_of(x)
        storage.value = transfers.value_from(whole.as_strided(shape, strides) if fills else whole, layout.queue)
    return x


@_kernel(aten.set_.source_Storage)
def _set_to_storage(x: torch.Tensor, storage: Storage) -> Any:
    return _set(x, storage, 0, [storage.nbytes() // x.itemsize])


@_kernel(aten.set_.source_Tensor, aten.set_.default)
def _set_to_tensor(x: torch.Tensor, source: torch.Tensor | None = None) -> Any:
    source = x.new_empty(0) if source is None else source
    return _set(x, source.untyped_storage(), source.storage_offset(), source.shape, source.stride())
