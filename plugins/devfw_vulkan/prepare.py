"""Making a plan for a graph, with the fastest kernels that this driver gets right."""

import contextlib
import logging
from dataclasses import replace

import numpy as np

import devfw.cache
from devfw import Store, Target
from devfw.ir import Graph, dtypes, evaluate, ops
from devfw_vulkan import calibration, steps
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.choices import Chooser, Habits, read_winners
from devfw_vulkan.context import Context, capabilities
from devfw_vulkan.driver.pipelines import PipelineFailed
from devfw_vulkan.families import FAMILIES
from devfw_vulkan.options import Options
from devfw_vulkan.plan import Job, Plan

_log = logging.getLogger("devfw.vulkan")


def prepare(graph: Graph, target: Target, options: Options, store: Store) -> Plan:
    context = Context.of(target)
    limits = _calibrated(context, target, graph, options)
    has_halves = any(node.dtype == dtypes.FLOAT16 for node in graph.nodes)
    if not (has_halves and _matrices_are_sound(context, target, limits)):
        limits = limits.without_matrices()
    winners = read_winners(context.identity) if options.tuned else {}
    try:
        return _plan(
            context, target, graph, Chooser(limits, winners, store.get(Habits, Habits)), store, fuse=options.fusion
        )
    except PipelineFailed as error:
        _log.warning("%s. Trying plainer, slower shaders.", error)
    return _plan(context, target, graph, Chooser(limits.plainest(), {}), store, fuse=False)


def _calibrated(context: Context, target: Target, graph: Graph, options: Options) -> Capabilities:
    limits, findings = capabilities(target, options), calibration.Findings()
    is_known = FAMILIES[context.device.physical.attrs["family"]].is_measured or limits.software
    if options.calibrate and not is_known and any(node.op in ("matmul", "conv", "attention") for node in graph.nodes):
        findings = calibration.findings_for(context, target.device, limits)
    return calibration.corrected(limits, findings)


def _plan(context: Context, target: Target, graph: Graph, chooser: Chooser, store: Store, *, fuse: bool) -> Plan:
    return Plan(Job(context, target.device, graph, steps.schedule(graph, chooser, fuse=fuse), store), chooser)


def _matrices_are_sound(context: Context, target: Target, limits: Capabilities) -> bool:
    """Some drivers offer cooperative matrices and compute garbage with them, so each is tried once."""
    if limits.matrix is None:
        return False
    if limits.matrix not in context.sound_matrices:
        key = f"{context.identity} {limits.matrix}"
        sound = devfw.cache.read("vulkan-checks", key) is not None or _passes_trial(context, target, limits)
        if sound:
            devfw.cache.write("vulkan-checks", key, b"sound")
        else:
            _log.warning("the cooperative matrices of %s do not work, so float16 will be slower", target)
        context.sound_matrices[limits.matrix] = sound
    return context.sound_matrices[limits.matrix]


def _passes_trial(context: Context, target: Target, limits: Capabilities) -> bool:
    q, k, v = inputs = [ops.placeholder((1, 1, 64, 64), dtypes.FLOAT16) for _ in range(3)]
    graph = Graph(inputs, [ops.matmul(q, ops.move_axis(k, -1, -2)), ops.attention(q, k, v, 0.125)])
    random = np.random.default_rng(0)
    values = [random.standard_normal(x.shape).astype(x.dtype) for x in inputs]
    try:
        plan = _plan(context, target, graph, Chooser(replace(limits, prefers_matrices=True), {}), Store(), fuse=True)
    except PipelineFailed:
        return False
    with contextlib.closing(plan):
        results = plan.execute(values)
    return all(np.allclose(got, want, atol=0.01) for got, want in zip(results, evaluate(graph, values), strict=True))
