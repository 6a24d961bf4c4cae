"""Timing each step of a plan on the GPU."""

import contextlib
import itertools
import time
from collections.abc import Sequence

import numpy as np

from devfw.kit import KernelTime
from devfw_vulkan.driver.commands import SHADER, Commands, Stream
from devfw_vulkan.driver.timestamps import Timestamps
from devfw_vulkan.plan import Plan, Tensor
from devfw_vulkan.steps import Step

WARM_UP_SECONDS = 1.5  # A GPU takes a second or two of steady load to reach its full clock.


def _record(plan: Plan, stream: Stream, clock: Timestamps) -> list[Commands]:
    """Every step alone, between barriers, so that its time is its own."""
    batches = [stream.commands()]
    clock.reset(batches[0])
    clock.mark(batches[0], 0)
    spent = 0.0
    for index, dispatch in enumerate(itertools.chain.from_iterable(plan.recorder.stages), 1):
        spent = plan.recorder.add(dispatch, stream, batches, spent)
        batches[-1].barrier(SHADER, SHADER)
        clock.mark(batches[-1], index)
    batches[-1].end()
    return batches


def time_steps(plan: Plan, inputs: Sequence[Tensor], seconds: float) -> list[tuple[Step, float]]:
    """Each step's median time over the later half of about `seconds` of runs, its barrier included."""
    steps, device = [step for stage in plan.stages for step in stage], plan.job.context.device
    plan.execute(inputs)
    with contextlib.closing(Stream(device)) as stream, contextlib.closing(Timestamps(device, len(steps) + 1)) as clock:
        batches, deadline = _record(plan, stream, clock), time.perf_counter() + seconds
        runs: list[list[float]] = []
        while len(runs) < 2 or time.perf_counter() < deadline:
            stream.run(batches)
            runs.append(clock.intervals())
    return list(zip(steps, np.median(runs[len(runs) // 2 :], axis=0).tolist(), strict=True))


def warm_up_seconds(plan: Plan) -> float:
    return 0.0 if plan.chooser.device.software else WARM_UP_SECONDS


def profile(plan: Plan, inputs: Sequence[Tensor]) -> list[KernelTime]:
    return [
        KernelTime(step.launch.name, seconds, tuple(step.kernel.sources()), step.flops, step.nbytes, _detail(step))
        for step, seconds in time_steps(plan, inputs, 2 * warm_up_seconds(plan))
    ]


def _detail(step: Step) -> str:
    node = step.kernel.anchor
    shapes = f"{step.kernel.size} elements" if node is None else " ".join(str(list(x.shape)) for x in node.inputs[:2])
    return f"{shapes} {step.launch.detail}".strip()
