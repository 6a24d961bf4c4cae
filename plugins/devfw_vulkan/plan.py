"""The handle: one graph made ready on one device, and the calls to it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from devfw import Device, DeviceTensor, Store
from devfw.ir import Graph, Node
from devfw.ir.dtypes import Array
from devfw.kit import Buffer, Schedule
from devfw_vulkan import steps
from devfw_vulkan.choices import Chooser
from devfw_vulkan.context import Context, refuse_if_forked
from devfw_vulkan.driver.commands import COPY, HOST, SHADER, Commands, Stream, either
from devfw_vulkan.driver.memory import Region
from devfw_vulkan.driver.transfer import upload
from devfw_vulkan.launch import FAULT_FLAG
from devfw_vulkan.placement import Placement
from devfw_vulkan.recording import Recorder
from devfw_vulkan.tensors import Pool, VulkanTensor

Tensor = Array | DeviceTensor
Copies = list[tuple[Region, Region]]


class Job(NamedTuple):
    """What a plan is made from. The tuner makes many plans from one."""

    context: Context
    name: Device
    graph: Graph
    scheduled: Schedule
    store: Store


class Plan:
    def __init__(self, job: Job, chooser: Chooser, *, persist: bool = True) -> None:
        self.job, self.chooser, self._device = job, chooser, job.context.device
        self.stages = steps.stages(job.scheduled, chooser)
        job.context.pipelines.compile((step.shader for stage in self.stages for step in stage), persist=persist)
        self._placement = Placement(self._device, chooser.device, job.scheduled, self.stages)
        self.stream = Stream(self._device)
        try:
            self._prepare()
            self._device.physical.instance.raise_complaints()
        except BaseException:
            self.close()
            raise

    def _prepare(self) -> None:
        job, placement = self.job, self._placement
        placement.place_weights(job.store)
        placement.place_state(job.store, job.graph, job.name)
        placement.place_activations()
        self.recorder = Recorder(job.context, self.chooser.device, placement, self.stages)
        self._inputs = list(map(self._host_side, job.graph.inputs, job.scheduled.inputs))
        self._outputs = list(map(self._host_side, job.graph.outputs, job.scheduled.outputs))
        self._to_flush = {region.allocation for region in placement.inbox.values() if not region.allocation.coherent}
        self._to_invalidate = {
            region.allocation for region in placement.outbox.values() if not region.allocation.coherent
        }
        self._fault = placement.outbox[FAULT_FLAG].bytes.view(np.uint32)
        self._clear_fault()
        first = self._head(self.stream.commands(), self._staged(list(placement.inbox)))
        self._batches = self.recorder.record(self.stream, first)
        self._tail(self._batches[-1], self._read_back()).end()

    def _host_side(self, node: Node, buffer: Buffer) -> Array | VulkanTensor:
        """The array through which the host passes this input or output, or the tensor of a piece of state."""
        if buffer.role == "state":
            return self._placement.state[buffer]
        box = self._placement.inbox if buffer.role == "input" else self._placement.outbox
        return box[buffer].bytes.view(node.dtype).reshape(node.shape)

    def _staged(self, inputs: Sequence[Buffer]) -> Copies:
        inbox, regions = self._placement.inbox, self._placement.regions
        return [(inbox[buffer], regions[buffer]) for buffer in inputs if inbox[buffer] is not regions[buffer]]

    def _read_back(self) -> Copies:
        outbox, regions = self._placement.outbox, self._placement.regions
        return [(regions[buffer], region) for buffer, region in outbox.items() if buffer is not FAULT_FLAG]

    @staticmethod
    def _head(commands: Commands, copies: Copies) -> Commands:
        for source, destination in copies:
            commands.copy(source, destination)
        if copies:
            commands.barrier(COPY, SHADER)
        return commands

    @staticmethod
    def _tail(commands: Commands, copies: Copies) -> Commands:
        commands.barrier(SHADER, COPY)
        for source, destination in copies:
            commands.copy(source, destination)
        commands.barrier(either(SHADER, COPY), HOST)
        return commands

    def _clear_fault(self) -> None:
        self._fault[0] = 0
        self._placement.outbox[FAULT_FLAG].allocation.flush()

    def execute(self, inputs: Sequence[Tensor], on_device: bool = False) -> list[Tensor]:
        refuse_if_forked()
        resident: dict[Buffer, VulkanTensor] = {}
        for given, own, buffer in zip(inputs, self._inputs, self.job.scheduled.inputs, strict=True):
            if given is own:
                continue
            if isinstance(given, VulkanTensor) and given.owner is self._device:
                resident[buffer] = given
            elif isinstance(own, VulkanTensor):
                upload(self._device, [(own.region, given.__array__)])
            else:
                own[...] = given
        for allocation in self._to_flush:
            allocation.flush()

        kept: dict[int, VulkanTensor] = {}
        if resident or on_device:
            kept = {position: pool.take() for position, pool in self._pools.items()} if on_device else {}
            self.stream.run(self._rerouted(resident, kept))
        else:
            self.stream.run(self._batches)

        for allocation in self._to_invalidate:
            allocation.invalidate()
        self._device.physical.instance.raise_complaints()
        if code := self._fault[0]:
            self._clear_fault()
            raise self.recorder.faults.error(code)
        return [
            kept.get(position) or (own if isinstance(own, VulkanTensor) else own.copy())
            for position, own in enumerate(self._outputs)
        ]

    @cached_property
    def _pools(self) -> dict[int, Pool]:
        job = self.job
        return {
            position: Pool(job.name, self._device, node.shape, node.dtype, node.nbytes)
            for position, (node, buffer) in enumerate(zip(job.graph.outputs, job.scheduled.outputs, strict=True))
            if buffer.role == "output"
        }

    @cached_property
    def _bare(self) -> list[Commands]:
        """The stages without their copies in and out, between two buffers that are recorded again for each call."""
        head, body, tail = (
            self.stream.commands(),
            self.recorder.record(self.stream, self.stream.commands()),
            self.stream.commands(),
        )
        for commands in (head, body[-1], tail):
            commands.end()
        return [head, *body, tail]

    def _rerouted(self, resident: dict[Buffer, VulkanTensor], kept: dict[int, VulkanTensor]) -> list[Commands]:
        """The batches of a call that takes or gives tensors on the device."""
        regions, outputs, (head, *_, tail) = self._placement.regions, self.job.scheduled.outputs, self._bare
        incoming = [(tensor.region, regions[buffer]) for buffer, tensor in resident.items()]
        incoming += self._staged([buffer for buffer in self._placement.inbox if buffer not in resident])
        outgoing = [(regions[outputs[position]], tensor.region) for position, tensor in kept.items()]
        head.begin()
        self._head(head, incoming).end()
        tail.begin()
        self._tail(tail, outgoing or self._read_back()).end()
        return self._bare

    def close(self) -> None:
        self._inputs, self._outputs = [], []
        vars(self).pop("_pools", None)
        self.stream.close()
        self._placement.release()
