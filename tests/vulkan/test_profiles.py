"""The conformance suite under the limits that Vulkan guarantees, and under the rules for a large GPU."""

import re

import pytest

import devfw
import devfw_vulkan
from devfw import testing
from devfw.ir import dtypes, ops
from devfw_vulkan.choices import Chooser
from devfw_vulkan.context import capabilities
from devfw_vulkan.options import Options
from tests.vulkan.harness import check, graph_of, opened, random, stages_of, target, weight

pytestmark = pytest.mark.usefixtures("vulkan")

QUICK = ["conv-3x3_odd", "attention-mask_and_limit", "matmul-weight-float16-odd", "graph-computed_indices"]
# The ops whose shaders depend on the limits. Other types change only the loads, which the plain suite covers.
TILED = [
    name
    for name in testing.names()
    if name.startswith(("matmul", "conv", "attention", "graph", "softmax", "norm", "state", "lifecycle"))
    and not any(word in name for word in ("float16", "float64", "int"))
]


def assert_passes(profile, name):
    result = testing.check(target(profile), name)
    assert (result.outcome, result.detail) == ("passed", "")


@pytest.mark.parametrize("name", QUICK)
def test_a_few_cases_within_the_guaranteed_limits(name):
    assert_passes("guaranteed", name)


@pytest.mark.slow
@pytest.mark.parametrize("name", TILED)
def test_conformance_within_the_guaranteed_limits(name):
    assert_passes("guaranteed", name)


@pytest.mark.slow
@pytest.mark.parametrize("name", testing.names("graph-*-float32"))
def test_whole_layers_under_the_rules_for_a_large_gpu(name):
    assert_passes("large", name)


def half_product(x):
    return ops.matmul(x, weight(32, 24, dtype=dtypes.FLOAT16))


@pytest.mark.usefixtures("matrices")
def test_halves_use_cooperative_matrices_until_the_target_or_the_option_says_no():
    x = random(20, 32, dtype=dtypes.FLOAT16)
    assert check(half_product, x) == ["gemm_cooperative"]
    assert check(half_product, x, on=target(supports_float16=False)) == ["gemm"]
    assert check(half_product, x, on=target(cooperative_matrix_shapes=[])) == ["gemm"]
    assert check(half_product, x, cooperative_matrix=False) == ["gemm"]


def test_lowered_limits_bound_every_launch_and_raised_ones_change_nothing():
    graph = graph_of(lambda x: ops.norm(x, 1e-5, center=True), random(2, 1024))
    with opened(graph, target("guaranteed")) as plan:
        assert {step.launch.constants["THREADS"] for stage in plan.stages for step in stage} == {128}
    with opened(graph, target(max_shared_memory_per_block=1 << 30)) as plan:
        assert plan.chooser.device.shared_bytes == target().attrs["max_shared_memory_per_block"]
    with pytest.raises(devfw.ConfigError, match="max_num_threads is 16"):
        opened(graph, target(max_num_threads=16))


def test_a_grid_larger_than_the_device_allows_is_dispatched_in_pieces():
    check(lambda x: x * 2.0 + 1.0, random(5000), on=target(max_workgroup_count=3))


def test_an_arena_larger_than_one_allocation_is_split():
    def branches(x):
        parts = [ops.softmax(x * float(factor), -1) for factor in range(1, 6)]
        return sum(part * ops.flip(part, 1) for part in parts)

    check(branches, random(300, 32), on=target(max_allocation_size=1 << 16))


@pytest.mark.parametrize(
    ("function", "shape", "reason"),
    [
        (lambda x: ops.attention(x, x, x, 0.1), (1, 1, 2000, 1024), "score matrix .* takes 16,000,000 bytes"),
    ],
)
def test_an_op_whose_scratch_space_fits_no_allocation_is_declined(function, shape, reason):
    node = function(ops.placeholder(shape, dtypes.FLOAT32))
    small = target(max_allocation_size=max(node.nbytes, 1 << 16))
    assert re.search(reason, devfw_vulkan.supports(node, small, Options()))


def test_no_buffer_runs_past_its_allocation():
    with pytest.raises(devfw.Unsupported, match="buffer takes"):
        opened(graph_of(lambda x: ops.argsort(x, -1), random(8, 1500)), target(max_allocation_size=1 << 16))


@pytest.mark.parametrize(("driver", "is_split"), [("NVIDIA", True), ("MoltenVK", False)])
def test_workgroups_share_no_tile_on_metal(driver, is_split):
    def products(x, q, k):
        return [ops.matmul(x, weight(4608, 16)), ops.attention(q, k, k, 0.1)]

    graph = graph_of(products, random(16, 4608), random(1, 1, 1, 16), random(1, 1, 4096, 16))
    chooser = Chooser(capabilities(target("large", driver_name=driver), Options()), {})
    stages = stages_of(graph, chooser)
    assert [step.launch.constants["SPLIT"] for stage in stages for step in stage] == [is_split] * 2


def test_parameters_beyond_the_push_constants_come_from_a_buffer():
    arrays = [random(8, seed=seed) for seed in range(15)]
    with opened(graph_of(lambda *xs: sum(xs[1:], xs[0]), *arrays), target("guaranteed")) as plan:
        assert max(len(step.launch.words) for stage in plan.stages for step in stage) > 32
        assert plan.execute(arrays)[0] == pytest.approx(sum(arrays), abs=1e-5)
