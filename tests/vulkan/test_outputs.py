"""Large outputs, which lie in memory that the model uses again."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from tests.vulkan.harness import graph_of, opened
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
