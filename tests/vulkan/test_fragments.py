"""The kernels that rely on how cooperative matrices lie in registers, and the trial of that layout."""

from dataclasses import replace

import numpy as np
import pytest

from devfw.ir import dtypes, ops
from devfw_vulkan import trials
from devfw_vulkan.choices import Chooser
from devfw_vulkan.families import Fragments
from devfw_vulkan.kernels import attention_long, gemm_tiles
from tests.vulkan.harness import (
    checked_launch,
    graph_of,
    limits_of,
    random,
    stages_of,
    target,
    weight,
)

HALF = dtypes.FLOAT16


@pytest.fixture(autouse=True)
def fragments(matrices):
    if limits_of("nvidia").fragments is None:
        pytest.skip("how this driver's matrices lie in registers is not known")


class TestStreamedProducts:
    @pytest.mark.parametrize(("slices", "streams"), [(1, 1), pytest.param(2, 2, marks=pytest.mark.slow)])
    def test_a_batch_of_matrices(self, slices, streams):
        def layer(x, w):
            return ops.matmul(x, ops.move_axis(w, -1, -2)) + weight(44)

        tiling = gemm_tiles.Tiling(1, 16, 32, 8 * slices, 1, 2, slices, streams=streams)
        checked_launch(layer, [random(2, 37, 384, dtype=HALF), random(2, 44, 384, dtype=HALF)], tiling)

    @pytest.mark.slow
    def test_a_convolution_in_splits(self):
        def layer(x):
            return ops.conv(x, weight(36, 3, 2, 64, dtype=HALF), (1, 2), [(2, 1), (3, 3)], (2, 3))

        checked_launch(layer, [random(2, 7, 5, 64, dtype=HALF)], gemm_tiles.Tiling(1, 32, 32, 8, 2, 2, 1, 4, 2))

    @pytest.mark.parametrize(("depth", "steps"), [(1024, {8, 16}), (960, {8}), (1000, set())])
    def test_only_whole_steps_are_streamed(self, depth, steps):
        chooser = Chooser(replace(limits_of("nvidia", "large"), shared_bytes=48 << 10), {})
        x = random(600, depth, dtype=HALF)
        stages_of(graph_of(lambda x: ops.matmul(x, weight(depth, 512, dtype=HALF)), x), chooser)
        assert {tiling.step_chunks for tiling in chooser.asked[0][1] if tiling.streams} == steps


class TestLongAttention:
    """Grouped heads that lie interleaved, with no size a whole number of tiles."""

    Q, K, V = random(2, 37, 4, 24, dtype=HALF), random(2, 45, 2, 24, dtype=HALF), random(2, 45, 2, 40, dtype=HALF)

    @pytest.fixture(autouse=True)
    def all_are_long(self, monkeypatch):
        monkeypatch.setattr(attention_long, "_LEAST_SCORES", 0)

    @staticmethod
    def checked(arrays, parts=1, **extras):
        def layer(*given):
            operands = (ops.permute(x, (0, 2, 1, 3)) for x in given[:3])
            return ops.attention(*operands, 0.2, mask=given[3] if len(given) > 3 else None, **extras)

        launch = checked_launch(layer, arrays, attention_long.Tiling(2, parts, 16))
        assert launch.name == "attention_long"
        return launch.constants

    def test_scores_far_beyond_the_range_of_exp(self):
        self.checked([self.Q * 30, self.K * 30, self.V])

    def test_a_mask_of_keys_and_a_limit_beyond_which_the_cache_is_not_finite(self):
        keys, values, mask = self.K.copy(), self.V.copy(), random(2, 1, 1, 45)
        keys[:, 36:], values[:, 36:], mask[0, ..., :20] = np.nan, np.inf, -np.inf
        constants = self.checked([self.Q, keys, values, mask], limit=ops.constant(np.arange(37), dtypes.INT32))
        assert not constants["MASKS_ROWS"]

    @pytest.mark.slow
    def test_a_cap_and_a_mask_that_hides_whole_rows(self, monkeypatch):
        monkeypatch.setattr(attention_long, "_writers", lambda *_: 1)
        mask = random(2, 1, 37, 45)
        mask[:, :, 3], mask[:, :, 4] = -np.inf, np.finfo(np.float32).min
        assert self.checked([self.Q, self.K, self.V, mask], parts=2, softcap=2.0)["MASKS_ROWS"]


@pytest.mark.parametrize("is_right", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_layout_of_matrices_is_relied_on_only_after_a_trial(is_right, caplog):
    from devfw_vulkan.context import Context

    limits = limits_of("nvidia")
    lanes, run = limits.fragments
    limits = limits if is_right else replace(limits, fragments=Fragments(lanes // 2, run))
    found = trials.with_sound_matrices(Context.of(target()), target().device, limits)
    assert found == (limits if is_right else replace(limits, fragments=None))
    assert ("unknown layout" in caplog.text) != is_right
