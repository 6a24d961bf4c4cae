"""The handle: one graph made ready on one device, and the calls to it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from devfw import Device, DeviceTensor, Store, kit
from devfw.ir import Graph, Node
from devfw.ir.dtypes import Array
from devfw.kit import Buffer, Kernel, Schedule
from devfw_vulkan.choices import Chooser
from devfw_vulkan.context import Context, refuse_if_forked
from devfw_vulkan.driver.commands import COPY, HOST, SHADER, Commands, Stream, either
from devfw_vulkan.driver.memory import Region
from devfw_vulkan.driver.transfer import fill, upload
from devfw_vulkan.outputs import LEAST_BYTES, Outputs
from devfw_vulkan.placement import Placement, Working
from devfw_vulkan.recording import Dispatch, Recorder
from devfw_vulkan.steps import Step, steps_of
from devfw_vulkan.tensors import Pool, VulkanTensor

Tensor = Array | DeviceTensor
Choice = tuple[Dispatch, ...]
Copies = list[tuple[Region, Region]]
Addresses = dict[Buffer, int]

_KEPT_ARRANGEMENTS = 256
# A tensor on the device is used where it lies if recording the dispatches for it takes less time than copying it.
_LENDING_DISPATCHES, _BYTES_A_DISPATCH = 8, 2 << 20


class Job(NamedTuple):
    """What a plan is made from. The tuner makes many plans from one."""

    context: Context
    name: Device
    graph: Graph
    scheduled: Schedule
    store: Store


class Plan:
    def __init__(self, job: Job, chooser: Chooser, *, persist: bool = True) -> None:
        self.job, self.chooser, self._device, self._persist = job, chooser, job.context.device, persist
        self._variants = [
            (kit.Variants[Choice](), partial(self._dispatches, kernel)) for kernel in job.scheduled.kernels
        ]
        # For each choice of all the kernels' variants that has come up: the stages, and the scratch space.
        self._arrangements: dict[tuple[Choice, ...], tuple[list[list[Dispatch]], dict[Kernel, list[int]]]] = {}
        self.placement = Placement(self._device, chooser.device, job.scheduled, job.store)
        self.pool = Pool.of(job.name, self._device, job.store)
        self._room = Outputs.of(self._device, job.store)
        self._serials: object = None  # Of the memory that the commands and the host's views are for.
        with contextlib.ExitStack() as self._closing:
            self._closing.callback(self._release)
            self.stream = self._closing.enter_context(contextlib.closing(Stream(self._device)))
            self.recorder = Recorder(job.context, chooser.device, self.placement)
            self._closing.callback(self.recorder.close)
            self.placement.place_state(job.graph, job.name)
            self.resize()
            self._fault = self.recorder.fault_flag.bytes.view(np.uint32)
            self._clear_fault()
            self._device.physical.instance.raise_complaints()
            self._closing = self._closing.pop_all()

    @property
    def stages(self) -> list[list[Step]]:
        return [[dispatch.step for dispatch in stage] for stage in self.recorder.stages]

    def resize(self) -> None:
        refuse_if_forked()
        self._choose_kernels()
        if not self.job.store.is_queued:  # `Queued` records for the tensors of each call.
            self._record(self.placement.take())

    def _dispatches(self, kernel: Kernel) -> Choice:
        return Dispatch.of(steps_of(kernel, self.chooser.later() if self._arrangements else self.chooser))

    def _choose_kernels(self) -> None:
        self._serials = None
        chosen = tuple([variants.get(make) for variants, make in self._variants])
        if chosen not in self._arrangements:
            of_kernel = dict(zip(self.job.scheduled.kernels, chosen, strict=True))
            if new := [dispatch for dispatches in chosen for dispatch in dispatches if dispatch.pipeline is None]:
                self.recorder.admit(new, persist=self._persist)
            if len(self._arrangements) > _KEPT_ARRANGEMENTS:
                self._arrangements.clear()
            scratch = {
                kernel: [x.size for x in first.scratch] for kernel, (first, *_) in of_kernel.items() if first.scratch
            }
            self._arrangements[chosen] = kit.stages(self.job.scheduled.levels, of_kernel.__getitem__), scratch
        self.recorder.stages, scratch = self._arrangements[chosen]
        self.placement.fit(scratch)

    def _record(self, memory: Working) -> None:
        """Record a call from the host's arrays to the host's arrays."""
        job, self._serials = self.job, None
        self.recorder.bind(memory)
        self._inputs = [
            self._host_side(*pair, memory) for pair in zip(job.graph.inputs, job.scheduled.inputs, strict=True)
        ]
        self._outputs = [
            self._host_side(*pair, memory) for pair in zip(job.graph.outputs, job.scheduled.outputs, strict=True)
        ]
        self._large = {
            position: (buffer, own)
            for position, (buffer, own) in enumerate(zip(job.scheduled.outputs, self._outputs, strict=True))
            if isinstance(own, np.ndarray) and own.nbytes >= LEAST_BYTES
        }
        copied = sum(own.nbytes for own in (*self._inputs, *self._outputs) if isinstance(own, np.ndarray))
        self._lends = sum(map(len, self.recorder.stages)) <= _LENDING_DISPATCHES + copied // _BYTES_A_DISPATCH
        self._record_batches({}, memory)
        self._serials = memory.serials

    def _record_batches(self, lent: Addresses, memory: Working) -> None:
        """The shaders find the inputs and outputs in `lent` there, and the others are passed through the host."""
        place = self.placement
        self._lent: Addresses | None = None
        self.recorder.lend([lent.get(buffer) or place.region(buffer, memory).address for buffer in place.lent])
        self.stream.reset()
        self._delivery = self.stream.commands().end() if self._large else None
        self._bare: list[Commands] = []
        first = self._head(self.stream.commands(), self._staged([x for x in place.inputs if x not in lent], memory))
        self._batches = self.recorder.record(self.stream, first)
        self._tail(self._batches[-1], self._read_back(memory, lent)).end()
        self._lent = lent

    def _host_side(self, node: Node, buffer: Buffer, memory: Working) -> Array | VulkanTensor:
        """The array through which the host passes this input or output, or the tensor of a piece of state."""
        if buffer.role == "state":
            return self.placement.state[buffer]
        return self.placement.boxed(buffer, memory).bytes.view(node.dtype).reshape(kit.now(node.shape))

    def _staged(self, inputs: Sequence[Buffer], memory: Working) -> Copies:
        place = self.placement
        return [] if place.is_direct else [(place.boxed(x, memory), place.region(x, memory)) for x in inputs]

    def _read_back(self, memory: Working, lent: Iterable[Buffer] = ()) -> Copies:
        place = self.placement
        apart = {*lent, *place.direct_outputs, *(buffer for buffer, _ in self._large.values())}
        return [(place.region(x, memory), place.boxed(x, memory)) for x in place.outputs if x not in apart]

    def _deliver(self, commands: Commands, memory: Working) -> dict[int, Array]:
        """Record the copies of the large outputs, and give those that go straight into arrays for the caller."""
        arrays = {}
        commands.begin()
        for position, (buffer, own) in self._large.items():
            destination = self.placement.boxed(buffer, memory)
            if lent := self._room.lend(own, len(self._large)):
                destination, arrays[position] = lent
            commands.copy(self.placement.region(buffer, memory), destination)
        commands.barrier(COPY, HOST)
        commands.end()
        return arrays

    @staticmethod
    def _head(commands: Commands, copies: Copies) -> Commands:
        for source, destination in copies:
            commands.copy(source, destination)
        if copies:
            commands.barrier(COPY, SHADER)
        return commands

    @staticmethod
    def _tail(commands: Commands, copies: Copies) -> Commands:
        if copies:
            commands.barrier(SHADER, COPY)
        for source, destination in copies:
            commands.copy(source, destination)
        commands.barrier(either(SHADER, COPY), either(SHADER, COPY, HOST))
        return commands

    def _clear_fault(self) -> None:
        self._fault[0] = 0
        self.recorder.fault_flag.allocation.flush()

    def raise_faults(self) -> None:
        """Those of the call that has just ended."""
        self.recorder.fault_flag.allocation.invalidate()
        self._device.physical.instance.raise_complaints()
        if code := self._fault[0]:
            self._clear_fault()
            raise self.recorder.faults.error(code)

    def execute(self, inputs: Sequence[Tensor], on_device: bool = False) -> list[Tensor]:
        refuse_if_forked()
        memory = self.placement.take()
        if memory.serials != self._serials:  # Another plan has outgrown it.
            self._record(memory)
        resident: dict[Buffer, VulkanTensor] = {}
        first_state = []
        for given, own, buffer in zip(inputs, self._inputs, self.job.scheduled.inputs, strict=True):
            if given is own:
                continue
            # Here and below, the tests avoid `isinstance` of an abstract class, which is slow enough to show in a call.
            if type(given) is VulkanTensor and given.owner is self._device:
                resident[buffer] = given
            elif isinstance(own, np.ndarray):
                fill(own, given)
            else:
                first_state.append((own.region, given.__array__))
        if first_state:
            upload(self._device, first_state)
        for region in memory.inbox.regions:
            region.allocation.flush()

        kept = self._on_device() if on_device else {}
        if self._lends:
            lent = {buffer: tensor.address for buffer, tensor in resident.items()}
            lent |= {self.job.scheduled.outputs[position]: tensor.address for position, tensor in kept.items()}
            if lent != self._lent:
                self._record_batches(lent, memory)
        is_rerouted = (resident or on_device) and not self._lends
        batches = self._rerouted(resident, kept, memory) if is_rerouted else self._batches
        given_out: Mapping[int, Tensor] = kept
        if self._delivery and not on_device:
            given_out, batches = self._deliver(self._delivery, memory), [*batches, self._delivery]
        self.stream.run(batches)

        for region in memory.outbox.regions:
            region.allocation.invalidate()
        self.raise_faults()
        return [
            given_out[position] if position in given_out else own.copy() if isinstance(own, np.ndarray) else own
            for position, own in enumerate(self._outputs)
        ]

    def _on_device(self) -> dict[int, VulkanTensor]:
        """A new tensor for each output that is not state."""
        tensors = {}
        self.pool.calls += 1
        for position, own in enumerate(self._outputs):
            if not isinstance(own, VulkanTensor):
                tensors[position] = self.pool.take(own.shape, own.dtype)
        return tensors

    def _rerouted(
        self, resident: dict[Buffer, VulkanTensor], kept: dict[int, VulkanTensor], memory: Working
    ) -> list[Commands]:
        """The batches of a call that takes or gives tensors on the device. Its copies are recorded for each call."""
        if not self._bare:
            head, body, tail = (
                self.stream.commands(),
                self.recorder.record(self.stream, self.stream.commands()),
                self.stream.commands(),
            )
            self._bare = [head.end(), *body[:-1], body[-1].end(), tail.end()]
        place, outputs, (head, *_, tail) = self.placement, self.job.scheduled.outputs, self._bare
        incoming = [(tensor.region, place.region(buffer, memory)) for buffer, tensor in resident.items()]
        incoming += self._staged([buffer for buffer in place.inputs if buffer not in resident], memory)
        outgoing = [(place.region(outputs[position], memory), tensor.region) for position, tensor in kept.items()]
        head.begin()
        self._head(head, incoming).end()
        tail.begin()
        self._tail(tail, outgoing or self._read_back(memory)).end()
        return self._bare

    def _release(self) -> None:
        self._inputs, self._outputs, self._large = [], [], {}
        for holder in (self._variants, self._arrangements):
            holder.clear()
        if not self.job.store.is_queued:
            self.pool.release()
        del self.pool, self._room
        self.placement.release()

    def close(self) -> None:
        self._closing.close()
