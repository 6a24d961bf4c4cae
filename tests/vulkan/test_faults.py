"""A driver that fails, in each of the ways that real ones do."""

import gc
import os

import pytest

import devfw
import devfw.cache
from devfw.ir import dtypes, ops
from tests.vulkan.harness import assert_right, check, graph_of, opened, random, target, weight

pytestmark = pytest.mark.usefixtures("vulkan")

OUT_OF_DEVICE_MEMORY, INITIALIZATION_FAILED, DEVICE_LOST, MEMORY_MAP_FAILED = -2, -3, -4, -5
X = random(8, 16)


def layer(x):
    return ops.softmax(ops.matmul(x, weight(16, 8)), -1)


class Driver:
    """The real driver, but for the calls that `fail` spoils."""

    def __init__(self, real):
        self._real = real

    def __getattr__(self, name):
        return getattr(self._real, name)

    def fail(self, name, outcome, *, after=0, times=1):
        calls = iter(range(1 << 30))

        def spoilt(*args):
            if not after <= next(calls) < after + times:
                return getattr(self._real, name)(*args)
            if isinstance(outcome, int):
                return outcome
            raise outcome

        setattr(self, name, spoilt)


@pytest.fixture
def driver(monkeypatch, tmp_path):
    """A logical device of the test's own, with no pipelines yet, on a driver that can be made to fail."""
    from devfw_vulkan import context
    from devfw_vulkan.driver import api

    monkeypatch.setenv("DEVFW_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(context, "_open", {})
    monkeypatch.setattr(api, "lib", Driver(api.lib))
    return api.lib


def live_allocations():
    from devfw_vulkan.context import Context

    gc.collect()
    return Context.of(target()).device.allocations


def test_running_out_of_memory_at_any_allocation_leaks_nothing(driver):
    failures = 0
    while True:
        driver.fail("vkAllocateMemory", OUT_OF_DEVICE_MEMORY, after=failures, times=100)
        try:
            check(layer, X, on=target(mappable_memory_size=0))
            break
        except devfw.OutOfMemory as error:
            assert "out of device memory" in str(error)
        failures += 1
        assert live_allocations() == 0
    assert failures >= 5
    assert live_allocations() == 0


def test_a_full_mappable_window_falls_back_to_staging(driver):
    driver.fail("vkMapMemory", MEMORY_MAP_FAILED)
    check(lambda x: x + 1.0, X)


@pytest.mark.parametrize("function", ["vkQueueSubmit", "vkGetFenceStatus"])
def test_a_lost_device_is_an_error_and_the_next_model_opens_it_again(driver, function):
    with opened(graph_of(layer, X)) as plan:
        driver.fail(function, DEVICE_LOST)
        for _ in range(2):
            with pytest.raises(devfw.DeviceError, match=r"lost.*Load the model again"):
                plan.execute([X])
        lost = plan.job.context.device
    with opened(graph_of(layer, X)) as plan:
        assert plan.job.context.device is not lost
        assert_right(plan, [X])


def test_ctrl_c_during_a_call_leaves_the_plan_usable(driver):
    with opened(graph_of(layer, X)) as plan:
        driver.fail("vkGetFenceStatus", KeyboardInterrupt())
        with pytest.raises(KeyboardInterrupt):
            plan.execute([X])
        assert_right(plan, [-X])


def test_one_failed_pipeline_gives_plainer_shaders_and_says_so(driver, caplog):
    driver.fail("vkCreateComputePipelines", INITIALIZATION_FAILED)
    assert check(lambda x: layer(x) + 1.0, X) == ["gemm", "normalize", "map", "map"]
    assert "cannot compile" in caplog.text


def test_a_driver_that_compiles_nothing_declines_the_graph(driver):
    driver.fail("vkCreateComputePipelines", INITIALIZATION_FAILED, times=100)
    with pytest.raises(devfw.Unsupported, match="cannot compile"):
        check(layer, X)
    assert live_allocations() == 0


@pytest.mark.usefixtures("matrices")
def test_cooperative_matrices_that_compute_garbage_are_not_used(driver, monkeypatch, caplog):
    from devfw_vulkan import expressions

    def misread(launch, name, expr, elements, stepping=None, read=expressions.read_raw_chunk):
        read(launch, name, expr, elements * (2 if launch.name.endswith("cooperative") else 1), stepping)

    monkeypatch.setattr(expressions, "read_raw_chunk", misread)
    x = random(20, 32, dtype=dtypes.FLOAT16)
    assert check(lambda x: ops.matmul(x, weight(32, 24, dtype=dtypes.FLOAT16)), x) == ["gemm"]
    assert "do not work" in caplog.text


def test_pipelines_are_cached_on_disk_and_a_damaged_cache_is_harmless(driver, monkeypatch):
    from devfw_vulkan import context

    check(layer, X)
    (entry,) = (devfw.cache.directory() / "vulkan-pipelines").iterdir()
    entry.write_bytes(damaged := entry.read_bytes()[:-3] + b"bad")
    monkeypatch.setattr(context, "_open", {})
    check(layer, X)
    assert entry.read_bytes() != damaged


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (layer, (256, 16)),
        (lambda x: ops.pool(x, "max", (9, 9), (1, 1), [(4, 4)] * 2, (1, 1)), (1, 32, 16, 4)),
        (lambda x: ops.argsort(x, -1), (64, 64)),
    ],
    ids=["product", "pool", "sort"],
)
def test_long_work_is_split_among_submits(driver, monkeypatch, function, shape):
    from devfw_vulkan import recording

    monkeypatch.setattr(recording, "WORK_PER_UNIT", 1e5)
    x, submits = random(*shape), []
    with opened(graph_of(function, x), target(compute_units=1)) as plan:
        submit = driver.vkQueueSubmit
        driver.vkQueueSubmit = lambda *args: submits.append(args) or submit(*args)
        assert_right(plan, [x])
    assert len(submits) >= 4


