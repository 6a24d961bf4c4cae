"""Nodes that one workgroup cannot take whole, and nodes that one shader takes together."""

import numpy as np
import pytest

from devfw.ir import dtypes, ops
from tests.vulkan.harness import check, random, weight

pytestmark = pytest.mark.usefixtures("vulkan")

LONG = 70_001  # A prime, past Mesa's bound on loops.


@pytest.mark.parametrize("kind", ["sum", "max", "argmin"])
def test_long_reductions(kind):
    x = random(2, LONG)
    x[0, [40_000, 60_000]] = -9  # The first of equal winners counts, across pieces too.
    assert check(lambda x: ops.reduce(x, kind, [1]), x).count("reduce") >= 2


def test_a_long_scan():
    assert check(lambda x: ops.scan(x, "sum", 1), np.arange(2 * LONG).reshape(2, -1)) == [
        "reduce_integer",
        "scan_integer",
    ]


def test_long_softmax_and_norm():
    assert "normalize" not in check(
        lambda x: [ops.softmax(x, 1, log=True), ops.norm(x, 1e-5, center=True)], random(2, LONG)
    )


def test_a_long_sort_is_stable():
    check(lambda x: ops.argsort(x, 1, descending=True), np.round(random(2, 5000) * 4))


def test_a_long_scatter_applies_its_updates_in_order():
    indices = np.random.default_rng(0).integers(0, 9, 2000)
    check(lambda x, i, updates: ops.scatter(x, i, updates, 0), random(9), indices, random(2000))


def test_heads_too_wide_for_shared_memory():
    def layer(q, k, v):
        return ops.attention(q, k, v, 0.03, limit=ops.constant(np.arange(5)), softcap=2)

    assert "attention" not in check(layer, random(1, 2, 5, 1024), random(1, 1, 6, 1024), random(1, 1, 6, 1024, seed=1))


def test_a_matvec_absorbs_an_rms_norm_but_not_a_layer_norm():
    def layer(center):
        def apply(x):
            normed = ops.cast(ops.norm(x, 1e-3, center=center) * weight(64), dtypes.FLOAT16)
            return ops.matmul(normed, weight(64, 12, dtype=dtypes.FLOAT16))

        return apply

    assert check(layer(center=False), random(2, 64) * 5) == ["matvec"]
    assert check(layer(center=True), random(2, 64) * 5) == ["normalize", "matvec"]


@pytest.mark.parametrize("dtype", [dtypes.FLOAT32, dtypes.BFLOAT16], ids=str)
@pytest.mark.parametrize("start", [0, 1])
def test_a_matvec_takes_a_weight_and_a_gain_that_are_inputs(dtype, start):
    def layer(x, gain, w):
        rows = ops.narrow(w, 1, start, 64)
        return ops.matmul(gain * ops.norm(x, 1e-3, center=False), ops.widen(ops.permute(rows, (1, 0))))

    assert check(layer, random(2, 64), random(64), random(10, 72, dtype=dtype)) == ["matvec"]


@pytest.mark.parametrize("kind", ["sum", "prod", "max", "min"])
def test_rows_that_are_read_in_quads(kind):
    x = 1 + random(5, 1100) / 30
    x[3, 1099] = np.nan
    check(lambda x: ops.reduce(x, kind, [-1]), x)


def test_picked_matrices_times_one_column_need_no_copy():
    def layer(x, picks):
        return ops.matmul(ops.gather(weight(6, 20, 512, dtype=dtypes.FLOAT16), picks, 0), x)

    assert check(layer, random(3, 512, 1, dtype=dtypes.FLOAT16), np.array([5, 0, 5])) == ["reduce"]
