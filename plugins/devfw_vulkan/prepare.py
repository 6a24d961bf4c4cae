"""Making a plan for a graph, with the fastest kernels that this driver gets right."""

import logging

from devfw import Store, Target
from devfw.ir import Graph, dtypes
from devfw_vulkan import calibration, steps, trials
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
    limits = trials.with_sound_matrices(context, target.device, limits) if has_halves else limits.without_matrices()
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
