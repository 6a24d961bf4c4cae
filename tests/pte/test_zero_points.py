"""A weight with zero points reaches the backends packed."""

import numpy as np
import pytest

from devfw.ir import ops
from devfw.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from devfw.kit import quantized
from devfw.lowering.executorch.quantized import dequantize_affine, dequantize_per_tensor

RANGES = [(INT8, -128, 127, 8), (INT8, -8, 7, 4), (UINT8, 0, 255, 8), (UINT8, 0, 15, 4)]


@pytest.mark.parametrize(("dtype", "low", "high", "bits"), RANGES)
@pytest.mark.parametrize("group", [16, 64, None], ids=["groups", "channels", "tensor"])
def test_the_weight_is_packed_and_right(dtype, low, high, bits, group):
    random, count = np.random.default_rng(0), (6, 64 // group) if group else (1, 1)
    codes, zeros, scales = (
        random.integers(low, high + 1, (6, 64)),
        random.integers(1, high, count),
        random.random(count),
    )
    stored = ops.constant(codes, dtype)
    if group:
        parameters = ops.constant(scales, FLOAT32), ops.constant(zeros, INT32)
        weight = dequantize_affine(stored, (1, group), *parameters, dtype, low, high)
    else:
        weight = dequantize_per_tensor(stored, scales.item(), zeros.item(), low, high, dtype)
    assert quantized(ops.permute(weight, (1, 0))).bits == bits
    wanted = (codes - zeros.repeat(group or 64, 1)) * scales.repeat(group or 64, 1)
    np.testing.assert_allclose(weight.value, wanted, atol=3e-7 * np.abs(wanted).max())
