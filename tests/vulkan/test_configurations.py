"""Whatever the rules or the tuner may pick must be right, on sizes that fill no tile."""

import contextlib

import numpy as np
import pytest

from devfw.ir import dtypes, ops
from tests.vulkan.harness import assert_right, graph_of, opened, random, target, weight

pytestmark = [pytest.mark.usefixtures("vulkan"), pytest.mark.slow]

TYPES = [dtypes.FLOAT32, dtypes.FLOAT16]


def check_candidates(function, arrays, kind):
    """Run the first candidate of each `kind`, twice, since a split kernel must leave its counters as it found them."""
    from devfw_vulkan.choices import Chooser
    from devfw_vulkan.plan import Plan

    with opened(graph_of(function, *arrays), target("large")) as plan:
        ((problem, candidates),) = plan.chooser.asked
        distinct = {kind(config): config for config in reversed(candidates)}
        assert len(distinct) > 1
        for config in distinct.values():
            with contextlib.closing(Plan(plan.job, Chooser(plan.chooser.device, {problem: config}))) as trial:
                assert trial.stages[0][0].launch.detail == str(config)
                assert_right(trial, arrays)
                assert_right(trial, [array[::-1].copy() for array in arrays])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_matmul_tile(dtype):
    def layer(x):
        return ops.matmul(x, weight(328, 132, dtype=dtype)) + weight(132)

    # lavapipe takes seconds to compile a cooperative tiling, and test_random_layers.py runs every one.
    check_candidates(layer, [random(131, 328, dtype=dtype)], lambda t: t.tile_m if t.cooperative else t[:-1])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_split_of_a_convolution(dtype):
    def layer(x):
        return ops.conv(x, weight(18, 3, 3, 200, dtype=dtype), (2, 1), [(1, 1), (1, 0)], (1, 2))

    check_candidates(layer, [random(2, 5, 7, 200, dtype=dtype)], lambda t: (t.cooperative, min(t.splits, 6)))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_attention_tiles(dtype):
    def layer(q, k, v):
        return ops.attention(q, k, v, 0.2, limit=ops.constant(np.arange(37) * 4))

    arrays = [random(2, 4, 37, 24, dtype=dtype), random(2, 2, 141, 24, dtype=dtype), random(2, 2, 141, 40, dtype=dtype)]
    check_candidates(layer, arrays, lambda t: (t.cooperative, t.lanes, t.rows * t.lanes > t.threads))


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("limits", [None, [[0, 3], [700, 1]], [[1500, 257], [130, 1029]]], ids=str)
def test_attention_with_split_keys(dtype, limits):
    """The limits give splits that see no key, and so differ in how many take part."""

    def layer(q, k, v):
        hidden = ops.constant(np.where((np.arange(1400) - 100) // 300 == 0, -np.inf, 0), dtypes.FLOAT32)
        return ops.attention(q, k, v, 0.4, mask=hidden, limit=limits and ops.constant(limits))

    arrays = [
        random(2, 3, 2, 24, dtype=dtype),
        random(2, 1, 1400, 24, dtype=dtype),
        random(2, 1, 1400, 42, dtype=dtype),
    ]
    check_candidates(layer, arrays, lambda t: t.splits > 1 and (t.cooperative, t.lanes > 8))


def test_matvec_teams():
    check_candidates(lambda x: ops.matmul(x, weight(1100, 10)), [random(3, 1100)], lambda team: team[1:])


@pytest.mark.parametrize("scale_type", sorted(dtypes.FLOATS - {dtypes.FLOAT64}, key=str), ids=str)
@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, 352), (4, 2)])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_packed_weights_stay_packed(dtype, bits, group, scale_type):
    codes = ops.constant(np.random.default_rng(0).integers(0, 256, (21, 352 * bits // 8)), dtypes.UINT8)
    scales = ops.constant(random(21, 352 // group) / 2**bits / 8, scale_type)
    w = ops.permute(ops.cast(ops.dequantize(codes, scales, bits=bits), dtype), (1, 0))
    for x in (random(1, 352, dtype=dtype), random(19, 352, dtype=dtype)):
        with opened(graph_of(lambda x: ops.matmul(x, w), x)) as plan:
            assert_right(plan, [x])
            assert codes.key in [b.constant.key for b in plan.stages[0][0].launch.buffers if b.role == "constant"]


def test_depthwise_runs():
    def layer(x):
        return ops.conv(x, weight(8, 3, 3, 1), (1, 2), [(1, 1), (2, 0)], (2, 1), groups=8)

    check_candidates(layer, [random(2, 7, 13, 8)], lambda run: run)


def test_norm_teams():
    check_candidates(lambda x: ops.norm(x, 1e-5, center=True), [random(5, 1100)], lambda teams: teams.lanes)
