"""Living in a process where the user has torch, with settings, threads and memory of their own."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import devfw
from devfw import testing
from devfw_cuda import kernels, tensors


@pytest.fixture(scope="module")
def example():
    """A program for any batch size, an input, and its answer in float64."""
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(32, 64, 3), nn.Flatten(), nn.Linear(64 * 36, 64)).eval()
    x = torch.randn(16, 32, 8, 8)
    program = devfw.export(module, (x,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    return program, x.numpy(), module.double()(x.double()).detach().numpy()


def assert_float32_exact(actual, expected):
    assert np.linalg.norm(actual - expected) < 3e-6 * np.linalg.norm(expected)  # TF32 gives 3e-4.


def _settings():
    matmul = torch.backends.cuda.matmul
    return matmul.allow_tf32, matmul.allow_fp16_reduced_precision_reduction, torch.backends.cudnn.allow_tf32


def test_the_users_settings_neither_count_nor_change(cuda, example, request):
    program, x, expected = example
    torch.backends.cuda.matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", False))
    kind = "cuda" if torch.cuda.is_available() else "cpu"
    with torch.inference_mode(), torch.autocast(kind), torch.device("meta"):
        model = devfw.compile(program, device=cuda, strict=True)
        assert_float32_exact(model(x), expected)
        assert_float32_exact(model.on_device(x).numpy(), expected)
    assert_float32_exact(model(x), expected)
    assert _settings() == (True, True, True)


def test_deterministic_mode_neither_counts_nor_changes(cuda, request):
    torch.set_deterministic_debug_mode("error")
    request.addfinalizer(lambda: torch.set_deterministic_debug_mode("default"))
    assert {result.outcome for result in testing.run(cuda, "sca*-float32")} == {"passed"}
    assert torch.are_deterministic_algorithms_enabled()


def test_new_shapes_upload_no_weights(cuda, example, monkeypatch):
    program, x, expected = example
    model, filled = devfw.compile(program, device=cuda), []
    monkeypatch.setattr(tensors, "fill", lambda *args: filled.append(args))
    assert_float32_exact(model(x[:5]), expected[:5])
    assert filled == []


def test_running_out_of_memory_is_an_error_that_passes(cuda, example, monkeypatch):
    def exhausted(*args):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9 GiB. GPU 0 has 1 GiB free. Advice")

    program, x, expected = example
    model = devfw.compile(program, device=cuda)
    with monkeypatch.context() as patch, pytest.raises(devfw.OutOfMemory, match="allocate 9 GiB"):
        patch.setitem(kernels.KERNELS, "conv", exhausted)
        model(x[:3])
    assert_float32_exact(model(x[:3]), expected[:3])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_spawn(cuda, example):
    program, x, expected = example
    model = devfw.compile(program, device=cuda)
    kept = model.on_device(x)
    if not (child := os.fork()):
        status = 1
        try:
            for use in (lambda: model(x), lambda: model(x[:3]), kept.numpy):
                with pytest.raises(devfw.DeviceError, match="spawn"):
                    use()
            del use
            model.close()
            gc.collect()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert_float32_exact(model(x), expected)


def test_recording_while_another_thread_uses_cuda(gpu, example):
    program, x, expected = example
    done = threading.Event()

    def neighbour():
        size = 64
        while not done.is_set():
            size = size % 1500 + 37
            with torch.cuda.stream(torch.cuda.Stream() if size % 2 else None):
                noise = torch.randn(size, size, device=gpu)
                assert (noise @ noise.T).trace().item() > 0

    def user(_):
        with devfw.compile(program, device=gpu) as model:
            for batch in range(2, 10):
                assert_float32_exact(model(x[:batch]), expected[:batch])

    with ThreadPoolExecutor(4) as pool:
        busy = pool.submit(neighbour)
        try:
            list(pool.map(user, range(3)))
        finally:
            done.set()
        busy.result()


def test_an_interrupted_recording_still_gives_the_answer(gpu, example, monkeypatch):
    def interrupted(*args, real=kernels.KERNELS["conv"]):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(torch.cuda.synchronize).exception()
        return real(*args)

    program, x, expected = example
    model = devfw.compile(program, device=gpu)
    with monkeypatch.context() as patch, pytest.warns(devfw.FallbackWarning, match="synchronize"):
        patch.setitem(kernels.KERNELS, "conv", interrupted)
        assert_float32_exact(model(x[:3]), expected[:3])
    assert_float32_exact(model(x[:4]), expected[:4])


class Spread(nn.Module):
    def forward(self, x):
        return (x[:, None] * x).softmax(-1).sum(0)


def test_memory_runs_out_and_comes_back(gpu):
    program = devfw.export(Spread(), (torch.ones(8),), dynamic_shapes=({0: torch.export.Dim("size")},))
    devfw.compile(program, device=gpu).close()
    before = torch.cuda.memory_reserved(gpu)
    with devfw.compile(program, device=gpu) as model:
        with pytest.raises(devfw.OutOfMemory):
            model(np.ones(900_000, np.float32))
        np.testing.assert_allclose(model(np.ones(8192, np.float32)), 1, rtol=1e-4)
        assert torch.cuda.memory_reserved(gpu) > before + 2**28
    assert torch.cuda.memory_reserved(gpu) < before + 2**26
