"""Every family's tilings, run on seeded layers of odd sizes between random views."""

import contextlib
import itertools

import pytest

from devfw.ir import dtypes, ops
from devfw_vulkan.choices import Chooser
from devfw_vulkan.families import FAMILIES
from devfw_vulkan.kernels import gemm_tiles
from tests.cpu.test_random_layers import RandomLayers
from tests.vulkan.harness import assert_right, limits_of, plan_with, stages_of

pytestmark = pytest.mark.usefixtures("vulkan")

# One of each that have the same lists of tilings and the same shaders. A test in test_families.py holds this.
DISTINCT = ["nvidia", "intel-arc", "apple"]


class Dice(Chooser):
    """Any candidate, and for a product any split of `tiling`."""

    def __init__(self, device, layers, tiling=None):
        super().__init__(device, {})
        self.layers, self.tiling = layers, tiling

    def choose(self, problem, candidates, favourite=None):
        if self.tiling and isinstance(problem, gemm_tiles.Problem):
            return self.tiling.with_splits(self.layers.pick(1, 1, 3), problem)
        return self.layers.pick(*candidates)


def run(graph, layers, chooser):
    with contextlib.closing(plan_with(graph, chooser)) as plan:
        assert_right(plan, layers.arrays)


def check_tiling(device, tiling, seed):
    """Seeds whose layer goes to another kernel are passed over."""
    for attempt in itertools.count():
        layers = RandomLayers([seed, attempt, *tiling])
        layers.dtype = dtypes.FLOAT16 if tiling.cooperative else layers.pick(dtypes.FLOAT32, dtypes.FLOAT16)
        graph = layers.graph(layers.epilogue((layers.matmul, layers.conv)[seed % 2]()))
        stages = stages_of(graph, Chooser(device, {}))
        if any(step.launch.name.startswith("gemm") for stage in stages for step in stage):
            return run(graph, layers, Dice(device, layers, tiling))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("family", DISTINCT)
def test_every_scalar_tiling(family, seed):
    device = limits_of(family)
    for tiling in gemm_tiles.possible(False, device):
        check_tiling(device, tiling, seed)


@pytest.mark.slow
@pytest.mark.usefixtures("matrices")
@pytest.mark.parametrize("family", ["nvidia", "intel-arc"])
def test_every_cooperative_tiling(family):
    device = limits_of(family)
    for seed, tiling in enumerate(gemm_tiles.possible(True, device)):
        check_tiling(device, tiling, seed)


@pytest.mark.parametrize("turned", ["a", "b", "ab"])
def test_outer_products_of_operands_that_lie_across_the_depth(turned):
    layers, device = RandomLayers(0), limits_of("intel-gen9")
    a = ops.permute(layers.input(50, 140), (1, 0)) if "a" in turned else layers.input(140, 50)
    b = layers.input(50, 70) if "b" in turned else layers.weight(50, 70)
    run(layers.graph(ops.matmul(a, b)), layers, Dice(device, layers, gemm_tiles.Tiling(0, 64, 16, 4, 8, 4, 4)))


@pytest.mark.slow
@pytest.mark.parametrize("family", DISTINCT)
def test_a_convolution_whose_pictures_are_neighbours(family):
    layers = RandomLayers(1)
    x, taps = (ops.permute(layers.input(*shape), (3, 1, 2, 0)) for shape in ((3, 9, 8, 12), (3, 7, 6, 20)))
    run(layers.graph(ops.conv(x, taps, (1, 1), [(1, 1)] * 2, (1, 1))), layers, Dice(limits_of(family), layers))


def check_any(family, seed, kinds):
    layers = RandomLayers([seed, *family.encode()])
    layers.dtype = layers.pick(dtypes.FLOAT32, dtypes.FLOAT16)
    graph = layers.graph(layers.epilogue(getattr(layers, layers.pick(*kinds))()))
    run(graph, layers, Dice(limits_of(family), layers))


@pytest.mark.parametrize("kind", ["conv", "attention"])
def test_a_few(kind):
    check_any("intel-gen9", 0, [kind])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 17))
def test_lean_attention(seed):
    check_any(("intel-gen9", "intel-arc")[seed % 2], seed, ["attention"])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("family", FAMILIES)
def test_any_layer_under_any_family(family, seed):
    check_any(family, seed, ["matmul", "conv", "pool", "attention", "row_op"])
