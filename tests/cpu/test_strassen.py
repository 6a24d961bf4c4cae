"""Strassen's method mixes rows and columns. Where that would show, the result must be the ordinary product's."""

import numpy as np
import pytest

from devfw.ir import ops
from devfw_cpu import isa
from tests.cpu.graphs import Maker, plan_for


def both_products(left, right):
    m, path = Maker(), isa.runnable().get("avx2", isa.GENERIC)
    graph = m.graph(ops.matmul(m.given(left), ops.constant(right)))
    return [plan_for(graph, path, threads=2, strassen=choice).run(m.arrays)[0] for choice in (True, False)]


def operands():
    random = np.random.default_rng(0)
    return random.standard_normal((99, 512), np.float32), random.standard_normal((512, 512), np.float32)


def test_it_runs_on_even_operands_and_loses_little():
    left, right = operands()
    fast, ordinary = both_products(left, right)
    exact = left.astype(np.float64) @ right
    assert not np.array_equal(fast, ordinary)
    assert np.linalg.norm(fast - exact) < 3 * np.linalg.norm(ordinary - exact)


@pytest.mark.parametrize("factor", [np.nan, np.inf, 0, 1e4, 1e-4])
@pytest.mark.parametrize("part", ["input row", "weight row", "weight column"])
def test_it_stands_back_from_an_outlier(part, factor):
    left, right = operands()
    {"input row": left[70], "weight row": right[300], "weight column": right[:, 5]}[part][...] *= factor
    np.testing.assert_array_equal(*both_products(left, right))


def test_a_sparse_weight_selects_exactly():
    left, _ = operands()
    left[:, ::2] *= 1e8
    np.testing.assert_array_equal(both_products(left, np.eye(512, dtype=np.float32))[0], left)
