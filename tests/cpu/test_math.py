"""The inline elementary functions and half-precision casts, over all of float32's range."""

import numpy as np
import pytest

from devfw.ir import evaluate, ops
from devfw.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from devfw_cpu import isa
from tests.cpu.graphs import Maker, plan_for

pytestmark = pytest.mark.parametrize("path", isa.runnable().values(), ids=lambda path: path.name)

SPECIAL = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, 1, 88.72, 88.73, -103.9, 65519.9, 65520], FLOAT32)
SWEEP = np.concatenate([np.arange(0, 2**32, 16411).astype(np.uint32).view(FLOAT32), SPECIAL])


def run(path, array, function):
    m = Maker()
    graph = m.graph(function(m.given(array)))
    return plan_for(graph, path).run(m.arrays)[0], graph


def assert_within(ulps, path, op, *arrays):
    m = Maker()
    operands = [m.given(array) for array in arrays]
    (got,) = plan_for(m.graph(ops.pointwise(op, *operands)), path).run(m.arrays)
    wide = ops.pointwise(op, *(ops.cast(x, FLOAT64) for x in operands))
    (expected,) = evaluate(m.graph(ops.cast(wide, FLOAT32)), m.arrays)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(got[finite], expected[finite], ulps)
    return got


@pytest.mark.parametrize(("op", "ulps"), [("exp", 2), ("expm1", 3), ("log", 3), ("log1p", 4), ("tanh", 6), ("erf", 6)])
def test_error_in_units_of_the_last_place(path, op, ulps):
    assert_within(ulps, path, op, SWEEP)


@pytest.mark.parametrize("op", ["sin", "cos"])
def test_waves_are_accurate_even_beside_their_zeros(path, op):
    quarters = (np.arange(1, 11_000_000, 13) * (np.pi / 2)).astype(FLOAT32)
    got = assert_within(2, path, op, np.concatenate([SPECIAL, SWEEP, quarters]))
    assert np.signbit(got[:2]).tolist() == [False, op == "sin"]


def test_powers_are_accurate_and_whole_ones_exact(path):
    with np.errstate(all="ignore"):  # Exponents that spread the results over the whole range, and a little beyond.
        exponents = np.random.default_rng(0).uniform(-160, 140, SWEEP.size).astype(FLOAT32) / np.log2(np.abs(SWEEP))
    assert_within(1, path, "pow", SWEEP, exponents)
    assert_within(1, path, "pow", SWEEP, np.array(2.2, FLOAT32))
    edges = np.concatenate([SPECIAL, np.array([-1, -2, 3, 0.5, 1e-45, 3e38], FLOAT32)])
    assert_within(1, path, "pow", edges[:, None], edges)
    assert_within(0, path, "pow", np.arange(1, 28, dtype=FLOAT32)[:, None], np.arange(6, dtype=FLOAT32))


@pytest.mark.parametrize("half", [FLOAT16, BFLOAT16], ids=str)
def test_halves_convert_exactly(path, half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        ties = ((every[:-1].astype(FLOAT64) + every[1:].astype(FLOAT64)) / 2).astype(FLOAT32)
        for array, dtype in ((every, FLOAT32), (np.concatenate([SWEEP, ties]), half)):
            got, graph = run(path, array, lambda x, dtype=dtype: ops.cast(x, dtype))
            np.testing.assert_array_equal(got.astype(FLOAT32), evaluate(graph, [array])[0].astype(FLOAT32))
