"""Outputs that are spared a copy: large ones lie in memory that is used again, and shaders write small ones out."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from devfw.ir import ops
from devfw.ir.dtypes import FLOAT16
from tests.vulkan.harness import assert_right, graph_of, opened, random, target
from tests.vulkan.test_faults import OUT_OF_DEVICE_MEMORY, driver  # noqa: F401

pytestmark = pytest.mark.usefixtures("vulkan")

X = np.arange(300_001, dtype=np.float32)
GRAPH = graph_of(lambda x: [x + 1, x * 2], X)


@pytest.fixture
def plan():
    with opened(GRAPH) as plan:
        if not plan.job.context.device.physical.import_alignment:
            pytest.skip("the driver cannot use the host's memory")
        yield plan


def test_memory_is_used_again_only_when_no_view_of_it_is_left(plan):
    views = [output[5:].view(np.int32)[::2] for output in plan.execute([X])]
    before = [view.copy() for view in views]
    addresses = {output.ctypes.data for turn in range(4) for output in plan.execute([X + turn + 1])}
    assert len(addresses) <= 4 and all(map(np.array_equal, views, before))


def test_kept_outputs_stay_right_and_hold_little_of_the_driver(plan):
    device = plan.job.context.device
    before = device.allocated_bytes
    kept = [plan.execute([X + turn]) for turn in range(24)]
    assert 0 < device.allocated_bytes - before < 7 * X.nbytes
    plan.close()
    assert device.allocated_bytes < before
    for turn, (first, second) in enumerate(kept):
        assert np.array_equal(first, X + turn + 1) and np.array_equal(second, 2 * (X + turn))
        assert first.flags.writeable and first.flags.aligned


def test_a_driver_that_refuses_the_memory_gets_a_copy(driver, plan):  # noqa: F811
    driver.vkAllocateMemory = lambda *_: OUT_OF_DEVICE_MEMORY
    first, _ = plan.execute([X])
    assert first.flags.owndata and np.array_equal(first, X + 1)


def test_tensors_of_the_device_go_in_and_come_out(plan):
    on_device, _ = plan.execute([X], on_device=True)
    assert np.array_equal(plan.execute([on_device])[1], 2 * (X + 1))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_an_output_lasts_through_a_fork_and_the_exit():
    script = """
        import atexit, os
        atexit.register(lambda: print(last[-1]))  # It runs after the device has gone.
        from tests.vulkan.test_outputs import GRAPH, X, opened
        plan = opened(GRAPH).thing
        first = plan.execute([X])[0]
        reading, writing = os.pipe()
        if not os.fork():
            os.read(reading, 1)
            os._exit(int(first[0]))
        first[:] = 7
        del first
        last = plan.execute([X + 1])[0]
        os.write(writing, b"!")
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["1", "300002.0"]


@pytest.mark.parametrize("profile", [None, "guaranteed"])
def test_shaders_write_small_outputs_to_the_host_with_no_atomics_and_never_read_them(profile):
    def outputs(x, indices):
        read_again = ops.scan(x, "sum", 0)
        added = ops.scatter(x, indices, x, 0, "add")
        spread = ops.expand(ops.reshape(x, (1, 1000)), (5, 1000)) + 1
        return [x + 1, ops.reduce(read_again, "sum", [0]), read_again, added, ops.cast(x, FLOAT16), spread]

    arrays = [random(1000), np.arange(1000) // 2]
    with opened(graph_of(outputs, *arrays), target(profile)) as plan:
        direct = [buffer in plan.placement.direct_outputs for buffer in plan.job.scheduled.outputs]
        assert direct == [True, True, True, True, False, False]
        kernels = plan.job.scheduled.kernels
        assert not any(buffer.role == "output" for kernel in kernels for buffer in kernel.reads())
        assert [kernel.writes[0].place.buffer.role for kernel in kernels if kernel.op == "scatter"] == ["temporary"]
        assert_right(plan, arrays)
        earlier, *_ = plan.execute(arrays)
        kept, *_ = plan.execute([2 * arrays[0], arrays[1]], on_device=True)
        plan.execute([0 * arrays[0], arrays[1]])
        assert np.array_equal(earlier, arrays[0] + 1) and np.array_equal(kept.numpy(), 2 * arrays[0] + 1)