def test_memory_that_is_not_coherent_is_flushed_and_invalidated(driver, monkeypatch):
    from devfw_vulkan.driver import memory

    monkeypatch.setattr(memory, "_COHERENT", 0)
    with opened(graph_of(layer, X)) as plan:
        assert_right(plan, [X])
        for function in ("vkFlushMappedMemoryRanges", "vkInvalidateMappedMemoryRanges"):
            driver.fail(function, INITIALIZATION_FAILED)
            with pytest.raises(devfw.BackendError, match=function):
                plan.execute([X])


def test_no_driver_is_told_apart_from_no_loader(no_driver, python):
    finished = python("import devfw; devfw.Target.from_device('vulkan:0')", status=1)
    assert "there is no Vulkan driver" in finished.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_an_error_rather_than_a_hang(python):
    finished = python("""
        import os, sys, devfw
        from tests.vulkan.harness import graph_of, opened, random
        x = random(4)
        with opened(graph_of(lambda x: x + 1.0, x)) as plan:
            if os.fork() == 0:
                try:
                    plan.execute([x])
                except devfw.DeviceError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()
            plan.execute([x])
    """)
    assert "forked" in finished.stdout


@pytest.mark.skipif(not os.environ.get("DEVFW_VULKAN_VALIDATE"), reason="needs the validation layer")
def test_the_validation_layer_sees_a_missing_barrier(driver):
    from devfw_vulkan.context import Context
    from devfw_vulkan.driver.commands import Stream
    from devfw_vulkan.driver.memory import Memory, allocate

    device = Context.of(target()).device
    first, second = allocate(device, [256, 256], Memory.DEVICE, 1 << 20)
    stream = Stream(device)
    commands = stream.commands()
    commands.copy(first, second)
    commands.copy(second, first)
    with pytest.raises(devfw.BackendError, match="hazard"):
        device.physical.instance.raise_complaints()
