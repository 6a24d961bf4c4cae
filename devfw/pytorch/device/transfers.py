"""Tensors on their way to the device and back."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from devfw.lowering.pairs import LOWERED_TYPES
from devfw.pytorch import private
from devfw.pytorch.device import schemas
from devfw.pytorch.device.queue import Queue, lock
from devfw.pytorch.device.storage import Layout, Storage, is_ours, new_storage, new_tensor, on_host, queue_of
from devfw.pytorch.device.tape import Value
from devfw.runtime.tensors import from_torch

_WHOLE_BYTES = 1 << 20  # A storage up to this size comes to the host whole, sooner than a view of it gets a plan.
_TAKE_HOST_INDICES = ("index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put")

lent: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()  # Through DLPack, by address.


def mixed_devices(first: torch.device, second: torch.device) -> RuntimeError:
    return RuntimeError(f"Expected all tensors to be on the same device, but found {first} and {second}")


def storage_of(tensor: torch.Tensor) -> Storage:
    """DLPack makes a storage of torch's own around the address."""
    storage = tensor.untyped_storage()
    if not hasattr(storage, "value"):
        if (origin := lent.get(storage.data_ptr())) is None:
            raise RuntimeError(f"this tensor of {tensor.device} was not made by devfw, and has no data")
        storage.value = origin.value
    return storage


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a graph can read the tensor. Any other only ever lies on the host, so copying it is no fallback."""
    layout = storage_of(tensor).value.layout
    return layout.shows(tensor.dtype) and layout.numpy_type in LOWERED_TYPES and not tensor.is_neg()


def to_host(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of the same sizes on the CPU, which shares no memory with any other."""
    value = storage_of(tensor).value
    if value.layout.nbytes > max(_WHOLE_BYTES, 2 * tensor.nbytes) and is_plain(tensor):
        return on_host(tensor.clone().untyped_storage().value)
    whole = on_host(value)
    if value.layout.is_that_of(tensor):
        return private.with_pending_signs(whole, tensor)
    return _view_of(whole.untyped_storage(), tensor)


def value_from(tensor: torch.Tensor, queue: Queue) -> Value:
    """A copy of a tensor of the CPU, or of any other of torch's devices."""
    return queue.copy_of(Layout.like(queue, tensor), from_torch(tensor))


def to_device(tensor: torch.Tensor, queue: Queue) -> torch.Tensor:
    return new_tensor(value_from(tensor, queue))


@contextlib.contextmanager
def _changed_on_the_host(storage: Storage) -> Iterator[Any]:
    with lock:
        whole = on_host(storage.value)
        yield whole.untyped_storage()
        storage.value = value_from(whole, storage.value.layout.queue)


def _view_of(storage: Any, like: torch.Tensor) -> torch.Tensor:
    view = torch.empty(0, dtype=like.dtype, device="cpu")
    return private.with_pending_signs(view.set_(storage, like.storage_offset(), like.shape, like.stride()), like)


def overwrite(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """`tensor.copy_(source)` by way of the host, for what the device cannot compute in."""
    with _changed_on_the_host(storage_of(tensor)) as storage:
        _view_of(storage, tensor).copy_(source)


def serve_storages() -> None:
    """`deepcopy`, `pickle` and `torch.save` work on storages, and torch would look for their memory."""

    def serve(name: str, ours: Callable[..., Any]) -> None:
        plain = getattr(torch.UntypedStorage, name)
        setattr(torch.UntypedStorage, name, lambda self, *args: (ours if is_ours(self.device) else plain)(self, *args))

    def read_file(storage: Storage, *args: Any) -> Storage:
        with _changed_on_the_host(storage) as copy:
            getattr(copy, private.READ_STORAGE)(*args)
        return storage

    def new(cls: type, *args: Any, plain: Any = torch.UntypedStorage.__new__, **kwargs: Any) -> Storage:
        if (device := kwargs.get("device")) is None or not is_ours(torch.device(device)):
            return plain(cls, *args, **kwargs)
        return restored(plain(cls, *args), str(torch.device(device)))

    torch.UntypedStorage.__new__ = staticmethod(new)
    serve("clone", lambda storage: new_storage(storage.value))
    serve("cpu", lambda storage: on_host(storage.value).untyped_storage())
    serve(private.WRITE_STORAGE, lambda storage, *args: getattr(storage.cpu(), private.WRITE_STORAGE)(*args))
    serve(private.READ_STORAGE, read_file)


def adopted(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """The arguments on the device. As with CUDA, only scalars and indices may come from the CPU."""
    tensors = [leaf for leaf in schemas.leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    ours = [tensor for tensor in tensors if is_ours(tensor.device)]
    narrow = any(x.ndim and x.is_floating_point() and x.dtype != torch.float64 for x in ours)
    takes_indices = op.overloadpacket.__name__ in _TAKE_HOST_INDICES

    def adopt(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if is_ours(leaf.device):
            storage_of(leaf)
            return leaf
        is_first = leaf is args[0]
        is_scalar = leaf.is_cpu and not leaf.ndim and not (is_first and schemas.is_mutable(op))
        if not (is_scalar or (takes_indices and not is_first and any(leaf is index for index in args[1]))):
            raise mixed_devices(ours[0].device, leaf.device)
        # Beside a larger tensor, a scalar's float64 counts for nothing, and many GPUs have none.
        return to_device(leaf.float() if narrow and leaf.dtype == torch.float64 else leaf, queue_of(ours[0].device))

    return schemas.nested(adopt, (args, kwargs))  # type: ignore[no-any-return]


def restored(storage: torch.UntypedStorage, location: str) -> Storage | None:
    """For `torch.load`. The bytes stay on the host until a tensor says of which type they are."""
    if location.partition(":")[0] != private.name_of_the_slot():
        return None
    queue, data = queue_of(torch.device(location)), torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.cpu())
    return new_storage(queue.holding(Layout.of(queue, data.shape, torch.uint8), data.numpy().copy()))
