"""A graph made ready to run: its steps linked to an arena and to packed weights, as one job for the pool."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from devfw import Device, DeviceTensor, Store, kit
from devfw.ir import Constant, Graph
from devfw.ir.dtypes import INT64, UINT8, Array
from devfw.kit import Buffer, Kernel
from devfw_cpu import memory, weights
from devfw_cpu.codegen.jit import Routine
from devfw_cpu.compiler import CompiledStep, CpuPolicy, buffers_of, compile_kernel
from devfw_cpu.host import Machine
from devfw_cpu.kernels.step import Address, FaultCell, Packing, Parameter
from devfw_cpu.pool import Call, Job
from devfw_cpu.rewrites import fold_scale


class StateTensor(DeviceTensor):
    """State between calls. Unlike an array that is lent for a call, it is the backend's own to update in place."""

    def __init__(self, device: Device, value: Array) -> None:
        super().__init__(device, value.shape, value.dtype)
        self.array = memory.aligned_empty(value.shape, value.dtype)
        self.array[...] = value
        self.address = memory.address_of(self.array)

    def numpy(self) -> Array:
        return self.array.copy()


class Placed(NamedTuple):
    """A step, and the buffers that its slots stand for."""

    step: CompiledStep
    buffers: list[Buffer]
    kernel: Kernel


def _state_last(levels: list[list[Kernel]]) -> list[list[Kernel]]:
    """Put off the copies into state until the end, so that a call which fails leaves the old values."""

    def commits(kernel: Kernel) -> bool:
        return kernel.anchor is None and kernel.writes[0].place.buffer.role == "state"

    commits_last = [kernel for level in levels for kernel in level if commits(kernel)]
    return [*([kernel for kernel in level if not commits(kernel)] for level in levels), commits_last]


def _placed(kernel: Kernel, machine: Machine) -> list[Placed]:
    kernel = fold_scale(kernel)
    compiled = compile_kernel(kernel, machine)
    buffers = buffers_of(kernel) + [Buffer("temporary", *workspace) for workspace in compiled.workspaces]
    return [Placed(step, buffers, kernel) for step in compiled.steps]


def _constants(phases: list[list[Placed]]) -> Iterator[tuple[Constant, Packing | None]]:
    for placed in itertools.chain.from_iterable(phases):
        for parameter in placed.step.parameters:
            if isinstance(parameter, Address) and (constant := placed.buffers[parameter.slot].constant) is not None:
                yield constant, parameter.packing


class Plan:
    def __init__(self, graph: Graph, machine: Machine, device: Device, store: Store, *, fuse: bool) -> None:
        schedule = kit.schedule(kit.sum_single_columns(graph), CpuPolicy(fusion=fuse))
        self._device = device
        self._inputs, self._outputs = schedule.inputs, list(zip(schedule.outputs, graph.outputs, strict=True))
        self.phases = kit.stages(_state_last(schedule.levels), lambda kernel: _placed(kernel, machine))
        used = [[buffer for placed in phase for buffer in placed.buffers] for phase in self.phases]
        self._arena = kit.plan_memory(used, memory.CACHE_LINE)
        self._memory = memory.allocate(self._arena.size)
        self.weights = weights.prepare(_constants(self.phases), store, machine.threads)
        self._faults = kit.IndexFaults()
        external = dict.fromkeys(schedule.inputs + schedule.outputs)
        self._external = {buffer: number for number, buffer in enumerate(external)}
        self._link(machine.threads)

    def _link(self, threads: int) -> None:
        steps = [placed for phase in self.phases for placed in phase]
        starts = list(itertools.accumulate((len(placed.step.parameters) for placed in steps), initial=0))
        self._parameters = np.zeros(starts[-1], INT64)
        addresses = (memory.address_of(self._parameters) + 8 * start for start in starts)
        self.calls = [
            [Call(placed.step.routine.address, next(addresses), placed.step.tasks) for placed in phase]
            for phase in self.phases
        ]
        most_tasks = max((placed.step.tasks for placed in steps), default=1)
        scratch_bytes = max((placed.step.scratch_bytes for placed in steps), default=0)
        self.job = Job(self.calls, memory.aligned_empty((min(threads, most_tasks), scratch_bytes), UINT8))
        entries = [(parameter, placed.buffers) for placed in steps for parameter in placed.step.parameters]
        self._parameters[:] = [self._resolve(parameter, buffers) for parameter, buffers in entries]
        # The addresses of inputs, outputs and state are filled in for each call.
        patches = [
            (word, self._external[buffers[parameter.slot]], parameter.offset)
            for word, (parameter, buffers) in enumerate(entries)
            if isinstance(parameter, Address) and buffers[parameter.slot] in self._external
        ]
        self._patched, self._patch_sources, self._patch_offsets = np.array(patches, INT64).reshape(-1, 3).T.copy()

    def _resolve(self, parameter: Parameter, buffers: list[Buffer]) -> int:
        if isinstance(parameter, int):
            return parameter
        if isinstance(parameter, Address):
            return self._address(buffers[parameter.slot], parameter.packing) + parameter.offset
        if isinstance(parameter, Routine):
            return parameter.address
        if isinstance(parameter, kit.IndexCheck):
            return self._faults.number(parameter)
        return self.job.fault_address if isinstance(parameter, FaultCell) else memory.address_of(parameter)

    def _address(self, buffer: Buffer, packing: Packing | None) -> int:
        if buffer.constant is not None:
            array = self.weights[buffer.constant.key, packing].array
            assert array is not None
            return memory.address_of(array)
        offset = self._arena.offsets.get(buffer)
        return 0 if offset is None else memory.address_of(self._memory) + offset

    def _take(self, buffer: Buffer, value: Array | DeviceTensor) -> Array | StateTensor:
        if isinstance(value, StateTensor):
            return value
        array = np.asarray(value, order="C")
        return StateTensor(self._device, array) if buffer.role == "state" else array

    def run(self, inputs: Sequence[Array | DeviceTensor]) -> list[Array | DeviceTensor]:
        values = {buffer: self._take(buffer, value) for buffer, value in zip(self._inputs, inputs, strict=True)}
        for buffer, node in self._outputs:
            if buffer not in values:
                values[buffer] = np.empty(node.shape, node.dtype)
        addresses = np.array(
            [x.address if isinstance(x, StateTensor) else memory.address_of(x) for x in values.values()], INT64
        )
        self._parameters[self._patched] = addresses[self._patch_sources] + self._patch_offsets
        if fault := self.job.run():
            raise self._faults.error(fault)
        return [values[buffer] for buffer, _ in self._outputs]
