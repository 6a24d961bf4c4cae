"""Trying cooperative matrices once for each driver. Some compute garbage, and any may lay them out in another way."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import devfw.cache
from devfw import Device, Store
from devfw.ir import Graph, dtypes, evaluate, ops
from devfw_vulkan import steps
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.choices import Chooser, Config
from devfw_vulkan.context import Context
from devfw_vulkan.driver.pipelines import PipelineFailed
from devfw_vulkan.kernels import attention_long, gemm_tiles
from devfw_vulkan.plan import Job, Plan

_log = logging.getLogger("devfw.vulkan")


class _RelyingOnFragments(Chooser):
    """Takes the least code that depends on the layout."""

    def choose(self, problem: object, candidates: Sequence[Config], favourite: Config | None = None) -> Config:
        least = gemm_tiles.Tiling(1, 16, 16, 8, 1, 1, 1, streams=1), attention_long.Tiling(1, 1, 16)
        return next((x for x in least if isinstance(x, type(candidates[0]))), candidates[0])


def with_sound_matrices(context: Context, name: Device, limits: Capabilities) -> Capabilities:
    """`limits` without what the driver gets wrong."""
    plain = replace(limits, fragments=None)
    if limits.matrix is None or not _is_sound(context, name, plain, "do not work"):
        return limits.without_matrices()
    return limits if limits.fragments and _is_sound(context, name, limits, "have an unknown layout") else plain


def _is_sound(context: Context, name: Device, limits: Capabilities, complaint: str) -> bool:
    key = f"{context.identity} {limits.matrix} {limits.fragments}"
    if key not in context.sound_matrices:
        sound = devfw.cache.read("vulkan-checks", key) is not None or _passes_trial(context, name, limits)
        if sound:
            devfw.cache.write("vulkan-checks", key, b"sound")
        else:
            _log.warning("the cooperative matrices of %s %s, so float16 will be slower", name, complaint)
        context.sound_matrices[key] = sound
    return context.sound_matrices[key]


def _passes_trial(context: Context, name: Device, limits: Capabilities) -> bool:
    rows = 1024 if limits.fragments else 64  # Attention relies on the layout only when it is long.
    q, k, v = inputs = [ops.placeholder((1, 1, rows, 64), dtypes.FLOAT16) for _ in range(3)]
    columns = ops.move_axis(ops.narrow(k, 2, 0, 64), -1, -2)
    graph = Graph(inputs, [ops.matmul(q, columns), ops.attention(q, k, v, 0.125)])
    random = np.random.default_rng(0)
    values = [random.standard_normal(x.shape).astype(x.dtype) for x in inputs]
    chooser = (_RelyingOnFragments if limits.fragments else Chooser)(replace(limits, prefers_matrices=True), {})
    try:
        plan = Plan(Job(context, name, graph, steps.schedule(graph, chooser, fuse=True), Store()), chooser)
    except PipelineFailed:
        return False
    with contextlib.closing(plan):
        results = plan.execute(values)
    return all(np.allclose(got, want, atol=0.01) for got, want in zip(results, evaluate(graph, values), strict=True))
