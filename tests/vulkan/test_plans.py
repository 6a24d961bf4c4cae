"""What plans share, keep and leave on the device."""

import numpy as np
import pytest

import devfw
from devfw.ir import Graph, dtypes, ops
from tests.vulkan.harness import assert_right, graph_of, opened, random, target, weight

pytestmark = pytest.mark.usefixtures("vulkan")


def shaders(plan):
    return {step.shader for stage in plan.stages for step in stage}


def test_a_new_shape_uploads_no_weights_and_needs_no_new_pipeline(monkeypatch):
    store, w = devfw.Store(), weight(64, 32)
    value = type(w).value.fget

    def layer(x):
        return ops.softmax(ops.matmul(x, w) + weight(32), -1)

    with opened(graph_of(layer, random(40, 64)), store=store) as first:
        with monkeypatch.context() as patch:
            patch.setattr(
                type(w), "value", property(lambda c: value(c) if c.size == 1 else pytest.fail(f"{c} was read"))
            )
            later = opened(graph_of(layer, x := random(57, 64)), store=store)
        with later as second:
            assert shaders(second) == shaders(first)
            assert_right(second, [x])


@pytest.mark.parametrize("mappable", [{}, {"mappable_memory_size": 0}], ids=["mapped", "staged"])
def test_weights_are_uploaded_by_several_threads(mappable, monkeypatch):
    monkeypatch.setattr("devfw_vulkan.driver.transfer._BYTES_A_THREAD", 1000)
    monkeypatch.setattr("devfw_vulkan.driver.transfer._STAGING_BYTES", 1024)
    weights, x = [weight(16, 16 + 4 * extra) for extra in range(9)], random(2, 16)
    graph = graph_of(lambda a: ops.concat([ops.matmul(a, w) for w in weights], 1), x)
    with opened(graph, target(**mappable)) as plan:
        assert_right(plan, [x])


def test_a_large_input_is_written_by_several_threads(monkeypatch):
    monkeypatch.setattr("devfw_vulkan.driver.transfer._FILLED_BY_A_THREAD", 1000)
    x = random(37, 29)
    with opened(graph_of(lambda a: a + 1.0, x)) as plan:
        assert_right(plan, [x])


@pytest.mark.parametrize("dispatches", [0, 8], ids=["copied", "where they lie"])
def test_results_stay_on_the_device_and_a_later_call_leaves_them_alone(dispatches, monkeypatch):
    monkeypatch.setattr("devfw_vulkan.plan._LENDING_DISPATCHES", dispatches)
    x = random(6, 8)
    for on in (target(), target(mappable_memory_size=0)):
        with opened(graph_of(lambda a, b: a * 2.0 + b, x, x), on) as plan:
            (first,) = plan.execute([x, x], on_device=True)
            (second,) = plan.execute([first, x], on_device=True)
            (third,) = plan.execute([x, second])
        assert isinstance(first, devfw.DeviceTensor)
        np.testing.assert_allclose([first.numpy(), second.numpy(), third], [3 * x, 7 * x, 9 * x], rtol=1e-6)


def test_results_on_the_device_reuse_their_memory():
    x = random(300_000)
    with opened(graph_of(lambda a: a + 1.0, x)) as plan:
        (value,) = plan.execute([x], on_device=True)
        (value,) = plan.execute([value], on_device=True)  # An input and a result now have a block each.
        held = plan.job.context.device.allocations
        for _ in range(10):
            (value,) = plan.execute([value], on_device=True)
        assert plan.job.context.device.allocations <= held
        np.testing.assert_allclose(value.numpy(), x + 12, rtol=1e-5)


def test_a_cache_is_updated_in_place_and_survives_a_bad_position():
    cache, row = ops.placeholder((6, 8), dtypes.FLOAT32), ops.placeholder((1, 8), dtypes.FLOAT32)
    position = ops.placeholder((1, 1), dtypes.INT64)
    updated = ops.scatter(cache, ops.expand(position, (1, 8)), row, 0, unique=True)
    with opened(Graph([cache, position, row], [updated], {"cache": (0, 0)})) as plan:
        assert [step.kernel.op for stage in plan.stages for step in stage] == ["scatter"]
        expected, new = random(6, 8), random(1, 8)
        (state,) = plan.execute([expected, np.array([[2]]), new])
        with pytest.raises(devfw.InputError, match="out of range"):
            plan.execute([state, np.array([[6]]), new])
        assert plan.execute([state, np.array([[4]]), -new]) == [state]
        expected[[2, 4]] = np.concatenate([new, -new])
        np.testing.assert_array_equal(state.numpy(), expected)


def test_tuning_remembers_its_winners_for_this_device(monkeypatch, tmp_path):
    from devfw_vulkan import profiling, tuning

    def slow_unless_rolled_out(plan, inputs, seconds):
        steps = [step for step, _ in profiling.time_steps(plan, inputs, 0)]
        return [(step, 1.0 if step.launch.constants["ROWS_AT_ONCE"] > 1 else 2.0) for step in steps]

    monkeypatch.setenv("DEVFW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "CANDIDATES", 2)
    monkeypatch.setattr(tuning, "time_steps", slow_unless_rolled_out)
    x, reports = random(1, 6, 6, 4), []
    graph = graph_of(lambda x: ops.pool(x, "sum", (2, 2), (1, 1), [(0, 0)] * 2, (1, 1)), x)
    with opened(graph) as plan:
        tuning.tune(plan, [x], lambda *progress: reports.append(progress))
    assert reports[-1][0] == reports[-1][1]
    for tuned, rows_at_once in ((True, 2), (False, 1)):
        with opened(graph, tuned=tuned) as plan:
            assert plan.stages[0][0].launch.constants["ROWS_AT_ONCE"] == rows_at_once
            assert_right(plan, [x])


def test_a_large_map_of_an_odd_size_goes_in_quads_and_a_tail():
    arrays = [random((1 << 19) + 3, seed=seed) for seed in range(2)]
    with opened(graph_of(lambda a, b: a * 2.0 + b, *arrays)) as plan:
        assert [step.launch.constants["WIDTH"] for stage in plan.stages for step in stage] == [4, 1]
        assert_right(plan, arrays)
