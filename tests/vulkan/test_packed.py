"""Every form of packed weights, in the shaders of GPUs with and without integer dot products."""

import numpy as np
import pytest

from devfw.ir import dtypes, ops
from devfw.lowering.onnx.quantized import matmul_integer
from devfw.testing.cases.case import Draw
from devfw.testing.cases.packed import FORMS, packed_weight
from tests.vulkan.harness import check, graph_of, opened, random, target

pytestmark = [pytest.mark.usefixtures("vulkan"), pytest.mark.slow]


@pytest.mark.parametrize("name", [name for name, form in FORMS.items() if form.group % 16 == 0])
@pytest.mark.parametrize(
    ("profile", "dtype"),
    [("large", dtypes.FLOAT32), ("large", dtypes.FLOAT16), ("guaranteed", dtypes.FLOAT32)],
    ids=str,
)
def test_one_row(name, profile, dtype):
    on = target(profile, accelerates_integer_dot_product=True)
    weight = ops.cast(packed_weight(Draw(name, 0), FORMS[name], 42, 576), dtype)
    shader = "matvec_packed_integer" if on.attrs["supports_integer_dot_product"] else "matvec_packed"
    assert check(lambda x: ops.matmul(x, weight), random(1, 576, dtype=dtype), on=on) == [shader]


@pytest.mark.parametrize("rows", [1, 9])
def test_a_product_of_integers_is_exact(rows):
    draw = np.random.default_rng(0).integers
    x, weight, zeros = (
        draw(0, 256, (rows, 768), np.uint8),
        draw(0, 256, (768, 40), np.uint8),
        draw(0, 256, 40, np.uint8),
    )
    graph = graph_of(lambda x: matmul_integer(x, ops.constant(weight), None, ops.constant(zeros)), x)
    with opened(graph, target("large", accelerates_integer_dot_product=True)) as plan:
        np.testing.assert_array_equal(plan.execute([x])[0], x.astype(int) @ (weight.astype(int) - zeros))
        assert rows > 1 or "matvec_packed" in [step.launch.name for stage in plan.stages for step in stage]
