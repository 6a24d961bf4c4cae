"""Every form of packed weights, in the shaders of GPUs with and without integer dot products."""

import pytest

from devfw.ir import dtypes, ops
from devfw.testing.cases.case import Draw
from devfw.testing.cases.packed import FORMS, packed_weight
from tests.vulkan.harness import check, random, target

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
