"""Measuring kernel configurations on the user's own GPU.

Candidates are timed inside the whole model, with the caches as cold as they really are. Each round tries one candidate
for every problem at once.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from devfw_vulkan import steps
from devfw_vulkan.choices import Chooser, add_winners
from devfw_vulkan.driver.pipelines import PipelineFailed
from devfw_vulkan.plan import Plan, Tensor
from devfw_vulkan.profiling import time_steps, warm_up_seconds

Config = tuple[int, ...]
Times = dict[str, dict[Config, float]]

CANDIDATES = 48
_FINALISTS = 4
_ROUND_SECONDS = 0.04
_WORTHWHILE = 0.98  # The rule's favourite stays unless it clearly loses, so that noise changes nothing.


def measure(
    plan: Plan, inputs: Sequence[Tensor], candidates: Mapping[str, Sequence[Config]], advance: Callable[[], None]
) -> Times:
    """The seconds that all the kernels of each problem take together, under each of its candidates."""
    device, pipelines = plan.chooser.device, plan.job.context.pipelines
    rounds = [
        {problem: options[index] for problem, options in candidates.items() if index < len(options)}
        for index in range(max(map(len, candidates.values()), default=0))
    ]
    # Compiling everything first uses all the cores, and leaves no pauses in which the GPU would slow its clock.
    every = (
        step.shader
        for picks in rounds
        for stage in steps.stages(plan.job.scheduled, Chooser(device, picks))
        for step in stage
    )
    with contextlib.suppress(PipelineFailed):
        pipelines.compile(every, persist=False)
    time_steps(plan, inputs, warm_up_seconds(plan))
    times: Times = defaultdict(lambda: defaultdict(float))
    for picks in rounds:
        with (
            contextlib.suppress(PipelineFailed),
            contextlib.closing(Plan(plan.job, Chooser(device, picks), persist=False)) as trial,
        ):
            for step, seconds in time_steps(trial, inputs, _ROUND_SECONDS):
                if step.problem in picks:
                    times[step.problem][picks[step.problem]] += seconds
        advance()
    return times


def tune(plan: Plan, inputs: Sequence[Tensor], report: Callable[[int, int], None]) -> None:
    candidates = {problem: options[:CANDIDATES] for problem, options in plan.chooser.asked if len(options) > 1}
    most = max(map(len, candidates.values()), default=0)
    total, done = most + min(most, _FINALISTS + 1), itertools.count(1)

    def advance() -> None:
        report(next(done), total)

    first = measure(plan, inputs, candidates, advance)
    finalists = {
        problem: list(dict.fromkeys([candidates[problem][0], *sorted(times, key=times.__getitem__)[:_FINALISTS]]))
        for problem, times in first.items()
    }
    winners = {}
    for problem, times in measure(plan, inputs, finalists, advance).items():
        favourite, best = finalists[problem][0], min(times, key=times.__getitem__)
        winners[problem] = best if times[best] < _WORTHWHILE * times.get(favourite, math.inf) else favourite
    add_winners(plan.job.context.identity, winners)
