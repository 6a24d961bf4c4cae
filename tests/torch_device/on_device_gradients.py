"""The table of gradient cases on a torch device, with no fallback, at sizes that vary."""

import pytest
import torch

from tests.pytorch.gradient_cases import CASES, gradients
from tests.pytorch.op_cases import normal

# The axes of each case's first input that may grow.
AXES = {
    "conv": (0, 2, 3),
    "conv strided": (2, 3),
    "conv depthwise": (2, 3),
    "conv transposed": (2, 3),
    "pools": (2, 3),
    "resizing": (2, 3),
    "norms": (0, 2),
    "slices": (0, 1),
}
ON_EVERY_BACKEND = ("conv", "conv depthwise")


@pytest.mark.slow
@pytest.mark.parametrize("name", AXES)
def test_gradients_follow_the_cpu_as_sizes_vary(name, there):
    if name not in ON_EVERY_BACKEND and there.type != "reference":
        pytest.skip("compiling takes long, and the lowerings are the same")
    function, (first, *others) = CASES[name]
    for more in (0, 2, 4, 1):
        inputs = [normal(*(size + more * (axis in AXES[name]) for axis, size in enumerate(first.shape))), *others]
        got = [x.cpu() for x in gradients(function, [x.to(there) for x in inputs])]
        torch.testing.assert_close(got, gradients(function, inputs), rtol=2e-4, atol=2e-4)
