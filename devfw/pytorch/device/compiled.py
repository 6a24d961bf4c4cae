"""`torch.compile` on the device's tensors. A graph is recorded op by op once, and from then on as a whole.

The tape is the same either way, so graphs fuse with each other, with their backward passes and with eager code.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from devfw.pytorch import private
from devfw.pytorch.device import draws
from devfw.pytorch.device.queue import Queue, lock
from devfw.pytorch.device.recorder import gather
from devfw.pytorch.device.storage import Storage, is_ours, new_storage
from devfw.pytorch.device.tape import Passage, Value

_MOST_RECORDINGS = 256


class _Output(NamedTuple):
    """A view of storage number `storage`. Those of the arguments count first."""

    storage: int
    blank: Any
    place: tuple[Any, ...]


class _Recording(NamedTuple):
    """The passage reads `sources`: positions among the arguments' storages, constants, and keys.

    `stored` has the position among its operands and then its results of what each storage holds afterwards, if that is
    new. `outputs` has tensors as `_Output`s.
    """

    passage: Passage
    sources: Sequence[int | Value]
    stored: Sequence[tuple[int, int]]
    outputs: Sequence[Any]


class RecordedGraph:
    def __init__(self, graph: torch.fx.GraphModule, queue: Queue, strict: bool) -> None:
        self._graph, self._queue, self._strict = graph, queue, strict
        self._recordings: dict[Hashable, _Recording | None] = {}
        self._draws_on_the_host = any(map(_draws_on_the_host, graph.graph.nodes))

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        key, storages, floats = list[Any](), list[Storage](), list[float]()
        with lock:
            try:
                gather(args, key, storages, floats)
            except AttributeError:  # A tensor of the CPU, which may differ in every call.
                return self._op_by_op(args)
            numbers: dict[Storage, int] = {}
            known = (*key, *map(repr, floats), *[numbers.setdefault(storage, len(numbers)) for storage in storages])
            storages = list(numbers)
            self._queue.end_if_long()
            if known not in self._recordings:
                return self._learn(known, args, storages)
            recording = self._recordings[known]
            return self._op_by_op(args) if recording is None else self._replay(recording, storages)

    def _op_by_op(self, args: list[Any]) -> Sequence[Any]:
        with self._queue.uninterrupted(self._strict):
            return self._graph(*args)  # type: ignore[no-any-return]

    def _learn(self, known: Hashable, args: list[Any], storages: list[Storage]) -> Sequence[Any]:
        queue, before = self._queue, [storage.value for storage in storages]
        tape, mark, reads = queue.tape, queue.tape.mark(), queue.reads
        outputs = self._op_by_op(args)
        tensors = [output for output in outputs if isinstance(output, torch.Tensor)]
        stayed = queue.tape is tape and queue.reads == reads and all(x.device == queue.device for x in tensors)
        if len(self._recordings) >= _MOST_RECORDINGS:
            del self._recordings[next(iter(self._recordings))]
        if not stayed or self._draws_on_the_host:
            self._recordings[known] = None
        elif len(set(before)) == len(before):  # Or else it would not be known which of two storages is read.
            after = list(dict.fromkeys([*storages, *(x.untyped_storage() for x in tensors)]))
            changed = [at for at, storage in enumerate(after) if at >= len(before) or storage.value is not before[at]]
            passage, operands, places = tape.passage(mark, [after[at].value for at in changed])
            position = {value: at for at, value in enumerate(before)}
            numbers = {storage: at for at, storage in enumerate(after)}
            self._recordings[known] = _Recording(
                passage,
                [position.get(value, value) for value in operands],
                list(zip(changed, places, strict=True)),
                [_output(x, numbers) if isinstance(x, torch.Tensor) else x for x in outputs],
            )
        return outputs

    def _replay(self, recording: _Recording, storages: list[Storage]) -> Sequence[Any]:
        operands = [storages[x].value if type(x) is int else self._fixed(x) for x in recording.sources]
        values = [*operands, *self._queue.tape.repeat(recording.passage, operands)]
        for at, place in recording.stored:
            if at < len(storages):
                storages[at].value = values[place]
            else:
                storages.append(new_storage(values[place]))
        return [
            private.set_storage(x.blank(), storages[x.storage], *x.place) if type(x) is _Output else x
            for x in recording.outputs
        ]

    def _fixed(self, value: Any) -> Value:
        return draws.next_key(self._queue) if isinstance(value, draws.Key) else value


def _output(tensor: torch.Tensor, numbers: dict[Storage, int]) -> _Output:
    place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return _Output(numbers[tensor.untyped_storage()], private.blank_tensor(tensor.dtype, tensor.device), place)


def _draws_on_the_host(node: torch.fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    return not is_ours(private.pytree.tree_leaves(node.meta["val"])[0].device)
