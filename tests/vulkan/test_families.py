"""The rules for GPUs that are not here, and the calibration that corrects them."""

import itertools
import threading
from dataclasses import replace

import pytest

import devfw
from devfw.ir import dtypes, ops
from devfw_vulkan.choices import Chooser
from devfw_vulkan.families import FAMILIES, identify
from devfw_vulkan.kernels import gemm_tiles
from devfw_vulkan.kernels.gemm_tiles import Problem
from tests.vulkan.harness import check, graph_of, limits_of, opened, random, stages_of, target, weight
from tests.vulkan.test_random_layers import DISTINCT

pytestmark = pytest.mark.usefixtures("vulkan")

X = random(64, 64, dtype=dtypes.FLOAT16)
LARGE = Problem(1, 4096, 1024, 1024, False, False, (False, False), 4)


def product(x):
    return ops.matmul(x, weight(64, 64, dtype=dtypes.FLOAT16))


def shaders_for(device):
    def layers(x):
        heads = ops.reshape(x, (1, 1, 64, 64))
        return [product(x), ops.attention(heads, heads, heads, 0.1)]

    return {step.launch.name for stage in stages_of(graph_of(layers, X), Chooser(device, {})) for step in stage}


@pytest.mark.parametrize(
    ("vendor", "device", "narrowest", "mixed_dots", "family"),
    [
        (0x8086, 0x5926, 8, False, "intel-gen9"),
        (0x8086, 0x9A49, 8, True, "intel-xe"),
        (0x8086, 0x7D55, 8, True, "intel-xe"),
        (0x8086, 0x56A0, 8, True, "intel-arc"),
        (0x8086, 0xE20B, 16, True, "intel-xe2"),
        (0x1002, 0x67DF, 64, False, "amd-gcn"),
        (0x1002, 0x73BF, 32, False, "amd-rdna"),
        (0x1002, 0x744C, 32, True, "amd-rdna3"),
        (0x106B, 0, 4, False, "apple"),
        (0x5143, 0, 64, True, "adreno"),
        (0x10DE, 0x2330, 32, True, "nvidia"),
        (0x13B5, 0, 16, True, "default"),
    ],
)
def test_a_gpu_finds_its_family(vendor, device, narrowest, mixed_dots, family):
    assert identify(vendor, device, narrowest_subgroup=narrowest, has_mixed_dots=mixed_dots) == family


def test_an_unknown_family_is_refused():
    with pytest.raises(devfw.ConfigError, match=r"'intel', which is none of .*intel-gen9"):
        limits_of("intel")


@pytest.mark.parametrize("family", FAMILIES)
def test_every_product_has_a_tiling_within_the_guaranteed_limits(family):
    device = limits_of(family, "guaranteed")
    for windowed, a, b in itertools.product((False, True), repeat=3):
        assert gemm_tiles.ranked(LARGE._replace(windowed=windowed, across=(a, b), run=1), device)


def test_the_fuzzer_meets_the_tilings_of_every_family():
    def kernels(families):
        devices = [limits_of(family) for family in families]
        scalar = {(tiling, x.family.outer_products) for x in devices for tiling in gemm_tiles.possible(False, x)}
        return scalar | {tiling for x in devices if x.matrix for tiling in gemm_tiles.possible(True, x)}

    assert kernels(DISTINCT) == kernels(FAMILIES)


@pytest.mark.parametrize("family", ["intel-gen9", "intel-xe", "intel-arc"])
def test_few_registers_do_not_mean_small_tiles(family):
    device = limits_of(family)
    assert next(iter(gemm_tiles.ranked(LARGE, device))).sums(device) == 64


@pytest.mark.usefixtures("matrices")
def test_only_real_matrices_are_used():
    from devfw_vulkan.calibration import Findings, corrected

    users = {name for name in FAMILIES if "gemm_cooperative" in shaders_for(corrected(limits_of(name), Findings()))}
    assert users == {"nvidia", "intel-arc", "amd-rdna3", "software"}
    assert limits_of("intel-gen9").matrix is None
    assert "gemm_cooperative" in shaders_for(corrected(limits_of("default"), Findings(matrices_win=True)))
    assert shaders_for(corrected(limits_of("intel-arc"), Findings(matrices_win=False))) == {"gemm", "attention"}


def test_a_tiling_that_was_timed_as_slow_gives_way():
    device = limits_of("intel-gen9")
    favourite, *others = gemm_tiles.ranked(LARGE, device)
    smaller = next(tiling for tiling in others if tiling.sums(device) == 32)
    timed = replace(device, corrections=((favourite, 3.0), (smaller, 1.0)))
    assert next(iter(gemm_tiles.ranked(LARGE, timed))).sums(device) == 32


@pytest.mark.usefixtures("matrices")
@pytest.mark.parametrize("prefers", [False, True])
def test_the_tuner_tries_both_kernels_and_its_winner_is_used(prefers):
    from devfw_vulkan.tuning import shortlist

    chooser = Chooser(replace(limits_of("nvidia"), prefers_matrices=prefers), {})
    stages_of(graph := graph_of(product, X), chooser)
    ((problem, candidates),) = chooser.asked
    tried = shortlist(candidates)
    assert (tried[0].cooperative, tried[-1].cooperative) == (prefers, not prefers)
    ((step,),) = stages_of(graph, Chooser(chooser.device, {problem: list(tried[-1])}))
    assert step.launch.name == ("gemm" if prefers else "gemm_cooperative")


@pytest.fixture
def calibration(monkeypatch, tmp_path):
    """The module, on a device that passes for an unknown GPU at its first use."""
    from devfw_vulkan import calibration, context

    monkeypatch.setenv("DEVFW_CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(context.devices()[0].attrs, "family", "default")
    monkeypatch.setattr(calibration, "_known", {})
    monkeypatch.setattr(calibration, "_SIDE", 64)
    monkeypatch.setattr(calibration, "_TILINGS", 2)
    return calibration


def unknown():
    return target(family="default", device_type="integrated", compute_units=1)


@pytest.mark.slow
@pytest.mark.usefixtures("matrices")
@pytest.mark.parametrize("has_matrices", [False, True])
def test_an_unknown_gpu_is_calibrated_once(calibration, monkeypatch, has_matrices):
    gpu = unknown().replace(supports_float16=has_matrices)
    monkeypatch.setattr(calibration, "SECONDS", 600)
    monkeypatch.setattr(calibration, "_TIMING_SHARE", 0)
    with opened(graph_of(product, X), gpu) as plan:
        timed, (findings,) = plan.chooser.device, calibration._known.values()
    assert len(timed.corrections) == 2
    assert findings.matrices_win is (timed.prefers_matrices if has_matrices else None)
    calibration._known.clear()
    monkeypatch.setattr(calibration, "_Trial", None)
    with opened(graph_of(product, X), gpu) as plan:
        assert plan.chooser.device == timed


def test_calibration_can_be_switched_off(calibration):
    assert check(product, X, on=unknown(), calibrate=False) == ["gemm"]
    check(lambda x: x + 1.0, random(4), on=unknown())
    assert not calibration._known


def test_a_model_does_not_wait_for_a_calibration_that_hangs(calibration, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(calibration, "SECONDS", 0.05)
    monkeypatch.setattr(calibration._Trial, "run", lambda self: released.wait())
    try:
        assert check(product, X, on=unknown()) == ["gemm"]
    finally:
        released.set()
