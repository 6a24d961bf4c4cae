"""The time of each kernel, for `devfw profile`."""

import statistics
import time
from collections.abc import Sequence

from devfw.ir.dtypes import Array
from devfw.kit import Kernel, KernelTime
from devfw_cpu.plan import Plan
from devfw_cpu.pool import Call, Job

_SECONDS = 0.5
_FEWEST_ROUNDS = 3


def profile(plan: Plan, inputs: Sequence[Array]) -> list[KernelTime]:
    """Each kernel is a job of its own, and they run in order so that each meets the caches as it would in a call."""
    steps: dict[Kernel, list[list[Call]]] = {}
    for phase, calls in zip(plan.phases, plan.calls, strict=True):
        for placed, call in zip(phase, calls, strict=True):
            steps.setdefault(placed.compiler.kernel, []).append([call])
    jobs = {kernel: Job(phases, plan.job.scratch) for kernel, phases in steps.items()}
    times: dict[Kernel, list[float]] = {kernel: [] for kernel in jobs}
    outputs = plan.run(inputs)  # The steps now point at these.
    rounds, end = 0, time.perf_counter() + _SECONDS
    while rounds < _FEWEST_ROUNDS or time.perf_counter() < end:
        rounds += 1
        for kernel, job in jobs.items():
            start = time.perf_counter()
            job.run()
            times[kernel].append(time.perf_counter() - start)
    del outputs
    return [_entry(kernel, statistics.median(seconds)) for kernel, seconds in times.items()]


def _entry(kernel: Kernel, seconds: float) -> KernelTime:
    operands = [] if kernel.anchor is None else [str(list(x.shape)) for x in kernel.anchor.inputs[:2]]
    detail = " ".join(operands) or f"{kernel.size} elements"
    return KernelTime(kernel.op, seconds, tuple(kernel.sources()), kernel.flops, kernel.traffic(), detail)
