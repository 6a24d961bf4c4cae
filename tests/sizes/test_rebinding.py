"""A plan that is rebound to other sizes gives what a fresh one gives. DEVFW_TEST_SEEDS=0:500 sweeps more programs."""

import os

import pytest

import devfw
from devfw.ir.dtypes import FLOAT16, FLOAT32
from devfw.runtime import specialize
from devfw.runtime.compare import mismatch, tolerance_of
from tests.sizes.canaries import watching
from tests.sizes.programs import random_case

CALLS = 14
SWEEP = os.environ.get("DEVFW_TEST_SEEDS")
SEEDS = (
    range(*map(int, SWEEP.split(":")))
    if SWEEP
    else [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 16))]
)

pytestmark = pytest.mark.filterwarnings("ignore:the model keeps making plans", "ignore:a value overflowed")


def outcome(model, arguments):
    try:
        return model(*arguments)
    except devfw.InputError:
        return None


def assert_rebound_equals_fresh(seed, target, monkeypatch):
    program, calls = random_case(seed, CALLS)
    precision, rounded = ("fp16", FLOAT16) if seed % 3 == 2 else ("native", FLOAT32)
    with monkeypatch.context() as patch, devfw.compile(program, device=target, precision=precision) as fresh:
        patch.setattr(specialize.StageRunner, "_general_patterns", lambda *_: ())
        expected = [outcome(fresh, arguments) for arguments in calls]
    assert sum(wanted is not None for wanted in expected) > CALLS // 3
    with (
        watching(kind := target.device.type, monkeypatch) as watched,
        devfw.compile(program, device=target, precision=precision) as model,
    ):
        for arguments, wanted in zip(calls, expected, strict=True):
            before = arguments[0].copy()
            got = outcome(model, arguments)
            assert (got is None) == (wanted is None) and (arguments[0] == before).all()
            for a, b in zip(got or (), wanted or (), strict=True):
                # A step's rounding may be made larger by those after it.
                assert mismatch(a, b, 5 * tolerance_of([rounded])) is None, arguments[0].shape
        assert "could not vary" not in model.explain()
    assert watched or kind not in ("cpu", "vulkan")


@pytest.mark.parametrize("seed", SEEDS)
def test_a_rebound_plan_equals_a_fresh_one(seed, device, monkeypatch):
    assert_rebound_equals_fresh(seed, devfw.Target.from_device(device), monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "profile"), [(0, "large"), (1, "large"), (3, "guaranteed"), (4, "guaranteed")])
def test_under_the_rules_for_other_gpus(seed, profile, vulkan, monkeypatch):
    from tests.vulkan.harness import target

    assert_rebound_equals_fresh(seed, target(profile), monkeypatch)
