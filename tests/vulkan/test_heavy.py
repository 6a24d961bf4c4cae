"""The kernels that only large models reach, at the smallest sizes that reach them."""

import numpy as np
import pytest

from devfw.ir import dtypes, ops
from devfw_vulkan.kernels import gemm, gemm_tiles
from tests.vulkan.harness import (
    check,
    checked_launch,
    graph_of,
    opened,
    random,
    weight,
)

pytestmark = pytest.mark.usefixtures("vulkan")

HALF = dtypes.FLOAT16


def group_norm(x, groups):
    """Of what a convolution gives."""
    pictures = ops.move_axis(ops.matmul(x, ops.constant(np.eye(x.shape[-1]), x.dtype)), -1, 1)
    return ops.reshape(ops.norm(ops.reshape(pictures, (x.shape[0], groups, -1)), 1e-5, center=True), pictures.shape)


@pytest.mark.parametrize(
    ("shape", "groups"), [((2, 33, 31, 80), 8), ((1, 9000, 6), 6), ((3, 2, 3, 2, 12), 1), ((1, 65, 4), 2)], ids=str
)
def test_group_norm_takes_two_passes(shape, groups):
    x = random(*shape) + 3 * random(shape[-1])
    assert check(lambda x: ops.maximum(group_norm(x, groups), 0.0), x)[1:] == ["moments", "moments", "map"]


def test_group_norm_is_exact_beside_a_large_mean():
    x = 3000 + random(1, 4000, 8)
    x[0, [0, 1999]] += 50
    with opened(graph_of(lambda x: group_norm(x, 2), x)) as plan:
        (got,) = plan.execute([x])
    rows = x[0].T.astype(np.float64).reshape(2, -1)
    expected = (rows - rows.mean(1, keepdims=True)) / rows.std(1, keepdims=True)
    assert np.abs(got.reshape(2, -1) - expected).max() < 3e-4  # The mean's own rounding is 1.2e-4.


def test_a_layer_norm_of_tokens_stays_one_pass():
    shaders = check(lambda x: ops.norm(ops.matmul(x, weight(8, 8)), 1e-5, center=True), random(1, 8, 8))
    assert shaders[1:] == ["normalize"]


@pytest.mark.usefixtures("matrices")
class TestLargeProducts:
    """Neither side is a whole number of tiles, and the last band of tiles is short."""

    TILING = gemm_tiles.Tiling(1, 64, 32, 2, 2, 2, 1)  # It suits matrices of 8 and of 16.

    @pytest.fixture(autouse=True)
    def all_are_large(self, monkeypatch):
        monkeypatch.setattr(gemm_tiles, "_LARGE_FROM", (0, 0, 0))
        monkeypatch.setattr(gemm, "_MANY_SUMS", 0)
        yield
        gemm_tiles.ranked.cache_clear()

    @pytest.mark.parametrize("depth", [48, pytest.param(56, marks=pytest.mark.slow)])
    def test_a_batch_of_matrices(self, depth):
        def layer(x, residual):
            return ops.cast(ops.matmul(x, weight(2, depth, 76, dtype=HALF)) + weight(76) + residual, HALF)

        launch = checked_launch(layer, [random(2, 601, depth, dtype=HALF), random(2, 601, 76)], self.TILING)
        assert launch.constants["WRITES_FOUR"]

    @pytest.mark.parametrize("splits", [1, pytest.param(3, marks=pytest.mark.slow)])
    def test_a_convolution(self, splits):
        def layer(x):
            return ops.conv(x, weight(36, 3, 2, 16, dtype=HALF), (1, 2), [(2, 1), (3, 3)], (2, 3))

        launch = checked_launch(layer, [random(2, 17, 15, 16, dtype=HALF)], self.TILING._replace(splits=splits))
        assert launch.constants["TAP_BITS"] and launch.constants["REFETCHES"]

    @pytest.mark.slow
    @pytest.mark.parametrize(("image", "window"), [((4, 5, 6), (3, 2, 3)), ((50,), (30,))], ids=["3-D", "30 taps"])
    def test_other_windows(self, image, window):
        def layer(x):
            ones = (1,) * len(image)
            return ops.conv(x, weight(36, *window, 8, dtype=HALF), ones, [(2, 1)] * len(image), ones)

        assert checked_launch(layer, [random(2, *image, 8, dtype=HALF)], self.TILING).constants["TAP_BITS"]

    @pytest.mark.slow
    def test_a_tiling_with_few_sums(self, monkeypatch):
        monkeypatch.setattr(gemm, "_MANY_SUMS", 1000)
        launch = checked_launch(
            lambda x: ops.matmul(x, weight(96, 40, dtype=HALF)),
            [random(50, 96, dtype=HALF)],
            self.TILING._replace(workers_m=4, splits=2),
        )
        assert launch.constants["EVEN"] and not launch.constants["REFETCHES"]


def repeated(x, axis, count, *, each=True):
    """Each entry `count` times in a row, or else the whole axis."""
    at = axis + each
    copies = ops.expand(ops.reshape(x, (*x.shape[:at], 1, *x.shape[at:])), (*x.shape[:at], count, *x.shape[at:]))
    return ops.reshape(copies, (*x.shape[:axis], count * x.shape[axis], *x.shape[axis + 1 :]))


@pytest.mark.parametrize(
    ("across", "each", "products"), [(2, True, 4), (3, True, 1), (2, False, 1)], ids=["doubled", "tripled", "tiled"]
)
def test_a_convolution_of_doubled_pixels_runs_in_four_phases(across, each, products):
    def layer(x):
        grown = ops.move_axis(repeated(repeated(x, 2, 2), 3, across, each=each), 1, -1)
        return ops.conv(grown, weight(8, 3, 3, 64), (1, 1), [(1, 1), (1, 1)], (1, 1)) + weight(8)

    assert check(layer, random(2, 64, 9, 8)).count("gemm") == products


def test_a_long_depthwise_filter_takes_four_channels_at_a_time():
    def layer(x):
        return ops.conv(x, weight(8, 31, 1), (2,), [(15, 3)], (2,), 8)

    assert check(layer, random(2, 99, 8)) == ["depthwise"]
