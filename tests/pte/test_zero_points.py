"""A weight with zero points reaches the backends packed."""

import numpy as np
import pytest

from devfw.ir import ops
from devfw.ir.dtypes import FLOAT16, FLOAT32, INT8, INT32, UINT8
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


@pytest.mark.parametrize("block", [(16, 1), (64, 1), (64, 6)], ids=["groups", "channels", "tensor"])
def test_a_weight_that_is_stored_by_columns_is_packed(block):
    random, count = np.random.default_rng(0), (64 // block[0], 6 // block[1])
    codes, zeros, scales = random.integers(0, 256, (64, 6)), random.integers(1, 255, count), random.random(count)
    parameters = ops.constant(scales, FLOAT32), ops.constant(zeros, INT32)
    packed = quantized(dequantize_affine(ops.constant(codes, UINT8), block, *parameters, UINT8))
    wanted = (codes - np.kron(zeros, np.ones(block))) * np.kron(scales, np.ones(block))
    np.testing.assert_allclose(unpacked(packed), wanted, atol=3e-7 * np.abs(wanted).max())


def unpacked(packed):
    return ops.dequantize(**packed._asdict()).value.T


BYTES = ops.constant(np.random.default_rng(0).integers(-128, 128, (64, 6)), INT8)
FLOATS, BY_COLUMN = ops.cast(BYTES, FLOAT32), ops.constant(np.arange(1, 7), FLOAT32)
BY_DEPTH = ops.constant(np.arange(64).reshape(64, 1), FLOAT32)
IN_GROUPS = dequantize_affine(BYTES, (16, 1), ops.constant(np.arange(24), FLOAT32), None, INT8)
SPELLED_OUT = {
    "cast": FLOATS,
    "scale-first": BY_COLUMN * FLOATS,
    "halves": (ops.cast(BYTES, FLOAT16) - 3) * ops.cast(BY_COLUMN, FLOAT16),
    "some-columns": ops.strided_slice(IN_GROUPS, 1, 5, 3, -2),
    "some-depth": ops.narrow((FLOATS - BY_COLUMN) * 2, 0, 8, 32),
}
NEAR_MISSES = {
    "scales-along-the-depth": FLOATS * BY_DEPTH,
    "zeros-along-the-depth": (FLOATS - BY_DEPTH) * 2,
    "turned-difference": BY_COLUMN - FLOATS,
    "square": FLOATS * FLOATS,
    "wider-integers": ops.cast(ops.cast(BYTES, INT32) * 9, FLOAT32),
    "broadcast-bytes": ops.cast(ops.narrow(BYTES, 1, 0, 1), FLOAT32) * BY_COLUMN,
    "part-of-a-group": ops.narrow(IN_GROUPS, 0, 8, 32),
}


@pytest.mark.parametrize("name", SPELLED_OUT)
def test_a_weight_that_a_model_unpacks_for_itself_is_packed(name):
    np.testing.assert_array_equal(unpacked(quantized(SPELLED_OUT[name])), SPELLED_OUT[name].value)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_arithmetic_on_bytes_is_not(name):
    assert quantized(NEAR_MISSES[name]) is None
