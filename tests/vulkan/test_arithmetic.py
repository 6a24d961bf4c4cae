"""The shaders' own functions, over ranges where GLSL's built-ins fail."""

import numpy as np
import pytest

from devfw.ir import dtypes, evaluate, ops
from tests.vulkan.harness import graph_of, opened

pytestmark = pytest.mark.usefixtures("vulkan")

SIZES = np.concatenate([np.geomspace(1e-30, 3e38, 2000), np.linspace(0, 10, 2000)])
WIDE = np.concatenate([SIZES, -SIZES, [np.inf, -np.inf, np.nan, 1]]).astype(np.float32)


def run(function, *arrays):
    with opened(graph_of(function, *arrays)) as plan:
        return plan.execute(arrays)[0]


@pytest.mark.parametrize("op", ["sin", "cos", "tanh", "erf", "log", "log1p", "expm1", "sqrt"])
def test_functions_keep_their_relative_accuracy_at_any_size(op):
    def function(x):
        return ops.pointwise(op, x)

    x = WIDE[~(WIDE > 10)] if op == "expm1" else WIDE  # Vulkan's exp may lose 2 ulp for each unit of its argument.
    (exact,) = evaluate(graph_of(function, x.astype(np.float64)), [x.astype(np.float64)])
    np.testing.assert_allclose(run(function, x), exact, rtol=3e-6)


def test_division_is_exact_where_the_quotient_is_whole():
    quotients, divisors = np.meshgrid(np.arange(1, 200, dtype=np.float32), np.arange(1, 200, dtype=np.float32))
    np.testing.assert_array_equal(run(lambda a, b: a / b, quotients * divisors, divisors), quotients)


def test_division_keeps_its_accuracy_at_any_size():
    a, b = np.meshgrid(*[np.geomspace(2e-38, 3e38, 301, dtype=np.float32)] * 2)
    exact = a.astype(np.float64) / b
    normal = (exact > 1e-37) & (exact < 1e38) & (a / np.float32(4) > 2e-38)
    np.testing.assert_allclose(run(lambda a, b: a / b, a[normal], b[normal]), exact[normal], rtol=3e-7)


def test_the_remainder_is_exact():
    a, b = WIDE, np.random.default_rng(0).permutation(WIDE)
    with np.errstate(invalid="ignore"):
        expected = np.fmod(a, b)
    np.testing.assert_allclose(run(lambda a, b: ops.pointwise("rem", a, b), a, b), expected, rtol=0, atol=2e-38)


@pytest.mark.parametrize("dtype", sorted(dtypes.HALVES, key=str), ids=str)
def test_every_tie_between_two_halves_goes_to_the_even_one(dtype):
    halves = np.arange(1 << 16, dtype=np.uint16).view(dtype).astype(np.float32)
    halves = np.sort(halves[np.isfinite(halves) & (np.abs(halves) > 1e-30)])
    ties = halves[:-1] / 2 + halves[1:] / 2
    x = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), WIDE])
    got, expected = run(lambda x: ops.cast(x, dtype), x), dtypes.convert(x, dtype)
    np.testing.assert_array_equal(got.astype(np.float32), expected.astype(np.float32))


def test_int64_rounds_to_float_once():
    x = np.random.default_rng(0).integers(-(2**63), 2**63, 4000) >> np.arange(4000) % 40
    x[0] = 2**60 + 2**36 + 1  # Rounding twice would lose the 1 that breaks this tie.
    np.testing.assert_array_equal(run(lambda x: ops.cast(x, dtypes.FLOAT32), x), x.astype(np.float32))


def test_exp_of_the_extremes():
    x = np.array([np.nan, np.inf, -np.inf, 89, 1e30, -110, -1e30, 0], np.float32)
    expected = [np.nan, np.inf, 0, np.inf, np.inf, 0, 0, 1]
    np.testing.assert_array_equal(run(lambda x: ops.pointwise("exp", x), x), expected)


ACTIVATIONS = {
    "gelu": lambda x: x * 0.5 * (1 + ops.pointwise("erf", x * 0.5**0.5)),
    "sigmoid": lambda x: 1 / (1 + ops.pointwise("exp", -x)),
    "silu": lambda x: x / (1 + ops.pointwise("exp", -x)),
    "a large number over the same divisor": lambda x: 1e37 / (1 + ops.pointwise("exp", x)),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_are_right_at_any_size(name):
    x = np.append(WIDE, np.float32([87.5, 88]))
    (expected,) = evaluate(graph_of(ACTIVATIONS[name], x), [x])
    np.testing.assert_allclose(run(ACTIVATIONS[name], x), expected, rtol=2e-5, atol=5e-7)


def test_int64_division_is_exact_at_any_size():
    random = np.random.default_rng(0)
    a, b = (random.integers(-(2**63), 2**63, 20_000) >> random.integers(0, 63, 20_000) for _ in range(2))
    b[b == 0] = 1
    a[:5000] -= np.fmod(a, b)[:5000] + random.integers(-1, 2, 5000)  # Where an estimate is most easily wrong.
    a[-3:], b[-3:] = -(2**63), [1, -(2**63), 2**63 - 1]
    np.testing.assert_array_equal(run(lambda a, b: ops.pointwise("rem", a, b), a, b), np.fmod(a, b))
