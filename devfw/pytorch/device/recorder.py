"""The kernel of an op that the table has. Its `__call__` is what every op of a model costs."""

import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch

from devfw.errors import Unsupported
from devfw.lowering.table import RANDOM
from devfw.program import Ref
from devfw.pytorch import private
from devfw.pytorch.device import draws, host, schemas, transfers
from devfw.pytorch.device.fragments import Call, Fragment, fragment_of
from devfw.pytorch.device.queue import Queue, lock
from devfw.pytorch.device.storage import Layout, Storage, new_tensor, queue_of
from devfw.pytorch.device.tape import Value
from devfw.pytorch.functional import bound_arguments
from devfw.pytorch.values import torch_type

_MOST_FRAGMENTS = 8192  # Of one op. Generating text adds a few with every length.
_SHAPED_BY_FLOATS = ("range", "upsample")
_PLAIN = frozenset({int, type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format})
_NO_TENSORS = _PLAIN | {bool, float, list, tuple}

_Tensor, _default_type, _value_of = torch.Tensor, torch.get_default_dtype, operator.attrgetter("value")


def gather(items: Iterable[Any], key: list[Any], storages: list[Any], floats: list[float]) -> None:
    """Raises `AttributeError` at a tensor that lies elsewhere."""
    for item in items:
        kind = type(item)
        if kind is _Tensor or (kind not in _NO_TENSORS and isinstance(item, _Tensor)):
            storages.append(storage := item.untyped_storage())
            key += storage.value.layout, item.shape, item.stride(), item.storage_offset(), item.dtype, item.is_conj()
        elif kind in _PLAIN:
            key.append(item)
        elif kind is float:
            key.append(float)
            floats.append(item)
        elif kind is list or kind is tuple:
            key.append(len(item))
            gather(item, key, storages, floats)
        elif kind is bool or kind is complex:
            key.append(repr(item))  # Or else True would pass for 1.
        else:
            key.append(kind)  # A generator.


class Recorder:
    """Records `op` as the entry `name`, which gives as its last results what `op` writes."""

    def __init__(self, op: Any, name: str) -> None:
        self._op, self._name, self._draws = op, name, name in RANDOM
        # torch checks the parameters of a distribution, so each value is a call of its own.
        self._floats_vary = not (self._draws or any(word in name for word in _SHAPED_BY_FLOATS))
        self._gives_nothing = not private.schema(op).returns
        self._gives_self = not (self._gives_nothing or schemas.fresh_count(op))
        self._known: dict[Hashable, Fragment | str] = {}  # Or why the call runs on the host.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        key: list[Any] = [_default_type()]
        storages: list[Storage] = []
        floats: list[Any] = []
        with lock:
            try:
                gather(args, key, storages, floats)
                if kwargs:
                    key += kwargs
                    gather(kwargs.values(), key, storages, floats)
            except AttributeError:
                args, kwargs = transfers.adopted(self._op, args, kwargs)
                return self(*args, **kwargs)
            if not self._floats_vary:
                key += map(repr, floats)
                floats = []
            fragment = self._known.get(tuple(key)) or self._learn(tuple(key), args, kwargs)
            if type(fragment) is Fragment:
                queue, form, numbers, layouts, returns = fragment
                written = form.written
                if len(written) > 1 and len({storages[at] for at in written}) < len(written):
                    return self._one_write_at_a_time(args, kwargs)
                operands = list(map(_value_of, storages))
                if self._draws:
                    operands.append(draws.next_key(queue, draws.generator_among(args, kwargs)))
                floats += numbers
                results = queue.record(form, operands, floats, layouts) if layouts else _now(fragment, operands, floats)
                if written:
                    for at, value in zip(written, results[-len(written) :], strict=True):
                        storages[at].value = value
                    if self._gives_self or self._gives_nothing:
                        return args[0] if self._gives_self else None
                if type(returns) is Ref:
                    return new_tensor(results[0])
                return schemas.nested(lambda x: new_tensor(results[x.id]) if type(x) is Ref else x, returns)
        return host.run(self._op, args, kwargs, str(fragment))

    def _learn(self, key: Hashable, args: Sequence[Any], kwargs: dict[str, Any]) -> Fragment | str:
        tensors = [leaf for leaf in schemas.leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if len(self._known) >= _MOST_FRAGMENTS:
            self._known.clear()
        found: Fragment | str = "it takes memory as another type than it was written in"
        if all(tensor.untyped_storage().value.layout.shows(tensor.dtype) for tensor in tensors):
            try:
                call = Call(self._op, self._name, args, kwargs, self._floats_vary)
                found = fragment_of(call, _queue_of(tensors, kwargs))
            except Unsupported as error:
                found = str(error)
        self._known[key] = found
        return found

    def _one_write_at_a_time(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """For views of one storage, such as the parameters of a model that keeps them in one flat buffer."""
        named = bound_arguments(self._op, args, kwargs)
        targets = schemas.targets(self._op, named)
        copies = {id(target): target.clone() for target in targets}
        args, kwargs = schemas.nested(lambda leaf: copies.get(id(leaf), leaf), (args, kwargs))
        result = self(*args, **kwargs)
        for target in targets:
            target.copy_(copies[id(target)])
        return result


def _queue_of(tensors: Sequence[torch.Tensor], kwargs: dict[str, Any]) -> Queue:
    devices = list(dict.fromkeys(tensor.device for tensor in tensors))
    if len(devices) > 1:
        raise transfers.mixed_devices(*devices[:2])
    return queue_of(devices[0] if devices else kwargs["device"])


def _now(fragment: Fragment, operands: list[Value], numbers: Sequence[Any]) -> list[Value]:
    """For an op whose results have sizes that depend on the data. It has a tape of its own."""
    queue = fragment.queue
    queue.flush()
    unknown = [Layout.of(queue, (0,), torch.uint8)] * len(fragment.form.results)
    found = [queue.computed(value) for value in queue.record(fragment.form, operands, numbers, unknown)]
    return [queue.holding(Layout.of(queue, data.shape, torch_type(data.dtype)), data) for data in found]
