"""The handle: one graph, recorded once and replayed."""

import ctypes
import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from devfw import DeviceTensor, FallbackWarning, OutOfMemory, Store, Target
from devfw.ir import Constant, Graph, Node, ops
from devfw.ir.dtypes import BOOL, Array
from devfw.kit import index_out_of_range
from devfw_cuda import driver, kernels, tensors, worker
from devfw_cuda.options import Options
from devfw_cuda.rewrites import rewrite
from devfw_cuda.stream import Stream
from devfw_cuda.tensors import CudaTensor, Mailbox

Value = Array | DeviceTensor

_INTERRUPTED = (
    "another thread called torch.cuda.synchronize() while a CUDA graph was recorded, so inputs of this shape run "
    "slowly, without one. Have that thread synchronize its own stream, or pass options={'record': False}."
)

# torch aborts a forked child that frees a graph's memory. There, no plan is closed, and this set outlasts the exit.
_open: set["Plan"] = set()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: ctypes.pythonapi.Py_IncRef(ctypes.py_object(_open)))


def prepare(
    graph: Graph, target: Target, options: Options, store: Store, open_stream: Callable[[int], Stream] = Stream
) -> "Plan":
    def build() -> Plan | str:
        stream = store.get(Stream, partial(open_stream, target.device.index))
        with stream.entered(), stream.as_current(), worker.own_settings():
            try:
                return Plan(graph, target, options, store, stream)
            except torch.OutOfMemoryError as error:
                return ". ".join(str(error).split(". ")[1:3])  # No traceback keeps what was allocated.

    if isinstance(plan := worker.run(build), str):
        raise OutOfMemory(f"{target} is out of memory. {plan}. Try a smaller batch, or precision='fp16'.")
    _open.add(plan)
    return plan


class Plan:
    def __init__(self, graph: Graph, target: Target, options: Options, store: Store, stream: Stream) -> None:
        self._graph = graph = rewrite(graph, target, fusion=options.fusion)
        self._name, self._stream = target.device, stream
        self._checks = [node for node in graph.nodes if node.op == "checked"]
        constants = (node for node in graph.nodes if isinstance(node, Constant))
        self._weights: dict[Node, torch.Tensor] = {
            node: tensors.weight(node, store, stream.device) for node in constants
        }
        self._old_state: dict[int, CudaTensor] = {}
        self._new_state: dict[int, CudaTensor] = {}
        for name, (before, after) in graph.state.items():
            kind = graph.inputs[before].shape, graph.inputs[before].dtype
            piece = store.get(("state", name, kind), partial(CudaTensor, self._name, *kind, stream))
            self._old_state[before] = self._new_state[after] = piece
        self._given = [position for position in range(len(graph.inputs)) if position not in self._old_state]
        self._returned = [position for position in range(len(graph.outputs)) if position not in self._new_state]
        flags = ops.placeholder((len(self._checks),), BOOL)
        self._inbox = Mailbox([graph.inputs[position] for position in self._given], stream)
        self._outbox = Mailbox([*(graph.outputs[position] for position in self._returned), flags], stream)
        self._send = stream.copier(self._inbox.gpu, self._inbox.host)
        self._fetch = stream.copier(self._outbox.host, self._outbox.gpu)

        # The libraries choose and load their kernels in a first run, which must leave the model's state alone.
        self._compute({piece: torch.zeros_like(piece.tensor) for piece in self._old_state.values()})
        work = partial(self._compute, {piece: piece.tensor for piece in self._old_state.values()})
        self._replay: Callable[[], None] = partial(worker.run, partial(_unrecorded, work, stream))
        if options.record:
            try:
                self._replay = stream.record(work)
            except driver.Interrupted:
                warnings.warn(_INTERRUPTED, FallbackWarning, stacklevel=1)

    def _compute(self, state: dict[CudaTensor, torch.Tensor]) -> None:
        graph, (*boxes, flags) = self._graph, self._outbox.tensors
        inputs = dict(zip(self._given, self._inbox.tensors, strict=True))
        inputs |= {position: state[piece] for position, piece in self._old_state.items()}
        known = self._weights | {node: inputs[position] for position, node in enumerate(graph.inputs)}
        outputs = kernels.run(graph, known, dict(zip(self._checks, flags, strict=True)))
        for position, box in zip(self._returned, boxes, strict=True):
            box.copy_(outputs[position])
        _commit([(state[piece], outputs[position]) for position, piece in self._new_state.items()])

    def execute(self, inputs: Sequence[Value], on_device: bool) -> list[Value]:
        worker.refuse_if_forked()
        stream, outbox = self._stream, self._outbox
        outputs: dict[int, Value] = dict(self._new_state)
        with stream.entered():
            self._receive(inputs)
            self._replay()
            if on_device:
                outputs |= self._kept()
                if self._checks:
                    stream.copier(outbox.host_bytes[-1], outbox.tensors[-1])()
            else:
                self._fetch()
        if self._checks and outbox.arrays[-1].any():
            check = self._checks[outbox.arrays[-1].argmax()]
            raise index_out_of_range(check.source, check.attrs["size"])
        if not on_device:
            outputs |= {position: array.copy() for position, array in zip(self._returned, outbox.arrays, strict=False)}
        return [outputs[position] for position in range(len(outputs))]

    def _receive(self, inputs: Sequence[Value]) -> None:
        resident = []
        for position, array, box in zip(self._given, self._inbox.arrays, self._inbox.tensors, strict=True):
            if isinstance(value := inputs[position], CudaTensor):
                resident.append((box, value.tensor))
            else:
                array[...] = value
        if len(resident) < len(self._given):
            self._send()
        for box, tensor in resident:
            self._stream.copier(box, tensor)()
        for position, piece in self._old_state.items():
            if (value := inputs[position]) is not piece:
                with self._stream.as_current():
                    tensors.fill(piece.tensor, np.asarray(value))

    def _kept(self) -> dict[int, Value]:
        kept: dict[int, Value] = {}
        for position, box in zip(self._returned, self._outbox.tensors, strict=False):
            node = self._graph.outputs[position]
            try:
                with self._stream.as_current():  # Memory freed on another stream may still be in use there.
                    kept[position] = output = CudaTensor(self._name, node.shape, node.dtype, self._stream)
            except torch.OutOfMemoryError as error:
                raise OutOfMemory(f"{self._name} has no room for an output. Drop some device tensors.") from error
            self._stream.copier(output.tensor, box)()
        return kept

    def close(self) -> None:
        def release() -> None:
            _open.remove(self)
            stream = self._stream
            with stream.entered():
                vars(self).clear()
                stream.release_memory()

        worker.clean_up(release)


def _unrecorded(work: Callable[[], None], stream: Stream) -> None:
    with stream.as_current(), worker.own_settings():
        work()


def _commit(updates: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Write each new value over its piece of state. One may be a view of any piece, or its own, updated in place."""
    pieces = {piece.untyped_storage().data_ptr() for piece, _ in updates}
    pending = [
        (piece, new.clone() if new.untyped_storage().data_ptr() in pieces else new)
        for piece, new in updates
        if not (new.data_ptr() == piece.data_ptr() and new.is_contiguous())
    ]
    for piece, new in pending:
        piece.copy_(new)
