"""Threads, processes and exit."""

import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import devfw
from tests.runtime.helpers import FLOAT, FourHooks, counter, layer, layer_of, rows, serve

THREADS, CALLS = 8, 200


def together(work):
    start = threading.Barrier(THREADS)

    def run(thread):
        start.wait(60)
        return work(thread)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def call_many(model, thread, shapes):
    for call in range(CALLS):
        x = rows(1 + (thread + call) % shapes, thread * CALLS + call)
        assert_allclose(model(x), layer_of(x), atol=1e-5)


def test_threads_share_a_model(device):
    with devfw.compile(layer(), device=device) as model:
        together(lambda thread: call_many(model, thread, shapes=3))


def test_threads_compile_their_own_models(device):
    together(lambda thread: call_many(devfw.compile(layer(), device=device), thread, shapes=1))


def test_threads_export_their_own_modules():
    modules, x = [torch.nn.Linear(3, 4).eval() for _ in range(THREADS)], torch.from_numpy(rows())
    results = together(lambda thread: devfw.compile(modules[thread], (x,), device="reference")(x))
    torch.testing.assert_close(results, [module(x) for module in modules])


def test_plans_are_evicted_safely_under_threads(register, caplog):
    plugin = register("mine", FourHooks())
    with devfw.compile(layer(), device="mine") as model:
        together(lambda thread: call_many(model, thread, shapes=20))
    assert (plugin.calls, plugin.live, caplog.text) == (THREADS * CALLS, {}, "")


def test_no_update_of_state_is_lost(device):
    step = np.full(3, 2.0**-11, FLOAT)
    with devfw.compile(counter(), device=device) as model:
        together(lambda thread: [model(step) for _ in range(CALLS)])
        assert_allclose(model(0 * step), np.tanh(step * THREADS * CALLS), atol=1e-5)


def test_close_waits_for_running_calls(register, caplog):
    plugin = register("mine", FourHooks())
    model = devfw.compile(layer(), device="mine")

    def work(thread):
        with pytest.raises(devfw.Error, match="closed"):
            while True:
                model(rows())
                if thread == 0 and plugin.calls > 50:
                    model.close()

    together(work)
    assert (plugin.live, caplog.text) == ({}, "")


@pytest.mark.slow
def test_programs_and_targets_go_to_other_processes(device):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        job = pool.submit(serve, layer(), devfw.Target.from_device(device), rows())
        assert_allclose(job.result(120), layer_of(rows()), atol=1e-5)


def test_an_exported_program_pickles_with_its_output_class(tmp_path):
    x = torch.tensor([3.0, 1.0, 2.0])
    program = devfw.export(lambda x: torch.sort(x), (x,))
    program.save(tmp_path / "sort.dfw")
    for source in (program, devfw.Program.read(tmp_path / "sort.dfw")):
        values, _ = devfw.compile(pickle.loads(pickle.dumps(source)), device="reference")(x)
        assert values.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "error", [kind for kind in vars(devfw).values() if isinstance(kind, type) and issubclass(kind, devfw.Error)]
)
def test_errors_cross_process_boundaries(error):
    copy = pickle.loads(pickle.dumps(error("why")))
    assert (type(copy), str(copy)) == (error, "why")


def test_a_script_may_exit_with_its_model_open_and_busy(device, python):
    finished = python(f"""
        import threading, devfw
        from tests.runtime.helpers import layer, rows
        idle, busy = (devfw.compile(layer(), device={device!r}) for _ in range(2))
        kept = idle.on_device(rows())
        def serve():
            try:
                while True:
                    busy(rows())
            except devfw.Error:
                pass
        threading.Thread(target=serve, daemon=True).start()
        busy(rows())
    """)
    assert finished.stderr == ""


def test_a_server_thread_may_outlive_the_main_thread(device, python):
    finished = python(f"""
        import threading, devfw
        from tests.runtime.helpers import layer, rows
        def serve():
            threading.main_thread().join()
            print(devfw.compile(layer(), device={device!r}, strict=True)(rows()).shape)
        threading.Thread(target=serve).start()
    """)
    assert (finished.stdout, finished.stderr) == ("(2, 4)\n", "")


def test_handles_are_destroyed_before_a_backends_own_exit_function(python):
    finished = python("""
        import atexit, devfw
        from tests.runtime.helpers import FourHooks, layer
        first = devfw.compile(layer(), device="reference")
        devfw.register_backend("mine", plugin := FourHooks())
        atexit.register(lambda: print(len(plugin.graphs), len(plugin.live)))
        second = devfw.compile(layer(), device="mine")
    """)
    assert finished.stdout.split() == ["1", "0"]
