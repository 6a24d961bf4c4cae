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


@pytest.mark.parametrize(("op", "ulps"), [("exp", 2), ("expm1", 3), ("log", 3), ("log1p", 4), ("tanh", 6), ("erf", 6)])
def test_error_in_units_of_the_last_place(path, op, ulps):
    got, _ = run(path, SWEEP, lambda x: ops.pointwise(op, x))
    m = Maker()
    wide = ops.pointwise(op, ops.cast(m.given(SWEEP), FLOAT64))
    (expected,) = evaluate(m.graph(ops.cast(wide, FLOAT32)), m.arrays)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    np.testing.assert_array_max_ulp(got[finite], expected[finite], ulps)


@pytest.mark.parametrize("half", [FLOAT16, BFLOAT16], ids=str)
def test_halves_convert_exactly(path, half):
    every = np.arange(2**16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        ties = ((every[:-1].astype(FLOAT64) + every[1:].astype(FLOAT64)) / 2).astype(FLOAT32)
        for array, dtype in ((every, FLOAT32), (np.concatenate([SWEEP, ties]), half)):
            got, graph = run(path, array, lambda x, dtype=dtype: ops.cast(x, dtype))
            np.testing.assert_array_equal(got.astype(FLOAT32), evaluate(graph, [array])[0].astype(FLOAT32))
