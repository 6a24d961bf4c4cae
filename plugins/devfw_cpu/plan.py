"""A graph made ready to run: its steps linked to an arena and to packed weights, as one job for the pool."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from devfw import Device, DeviceTensor, Store, kit
from devfw.ir import Constant, Graph
from devfw.ir.dtypes import INT64, UINT8, Array
from devfw.kit import Buffer, Kernel
from devfw_cpu import memory
from devfw_cpu.codegen.jit import Routine
from devfw_cpu.compiler import Compiled, CompiledStep, Compiler, CpuPolicy
from devfw_cpu.deep import split_deep_products
from devfw_cpu.host import Machine
from devfw_cpu.integers.products import use_integers
from devfw_cpu.integers.rounding import shorten_rounding
from devfw_cpu.kernels.step import Address, Packing, Parameter
from devfw_cpu.pool import Call, Job
from devfw_cpu.rewrites import fold_scale
from devfw_cpu.weights import Weights

_WORKSPACE = -1  # The last of a call's addresses.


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
    step: CompiledStep
    compiler: Compiler


def _state_last(levels: list[list[Kernel]]) -> list[list[Kernel]]:
    """Put off the copies into state until the end, so that a call which fails leaves the old values."""

    def commits(kernel: Kernel) -> bool:
        return kernel.anchor is None and kernel.writes[0].place.buffer.role == "state"

    commits_last = [kernel for level in levels for kernel in level if commits(kernel)]
    return [*([kernel for kernel in level if not commits(kernel)] for level in levels), commits_last]


def _constants(compiler: Compiler, compiled: Compiled) -> Iterator[tuple[Constant, Packing | None]]:
    for _, parameter in itertools.chain.from_iterable(step.fixups for step in compiled.steps):
        if isinstance(parameter, Address) and parameter.slot < len(compiler.buffers):
            constant = compiler.buffers[parameter.slot].constant
            if constant is not None:
                yield constant, parameter.packing


class Plan:
    def __init__(self, graph: Graph, machine: Machine, device: Device, store: Store, *, fuse: bool) -> None:
        graph = split_deep_products(kit.sum_single_columns(graph))
        graph = use_integers(graph, machine.dot) if machine.integers else graph
        schedule = kit.schedule(graph, CpuPolicy(fusion=fuse))
        self._device, self._threads = device, machine.threads
        self._inputs, self._outputs = schedule.inputs, list(zip(schedule.outputs, graph.outputs, strict=True))
        levels = [[shorten_rounding(fold_scale(each)) for each in level] for level in _state_last(schedule.levels)]
        self._levels = [[Compiler(kernel, machine) for kernel in level] for level in levels]
        self._arena = kit.Arena(levels, memory.CACHE_LINE)
        self._workspace = store.get(memory.Workspace, memory.Workspace)
        self.weights, self._faults = Weights(store, machine.threads), kit.IndexFaults()
        external = dict.fromkeys(schedule.inputs + schedule.outputs)
        self._external = {buffer: number for number, buffer in enumerate(external)}
        self._seen: dict[Compiler, Compiled] = {}
        self.resize()

    def resize(self) -> None:
        compiled = {compiler: compiler.for_present_sizes() for level in self._levels for compiler in level}
        self.phases = kit.stages(self._levels, lambda each: [Placed(step, each) for step in compiled[each].steps])
        self.weights.add(
            pair
            for each, code in compiled.items()
            if self._seen.get(each) is not code
            for pair in _constants(each, code)
        )
        self._seen = compiled
        self._arena.fit({each.kernel: code.workspace_bytes for each, code in compiled.items() if code.workspace_bytes})
        self._shapes = [kit.now(node.shape) for _, node in self._outputs]
        try:
            self._link()
            self._workspace.take(self._arena.size)
        except MemoryError:
            self._arena.forget()
            raise

    def _link(self) -> None:
        """Everything but the addresses of inputs, outputs, state and working memory, which each call fills in."""
        steps = [placed for phase in self.phases for placed in phase]
        numbers = [placed.step.numbers() for placed in steps]
        starts = list(itertools.accumulate((len(each) - 2 for each in numbers), initial=0))
        words = [word for each in numbers for word in each[2:]]
        self._parameters = np.empty(len(words), INT64)
        first = memory.address_of(self._parameters)
        calls = (
            Call(placed.step.routine.address, first + 8 * start, each[0])
            for placed, start, each in zip(steps, starts, numbers, strict=False)
        )
        self.calls = [[next(calls) for _ in phase] for phase in self.phases]
        threads = min(self._threads, max((each[0] for each in numbers), default=1))
        scratch_bytes = max((each[1] for each in numbers), default=0)
        self.job = Job(self.calls, memory.aligned_empty((threads, scratch_bytes), UINT8))
        patches = []
        for (step, compiler), start in zip(steps, starts, strict=False):
            for position, parameter in step.fixups:
                base, offset = self._resolve(parameter, compiler)
                words[start + position] += offset
                if base is not None:
                    patches.append((start + position, base, words[start + position]))
        self._parameters[:] = words
        self._patched, self._patch_sources, self._patch_offsets = np.array(patches, INT64).reshape(-1, 3).T.copy()

    def _resolve(self, parameter: Parameter, compiler: Compiler) -> tuple[int | None, int]:
        """Which of a call's addresses the parameter counts from, if any, and what it adds."""
        if isinstance(parameter, Address):
            extra = parameter.slot - len(compiler.buffers)
            if extra >= 0:
                return _WORKSPACE, self._arena.offsets[compiler.kernel, extra]
            buffer = compiler.buffers[parameter.slot]
            if buffer.constant is not None:
                return None, self.weights.address(buffer.constant, parameter.packing)
            return (
                (self._external[buffer], 0) if buffer in self._external else (_WORKSPACE, self._arena.offsets[buffer])
            )
        if isinstance(parameter, Routine):
            return None, parameter.address
        if isinstance(parameter, kit.IndexCheck):
            return None, self._faults.number(parameter)
        return None, memory.address_of(parameter) if isinstance(parameter, np.ndarray) else self.job.fault_address

    def _take(self, buffer: Buffer, value: Array | DeviceTensor) -> Array | StateTensor:
        if isinstance(value, StateTensor):
            return value
        array = np.asarray(value, order="C")
        return StateTensor(self._device, array) if buffer.role == "state" else array

    def run(self, inputs: Sequence[Array | DeviceTensor]) -> list[Array | DeviceTensor]:
        values = {buffer: self._take(buffer, value) for buffer, value in zip(self._inputs, inputs, strict=True)}
        for (buffer, node), shape in zip(self._outputs, self._shapes, strict=True):
            if buffer not in values:
                values[buffer] = np.empty(shape, node.dtype)
        block = self._workspace.take(self._arena.size)
        addresses = np.array(
            [x.address if isinstance(x, StateTensor) else memory.address_of(x) for x in values.values()]
            + [block.address],
            INT64,
        )
        self._parameters[self._patched] = addresses[self._patch_sources] + self._patch_offsets
        if fault := self.job.run():
            raise self._faults.error(fault)
        return [values[buffer] for buffer, _ in self._outputs]
