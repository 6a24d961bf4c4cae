"""Holding a family's rules to one GPU: a few products are timed at its first use, and the findings are cached."""

import contextlib
import json
import logging
import statistics
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

import devfw.cache
from devfw import Device, Error, Store
from devfw.ir import Graph, dtypes, ops
from devfw_vulkan import steps
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.choices import Chooser, Config
from devfw_vulkan.context import Context
from devfw_vulkan.kernels import gemm_tiles
from devfw_vulkan.kernels.gemm_tiles import Problem, Tiling
from devfw_vulkan.launch import power_of_two
from devfw_vulkan.plan import Job, Plan
from devfw_vulkan.profiling import time_steps

SECONDS = 2.8  # That a model waits at most.
_SCALAR_SHARE = 0.4  # Of those seconds, after which no more scalar tilings are compiled.
_TIMING_SHARE = 0.12  # For each of the two timings.
_TILINGS = 5
_SIDE = 512  # The product's columns and depth. Its rows give each unit four of the largest tiles.

_log = logging.getLogger("devfw.vulkan")
_lock = threading.Lock()


class Findings(NamedTuple):
    corrections: Sequence[tuple[Sequence[int], float]] = ()
    matrices_win: bool | None = None  # None if they were not timed.


_known: dict[str, Findings] = {}  # The cache on disk may be unwritable.


class _Fixed(Chooser):
    def __init__(self, device: Capabilities, tiling: Tiling) -> None:
        super().__init__(device, {})
        self._tiling = tiling

    def choose_by_cost(
        self, problem: object, costs: Mapping[Config, float], pipeline: Callable[[Config], Hashable]
    ) -> Config:
        return next(config for config in costs if config == self._tiling)


class _Trial:
    """It has a logical device of its own, so that a model need not wait for a shader that is slow to compile."""

    def __init__(self, shared: Context, name: Device, limits: Capabilities) -> None:
        self._physical, self._name, self._start = shared.device.physical, name, time.monotonic()
        self._limits = replace(limits, prefers_matrices=True, splits=False)
        rows, halves = 128 * power_of_two(min(limits.units, 128)), limits.matrix is not None
        self._problem = Problem(
            1, rows, _SIDE, _SIDE, halves, windowed=False, across=(False, False), run=4 + 4 * halves
        )
        self._x = np.random.default_rng(0).standard_normal((rows, _SIDE), np.float32).astype(np.float16)
        self.findings = Findings()

    def seconds_left(self, share: float) -> float:
        """Of the first `share` of the time."""
        return max(self._start + share * SECONDS - time.monotonic(), 0)

    def _contenders(self) -> tuple[list[Tiling], list[Tiling]]:
        """Scalar tilings of as many shapes of a worker and a workgroup as there are, and the best cooperative one."""
        ranked, kinds = gemm_tiles.ranked(self._problem, self._limits), dict[Hashable, Tiling]()
        for tiling in ranked:
            if not tiling.cooperative:
                kinds.setdefault((tiling.sums(self._limits), tiling.threads(self._limits)), tiling)
        return list(kinds.values())[:_TILINGS], [tiling for tiling in ranked if tiling.cooperative][:1]

    def _times(self, plans: Mapping[Tiling, Plan]) -> dict[Tiling, float]:
        """They take turns, since the GPU's clock is still rising, and each keeps its best."""
        end, times = time.monotonic() + _TIMING_SHARE * SECONDS, dict[Tiling, float]()
        while not times or (time.monotonic() < end and self.seconds_left(1)):
            for tiling, plan in plans.items():
                seconds = sum(seconds for _, seconds in time_steps(plan, [self._x], 0.005))
                times[tiling] = min(seconds, times.get(tiling, seconds))
        return times

    def _measure(self, plan_for: Callable[[Tiling], Plan]) -> None:
        scalar, cooperative = self._contenders()
        plans = {
            tiling: plan_for(tiling) for tiling in scalar if tiling is scalar[0] or self.seconds_left(_SCALAR_SHARE)
        }
        times = self._times(plans)
        if not all(times.values()):  # The clock does not run.
            return
        ratios = {tiling: times[tiling] / gemm_tiles.estimate(self._problem, tiling, self._limits) for tiling in times}
        usual = statistics.median(ratios.values())
        self.findings = Findings([(tiling, round(ratio / usual, 2)) for tiling, ratio in ratios.items()])
        if cooperative and self.seconds_left(1):
            best, rival = min(times, key=times.__getitem__), cooperative[0]
            times = self._times({best: plans[best], rival: plan_for(rival)})
            self.findings = self.findings._replace(matrices_win=times[rival] < times[best])

    def run(self) -> None:
        x = ops.placeholder(self._x.shape, dtypes.FLOAT16)
        graph = Graph([x], [ops.matmul(x, ops.constant(self._x[:1].repeat(_SIDE, 0)))])
        try:
            scheduled = steps.schedule(graph, Chooser(self._limits, {}), fuse=True)
            job = Job(Context(self._physical), self._name, graph, scheduled, Store())
            with contextlib.ExitStack() as closing:

                def plan_for(tiling: Tiling) -> Plan:
                    plan = Plan(job, _Fixed(self._limits, tiling), persist=False)
                    return closing.enter_context(contextlib.closing(plan))

                self._measure(plan_for)
        except Error as error:
            _log.info("the calibration of %s ended early: %s", self._name, error)


def _stored_or_timed(key: str, context: Context, name: Device, limits: Capabilities) -> Findings:
    if stored := devfw.cache.read("vulkan-calibration", key):
        return Findings(*json.loads(stored))
    trial = _Trial(context, name, limits)
    worker = threading.Thread(target=trial.run, name="devfw-calibration")
    worker.start()
    worker.join(trial.seconds_left(1))
    findings = trial.findings
    _log.info("calibrated %s: %s", name, findings)
    devfw.cache.write("vulkan-calibration", key, json.dumps(findings).encode())
    return findings


def findings_for(context: Context, name: Device, limits: Capabilities) -> Findings:
    key = f"{context.identity} {limits}"
    with _lock:
        if key not in _known:
            _known[key] = _stored_or_timed(key, context, name, limits)
        return _known[key]


def corrected(limits: Capabilities, findings: Findings) -> Capabilities:
    """Matrices that may be emulated are used only where a timing has shown what they are worth."""
    limits = replace(limits, corrections=tuple((tuple(tiling), factor) for tiling, factor in findings.corrections))
    if findings.matrices_win is not None:
        return replace(limits, prefers_matrices=findings.matrices_win)
    return limits if limits.family.matrices else limits.without_matrices()
