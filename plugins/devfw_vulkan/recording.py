"""Recording a plan's stages into command buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from devfw.kit import IndexCheck, IndexFaults, ceil_div
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.context import Context
from devfw_vulkan.driver.commands import SHADER, Commands, Stream
from devfw_vulkan.driver.memory import Memory
from devfw_vulkan.driver.transfer import upload
from devfw_vulkan.launch import AddressWord, Launch, Word
from devfw_vulkan.placement import Placement
from devfw_vulkan.steps import Stage, Step

# A desktop's watchdog resets a GPU that is busy with one submit for about two seconds. This much work for each compute
# unit takes a slow integrated GPU a few tenths of one. A byte moved counts as ten operations.
WORK_PER_UNIT = 4e9


class Recorder:
    def __init__(self, context: Context, limits: Capabilities, placement: Placement, stages: Sequence[Stage]) -> None:
        self._context, self._limits, self._placement, self._stages = context, limits, placement, stages
        self._budget = WORK_PER_UNIT * limits.units
        self.faults = IndexFaults()
        launches = [step.launch for stage in stages for step in stage]
        self._words = {launch: [self._resolve(word) for word in launch.words] for launch in launches}
        self._spill([launch for launch in launches if len(launch.words) > limits.push_words - 2])

    def _resolve(self, word: Word) -> int:
        if isinstance(word, AddressWord):
            return self._placement.regions[word.buffer].address >> word.shift & 0xFFFFFFFF
        if isinstance(word, IndexCheck):
            return self.faults.number(word)
        return word

    def _spill(self, launches: Sequence[Launch]) -> None:
        pushed = self._limits.push_words - 2
        rests = [np.array(self._words[launch][pushed:], np.uint32) for launch in launches]
        regions = self._placement.allocate([rest.nbytes for rest in rests], Memory.DEVICE)
        upload(self._context.device, [(region, rest.copy) for region, rest in zip(regions, rests, strict=True)])
        for launch, region in zip(launches, regions, strict=True):
            self._words[launch][pushed:] = [region.address & 0xFFFFFFFF, region.address >> 32]

    def add(self, step: Step, stream: Stream, batches: list[Commands], spent: float) -> float:
        """Record `step`, in new batches as the last fills. Takes and gives the work `spent` in the last batch."""
        pipelines, words = self._context.pipelines, self._words[step.launch]
        padding = [0] * (self._limits.push_words - len(words))
        groups, work = step.launch.groups, max(1, step.flops + 10 * (step.nbytes + step.launch.rereads))
        size = min(self._limits.workgroups, ceil_div(groups, math.ceil(work / self._budget)))
        for first in range(0, groups, size):
            count = min(size, groups - first)
            if spent and spent + work * count / groups > self._budget:
                batches[-1].end()
                batches.append(stream.commands())
                spent = 0.0
            batches[-1].dispatch(pipelines[step.shader], pipelines.layout, [first, *words[1:], *padding], count)
            spent += work * count / groups
        return spent

    def record(self, stream: Stream, commands: Commands) -> list[Commands]:
        """Record every stage, from `commands` on. Each batch is one submit, and the last is left open."""
        batches, spent = [commands], 0.0
        for index, stage in enumerate(self._stages):
            if index:
                batches[-1].barrier(SHADER, SHADER)
            for step in stage:
                spent = self.add(step, stream, batches, spent)
        return batches
