"""What surrounds the kernels: the target, the caches, the store, state and the thread pool."""

import os
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import devfw
from devfw import testing
from devfw.ir import Graph, ops
from devfw.ir.dtypes import FLOAT16, FLOAT32, INT64
from devfw.store import Store
from devfw.testing.cases.case import Draw
from devfw.testing.cases.packed import FORMS, packed_weight
from devfw_cpu import host, isa
from devfw_cpu.codegen import jit
from devfw_cpu.kernels import panels
from tests.cpu.graphs import Maker, case, linear, plan_for, quantized

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or forks")

PRELUDE = """
import os, time, numpy as np
from devfw_cpu import isa
from devfw_cpu.codegen import jit
from tests.cpu.graphs import assert_close, case, plan_for
graph, arrays = case("softmax")
best = next(iter(isa.runnable().values()))
"""


@pytest.fixture
def run_script(python):
    return lambda script: python("-W", "ignore", "-c", PRELUDE + textwrap.dedent(script)).stdout


def test_the_target_describes_the_machine():
    attrs = devfw.Target.from_device("cpu").attrs
    assert (attrs["device_type"], attrs["isa"]) == ("cpu", next(iter(isa.runnable())))
    assert 1 <= attrs["cores"] <= os.cpu_count()
    assert 0 < attrs["l1_bytes"] <= attrs["l2_bytes"]


def test_an_isa_that_cannot_run_is_refused():
    result = testing.check(devfw.Target.from_device("cpu").replace(isa="vax"), testing.names("matmul-*")[0])
    assert result.outcome == "failed"
    assert "cannot run the target's isa 'vax'" in result.detail


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, [2.5]),
        ("0::/elsewhere", {"cpu.max": "50000 100000"}, [0.5]),
        ("3:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, [3]),
        ("1:cpu:/\n2:memory:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
    ],
)
def test_container_quotas(tmp_path, membership, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(host.quotas(membership, tmp_path)) == expected


@linux_only
def test_cores_follow_the_affinity():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(before)])
    try:
        assert host.describe().attrs["cores"] == 1
    finally:
        os.sched_setaffinity(0, before)


def test_code_is_cached_on_disk_and_damage_is_mended(tmp_path, run_script, monkeypatch):
    monkeypatch.setenv("DEVFW_CACHE_DIR", str(tmp_path))
    script = """
        compiled, original = [], jit.machine_code
        jit.machine_code = lambda *arguments: (compiled.append(1), original(*arguments))[1]
        assert_close(graph, arrays, plan_for(graph, best).run(arrays))
        print(len(compiled))
    """

    def compiles():
        return int(run_script(script))

    cold = compiles()
    assert cold > 0
    assert compiles() == 0
    for entry in (tmp_path / "cpu").iterdir():
        entry.write_bytes(entry.read_bytes()[:-40])
    assert compiles() == cold


def layer(rows):
    m = Maker()
    weight = m.weight(64, 48)
    return m.graph(ops.softmax(ops.matmul(ops.norm(m.input(rows, 64), 1e-5, center=True), weight), -1))


def packed_weights(plan):
    return {key: array for key, (_, array, _) in plan.weights._held.items()}


def test_a_new_shape_compiles_nothing_and_packs_nothing(best, monkeypatch):
    store = Store()
    first = plan_for(layer(20), best, store=store)
    packed = packed_weights(first)
    monkeypatch.setattr(jit, "Routine", None)
    for rows in (9, 21, 77):
        weights = packed_weights(plan_for(layer(rows), best, store=store))
        assert weights.keys() == packed.keys()
        assert all(weight is packed[key] for key, weight in weights.items())


@pytest.mark.parametrize("rows", [1, 64])
def test_narrow_weights_stay_narrow(best, rows):
    makers = {
        2: linear(rows, 512, 512, FLOAT16),
        1: quantized(rows, 512, 512, 8, 512),
        0.5: quantized(rows, 512, 512, 4, 64),
    }
    for bytes_each, make in makers.items():
        m = Maker()
        plan = plan_for(m.graph(make(m)), best)
        assert sum(array.nbytes for array in packed_weights(plan).values()) < 1.1 * bytes_each * 512 * 512


@pytest.mark.parametrize("name", ["int4_blocks", "int5_blocks", "int6_blocks", "int8_offsets"])
def test_weights_with_offsets_or_high_bits_stay_packed(best, name):
    x, weight = ops.placeholder((1, 288), FLOAT32), packed_weight(Draw(name, 0), FORMS[name], 64, 288)
    plan = plan_for(Graph([x], [ops.matmul(x, weight)]), best)
    assert 8 * sum(array.nbytes for array in packed_weights(plan).values()) < (FORMS[name].bits + 1.2) * weight.size


@pytest.mark.parametrize("columns", [1024, 1021])
def test_packing_makes_no_second_copy_of_a_weight(best, columns):
    weight, form = ops.constant(np.ones((512, columns), FLOAT32)), panels.dense_format(best, FLOAT32, 512)
    room = np.empty(512 * 1024, FLOAT32)
    tracemalloc.start()
    try:
        packed = form.pack(weight, lambda shape, _: room.reshape(shape))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (room == 1).all() and np.shares_memory(packed, room)
    assert peak < weight.nbytes / 10


def test_a_bad_index_leaves_the_state_as_it_was(best):
    cache, count, rows = (
        ops.placeholder((6, 8), FLOAT32),
        ops.placeholder((1,), FLOAT32),
        ops.placeholder((2, 1), INT64),
    )
    updated = ops.scatter(cache, ops.expand(rows, (2, 8)), ops.full((2, 8), 1, FLOAT32), 0, "add")
    plan = plan_for(Graph([cache, count, rows], [updated, count + 1.0], {"cache": (0, 0), "count": (1, 1)}), best)
    zeros = [np.zeros((6, 8), FLOAT32), np.zeros(1, FLOAT32)]
    state = plan.run([*zeros, np.array([[0], [1]])])
    with pytest.raises(devfw.Error, match="out of range"):
        plan.run([*state, np.array([[2], [6]])])
    assert plan.run([*state, np.array([[1], [5]])]) == state
    assert (state[0].numpy()[:, 0].tolist(), state[1].numpy().tolist()) == ([1, 2, 0, 0, 0, 1], [2])
    assert not any(array.any() for array in zeros)


def test_jobs_from_many_threads_share_the_pool(best):
    graph, arrays = case("softmax")
    (expected,) = plan_for(graph, best).run(arrays)

    def repeat(threads):
        plan = plan_for(graph, best, threads)
        return all(np.array_equal(plan.run(arrays)[0], expected) for _ in range(100))

    with ThreadPoolExecutor(6) as callers:
        assert all(callers.map(repeat, range(2, 8)))


@linux_only
def test_workers_sleep_when_idle_and_return_after_a_fork(run_script):
    script = """
        def threads():
            return set(os.listdir("/proc/self/task"))

        def state(thread):
            return open(f"/proc/self/task/{thread}/stat").read().rpartition(")")[2].split()[0]

        before = threads()
        plan = plan_for(graph, best, threads=3)
        (expected,), workers = plan.run(arrays), threads() - before
        assert len(workers) == 2
        while {state(worker) for worker in workers} != {"S"}:
            time.sleep(0.01)
        if (child := os.fork()) == 0:
            right = np.array_equal(plan.run(arrays)[0], expected)
            os._exit(0 if right and len(threads()) == 3 else 1)
        assert os.waitpid(child, 0)[1] == 0
        assert np.array_equal(plan.run(arrays)[0], expected)
    """
    run_script(script)
