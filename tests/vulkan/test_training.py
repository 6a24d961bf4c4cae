"""What backward passes ask of the shaders: operands that lie across a product's depth."""

import pytest

from devfw.ir import dtypes, ops
from tests.vulkan.harness import check, random, target

pytestmark = pytest.mark.usefixtures("vulkan")

FORMS = [
    (None, dtypes.FLOAT32),
    pytest.param("large", dtypes.FLOAT32, marks=pytest.mark.slow),
    pytest.param("large", dtypes.FLOAT16, marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("profile", "dtype"), FORMS)
@pytest.mark.parametrize(("rows", "columns"), [(36, 44), (35, 42)])
def test_a_product_reads_transposed_operands_in_place(rows, columns, profile, dtype):
    arrays = random(2, 301, rows, dtype=dtype), random(2, 301, columns, dtype=dtype)
    assert len(check(lambda a, b: ops.matmul(ops.move_axis(a, 1, 2), b), *arrays, on=target(profile))) == 1


@pytest.mark.parametrize(("profile", "dtype"), FORMS)
@pytest.mark.parametrize("groups", [1, 2])
def test_the_gradient_of_a_filter_reads_images_in_place(groups, profile, dtype):
    def taps(x, grad):
        swapped = (ops.permute(image, (3, 1, 2, 0)) for image in (x, grad))
        return ops.conv(*swapped, (1, 2), [(1, 0), (2, 1)], (2, 1), groups)

    arrays = random(3 * groups, 10, 7, 12, dtype=dtype), random(3, 5, 6, 20, dtype=dtype)
    assert len(check(taps, *arrays, on=target(profile))) == 1
