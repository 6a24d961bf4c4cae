import os

import pytest

from tests.vulkan import harness


@pytest.fixture
def matrices(vulkan):
    """Skips where the driver has no cooperative matrices, except in CI, whose driver must."""
    if not harness.target().attrs["cooperative_matrix_shapes"]:
        assert os.environ.get("CI", "").lower() not in ("1", "true"), "CI needs a driver with cooperative matrices"
        pytest.skip("the driver has no cooperative matrices")
