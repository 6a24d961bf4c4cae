"""Measuring kernel configurations on the user's own GPU.

Candidates are timed inside the whole model, with the caches as cold as they really are. Each round tries one candidate
for every problem at once.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from devfw import OutOfMemory
from devfw_vulkan.choices import Chooser, add_winners
from devfw_vulkan.driver.pipelines import PipelineFailed
from devfw_vulkan.plan import Plan, Tensor
from devfw_vulkan.profiling import time_steps, warm_up_seconds

Config = tuple[int, ...]
Picks = Mapping[str, Config]
Times = dict[str, dict[Config, float]]

CANDIDATES = 12
_RIVALS = 3
_FINALISTS = 2
_ROUND_SECONDS = 0.06
_WORTHWHILE = 0.98  # The rule's favourite stays unless it clearly loses, so that noise changes nothing.


def measure(
    plan: Plan, inputs: Sequence[Tensor], candidates: Mapping[str, Sequence[Config]], advance: Callable[[], None]
) -> Times:
    """The seconds that all the kernels of each problem take together, under each of its candidates."""
    times: Times = defaultdict(lambda: defaultdict(float))
    ready: list[tuple[Picks, Plan]] = []

    def make(picks: Picks) -> None:
        with contextlib.suppress(PipelineFailed):
            ready.append((picks, Plan(plan.job, Chooser(plan.chooser.device, picks), persist=False)))

    def time_ready() -> None:
        # An idle GPU slows its clock at once, so as many plans as fit are made first, and then timed without a pause.
        time_steps(plan, inputs, warm_up_seconds(plan))
        for picks, trial in ready:
            for step, seconds in time_steps(trial, inputs, _ROUND_SECONDS):
                if step.problem in picks:
                    times[step.problem][picks[step.problem]] += seconds

    def close_ready() -> None:
        while ready:
            ready.pop()[1].close()

    try:
        for index in range(max(map(len, candidates.values()), default=0)):
            picks = {problem: options[index] for problem, options in candidates.items() if index < len(options)}
            try:
                make(picks)
            except OutOfMemory:
                time_ready()
                close_ready()
                make(picks)
            advance()
        time_ready()
    finally:
        close_ready()
    return times


def shortlist(options: Sequence[Config]) -> list[Config]:
    """The best, with some of both the cooperative and the scalar kernel where there are both."""
    kinds = [getattr(option, "cooperative", None) for option in options]
    rivals = [option for option, kind in zip(options, kinds, strict=True) if kind != kinds[0]][:_RIVALS]
    return [option for option in options if option not in rivals][: CANDIDATES - len(rivals)] + rivals


def tune(plan: Plan, inputs: Sequence[Tensor], report: Callable[[int, int], None]) -> None:
    candidates = {problem: shortlist(options) for problem, options in plan.chooser.asked if len(options) > 1}
    if not candidates:
        return
    most = max(map(len, candidates.values()))
    total, done = most + min(most, _FINALISTS + 1), itertools.count(1)

    def advance() -> None:
        report(next(done), total)

    finalists = {
        problem: list(dict.fromkeys([candidates[problem][0], *sorted(times, key=times.__getitem__)[:_FINALISTS]]))
        for problem, times in measure(plan, inputs, candidates, advance).items()
    }
    winners = {}
    for problem, times in measure(plan, inputs, finalists, advance).items():
        favourite, best = finalists[problem][0], min(times, key=times.__getitem__)
        winners[problem] = best if times[best] < _WORTHWHILE * times.get(favourite, math.inf) else favourite
    add_winners(plan.job.context.identity, winners)
    report(total, total)
