import numpy as np
import pytest

from devfw.ir import Graph, evaluate, ops
from devfw.ir.dtypes import FLOAT32, FLOAT64
from devfw.passes.doubles import narrow_doubles


@pytest.mark.parametrize(
    ("compute", "narrows"),
    [(lambda x: 1 / x, True), (lambda x: x * x, True), (lambda x: x * 0.1, False), (lambda x: x * x - 1, False)],
)
def test_only_one_exactly_rounded_op_is_narrowed(compute, narrows):
    x, values = ops.placeholder((1000,), FLOAT32), [np.random.default_rng(0).standard_normal(1000, FLOAT32)]
    graph = Graph([x], [ops.cast(compute(ops.cast(x, FLOAT64)), FLOAT32)])
    narrowed = narrow_doubles(graph)
    assert all(node.dtype == FLOAT32 for node in narrowed.nodes) == narrows
    np.testing.assert_array_equal(evaluate(narrowed, values), evaluate(graph, values))
