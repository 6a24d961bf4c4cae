"""Recording a plan's stages into command buffers."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from devfw import OutOfMemory, kit
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.context import Context
from devfw_vulkan.driver import commands as driver
from devfw_vulkan.driver.commands import SHADER, Commands, Stream
from devfw_vulkan.driver.memory import Memory, Region, aligned
from devfw_vulkan.launch import FAULT_FLAG, AddressWord, Scratch, Word
from devfw_vulkan.placement import Placement, Working
from devfw_vulkan.steps import Step

_WORD = 0xFFFFFFFF
_write_address = struct.Struct("<Q").pack_into
# A desktop's watchdog resets a GPU that is busy with one submit for about two seconds. This much work for each compute
# unit takes a slow integrated GPU a few tenths of one. A byte moved counts as ten operations.
WORK_PER_UNIT = 4e9


class Dispatch:
    """A step with its parameters. Only those at the positions `varying` depend on the sizes."""

    def __init__(self, step: Step, scratch: Sequence[kit.Buffer]) -> None:
        self.step, self.scratch, launch = step, scratch, step.launch
        self.varying = {at: word for at, word in enumerate(launch.words) if isinstance(word, int) and kit.varies(word)}
        self.numbers = kit.reader([launch.groups, *self.varying.values()])
        self.groups = kit.now(launch.groups)
        self.group_work = max(1, kit.now(step.flops) + 10 * (step.nbytes + kit.now(launch.rereads))) / self.groups
        self.zeroed: dict[kit.Buffer, Region] = {}
        self.pipeline: Any = None
        self.words: Any = None
        self.pushed: Any = None  # `words`, or the first of them and the address of the rest.
        self.lent: list[tuple[Any, int, int]] = []  # The bytes of `words`, an offset, and which address goes there.
        self.version: object = None  # Of the memory that the addresses among `words` are for.

    @staticmethod
    def of(steps: Sequence[Step]) -> tuple[Dispatch, ...]:
        """For the steps of one kernel, which share its scratch space."""
        scratch = [buffer for step in steps for buffer in step.launch.buffers if isinstance(buffer, Scratch)]
        return tuple(Dispatch(step, list(dict.fromkeys(scratch))) for step in steps)


class Recorder:
    def __init__(self, context: Context, limits: Capabilities, placement: Placement) -> None:
        self._context, self._limits, self._placement = context, limits, placement
        self._budget = WORK_PER_UNIT * limits.units
        self._spill: Region | None = None
        self._spilled: list[Dispatch] = []
        self._lent: list[tuple[Any, int, int]] = []
        self.stages: list[list[Dispatch]] = []
        self.faults = kit.IndexFaults()

    @cached_property
    def fault_flag(self) -> Region:
        return self._placement.allocate([FAULT_FLAG.nbytes], Memory.HOST)[0]

    def admit(self, dispatches: Sequence[Dispatch], *, persist: bool) -> None:
        """Give new dispatches their pipelines, their weights and their zeros."""
        launches, pipelines = [dispatch.step.launch for dispatch in dispatches], self._context.pipelines
        pipelines.compile((dispatch.step.shader for dispatch in dispatches), persist=persist)
        self._placement.place_weights(buffer for launch in launches for buffer in launch.buffers)
        zeros = self._placement.zeros([buffer for launch in launches for buffer in launch.zeroed])
        for dispatch in dispatches:
            dispatch.zeroed = {buffer: zeros[buffer] for buffer in dispatch.step.launch.zeroed}
            dispatch.pipeline = pipelines[dispatch.step.shader]

    def bind(self, memory: Working) -> None:
        """Bring the parameters of every stage up to the present sizes and to `memory`."""
        version, room = (memory.serials, self._placement.moves), self._limits.push_words
        self._spilled, self._lent = [], []
        for stage in self.stages:
            for dispatch in stage:
                if dispatch.version != version:
                    words = [self._resolve(word, dispatch, memory) for word in dispatch.step.launch.words]
                    # The last two push constants are kept for the address of the rest.
                    dispatch.words = driver.words(words + [0] * (room - len(words)))
                    dispatch.pushed, dispatch.version = dispatch.words, version
                    dispatch.lent = self._lent_words(dispatch)
                words = dispatch.words
                dispatch.groups, *values = dispatch.numbers()
                for position, value in zip(dispatch.varying, values, strict=False):
                    words[position] = value & _WORD
                self._lent += dispatch.lent
                if len(dispatch.step.launch.words) > room - 2:
                    self._spilled.append(dispatch)

    def _lent_words(self, dispatch: Dispatch) -> list[tuple[Any, int, int]]:
        lent, raw = self._placement.lent, driver.raw(dispatch.words)
        return [
            (raw, 4 * position, lent[word.buffer])
            for position, word in enumerate(dispatch.step.launch.words)
            if isinstance(word, AddressWord) and not word.shift and word.buffer in lent
        ]

    def lend(self, addresses: Sequence[int]) -> None:
        """Complete the parameters with the addresses of a call's tensors. It follows `bind`."""
        for raw, offset, number in self._lent:
            _write_address(raw, offset, addresses[number])
        if self._spilled:
            self._write_spill(self._spilled)

    def _resolve(self, word: Word, dispatch: Dispatch, memory: Working) -> int:
        if isinstance(word, AddressWord):
            if word.buffer in self._placement.lent:
                return 0
            return self._region(word.buffer, dispatch, memory).address >> word.shift & _WORD
        return self.faults.number(word) if isinstance(word, kit.IndexCheck) else int(kit.now(word)) & _WORD

    def _region(self, buffer: kit.Buffer, dispatch: Dispatch, memory: Working) -> Region:
        if isinstance(buffer, Scratch):
            return self._placement.scratch(dispatch.step.kernel, dispatch.scratch.index(buffer), memory)
        own = self.fault_flag if buffer is FAULT_FLAG else dispatch.zeroed.get(buffer)
        return own or self._placement.region(buffer, memory)

    def _write_spill(self, dispatches: Sequence[Dispatch]) -> None:
        """Put the parameters beyond the push constants into memory that the host can write."""
        pushed, offset = self._limits.push_words - 2, 0
        rests = [np.frombuffer(driver.raw(dispatch.words), np.uint32)[pushed:] for dispatch in dispatches]
        nbytes = sum(aligned(rest.nbytes) for rest in rests)
        if self._spill is None or self._spill.size < nbytes:
            try:
                (self._spill,) = self._placement.allocate([nbytes], Memory.MAPPED)
            except OutOfMemory:
                (self._spill,) = self._placement.allocate([nbytes], Memory.HOST)
        for dispatch, rest in zip(dispatches, rests, strict=True):
            region, offset = self._spill.part(offset, rest.nbytes), offset + aligned(rest.nbytes)
            region.bytes[:] = rest.view(np.uint8)
            dispatch.pushed = driver.words([*dispatch.words[0:pushed], region.address & _WORD, region.address >> 32])
        self._spill.allocation.flush()

    def add(self, dispatch: Dispatch, stream: Stream, batches: list[Commands], spent: float) -> float:
        """Record `dispatch`, in new batches as the last fills. Takes and gives the work `spent` in the last batch."""
        groups, work, pushed = dispatch.groups, dispatch.group_work, dispatch.pushed
        if groups <= self._limits.workgroups and spent + work * groups <= self._budget:  # As nearly always.
            pushed[0] = 0
            batches[-1].dispatch(dispatch.pipeline, self._context.pipelines.layout, pushed, groups)
            return float(spent + work * groups)
        size = min(self._limits.workgroups, math.ceil(groups / math.ceil(work * groups / self._budget)))
        for first in range(0, groups, size):
            count, pushed[0] = min(size, groups - first), first
            if spent and spent + work * count > self._budget:
                batches[-1].end()
                batches.append(stream.commands())
                spent = 0.0
            batches[-1].dispatch(dispatch.pipeline, self._context.pipelines.layout, pushed, count)
            spent += work * count
        return spent

    def record(self, stream: Stream, commands: Commands) -> list[Commands]:
        """Record every stage, from `commands` on. Each batch is one submit, and the last is left open."""
        batches, spent = [commands], 0.0
        for index, stage in enumerate(self.stages):
            if index:
                batches[-1].barrier(SHADER, SHADER)
            for dispatch in stage:
                spent = self.add(dispatch, stream, batches, spent)
        return batches

    def close(self) -> None:
        vars(self).pop("fault_flag", None)
        self.stages, self._spill, self._spilled = [], None, []
