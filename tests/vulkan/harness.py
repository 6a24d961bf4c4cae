"""Running IR graphs on the Vulkan plugin directly, and Targets that make one device stand in for others."""

import contextlib

import numpy as np

import devfw
import devfw_vulkan
from devfw import kit
from devfw.ir import Graph, dtypes, evaluate, ops
from devfw.runtime.compare import mismatch, tolerance_of
from devfw_vulkan import steps
from devfw_vulkan.capabilities import GUARANTEED
from devfw_vulkan.choices import Chooser
from devfw_vulkan.options import Options

# A software driver gets the smallest shaders. These make it take the rules, and so the shaders, of real GPUs.
PROFILES = {
    "large": {"family": "nvidia", "device_type": "discrete", "compute_units": 132},
    "guaranteed": {
        **GUARANTEED,
        "family": "default",
        "device_type": "integrated",
        "compute_units": 4,
        "mappable_memory_size": 0,
        "supports_float16": False,
        "supports_integer_dot_product": False,
        "preserves_inf_nan": False,
    },
}


def target(profile=None, **attrs):
    return devfw.Target.from_device("vulkan:0").replace(**PROFILES.get(profile, {}) | attrs)


def random(*shape, dtype=dtypes.FLOAT32, seed=0):
    return dtypes.convert(np.random.default_rng([seed, *shape]).standard_normal(shape), np.dtype(dtype))


def weight(*shape, dtype=dtypes.FLOAT32):
    return ops.constant(random(*shape, seed=1) / np.sqrt(np.prod(shape) / max(shape)), dtype)


def graph_of(function, *arrays):
    inputs = [ops.placeholder(array.shape, array.dtype) for array in arrays]
    outputs = function(*inputs)
    return Graph(inputs, outputs if isinstance(outputs, list) else [outputs])


def opened(graph, on=None, store=None, **options):
    return contextlib.closing(devfw_vulkan.init(graph, on or target(), Options(**options), store or devfw.Store()))


def assert_right(plan, arrays):
    graph = plan.job.graph
    tolerance = tolerance_of(node.dtype for node in graph.nodes)
    for got, expected in zip(plan.execute(arrays), evaluate(graph, arrays), strict=True):
        assert mismatch(got, expected, tolerance, None) is None


def check(function, *arrays, on=None, **options):
    """Hold the plugin to the IR's meaning, and give the names of the shaders that it ran."""
    with opened(graph_of(function, *arrays), on, **options) as plan:
        assert_right(plan, arrays)
        return [step.launch.name for stage in plan.stages for step in stage]


def stages_of(graph, chooser):
    """The steps between each two barriers, with no driver involved."""
    return kit.stages(steps.schedule(graph, chooser, fuse=True).levels, lambda kernel: steps.steps_of(kernel, chooser))


def limits_of(family, profile=None, **attrs):
    """This device, under the rules for a GPU of `family`."""
    from devfw_vulkan.context import capabilities

    return capabilities(target(profile, family=family, **{"device_type": "integrated", **attrs}), Options())


def plan_with(graph, chooser):
    from devfw_vulkan.context import Context
    from devfw_vulkan.plan import Job, Plan

    scheduled = steps.schedule(graph, chooser, fuse=True)
    return Plan(Job(Context.of(target()), target().device, graph, scheduled, devfw.Store()), chooser)


class Given(Chooser):
    def __init__(self, device, choice):
        super().__init__(device, {})
        self.choice = choice

    def choose(self, problem, candidates, favourite=None):
        return self.choice


def checked_launch(layer, arrays, choice):
    device = limits_of("nvidia", compute_units=1)
    with contextlib.closing(plan_with(graph_of(layer, *arrays), Given(device, choice))) as plan:
        assert_right(plan, arrays)
        ((step,),) = plan.stages
        return step.launch
