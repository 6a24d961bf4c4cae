"""Finding NVIDIA GPUs, with a mock driver and a mock torch, and not looking where there is no need."""

import dataclasses
import os
import sys
from types import SimpleNamespace

import pytest
import torch

import devfw
from devfw.runtime.placement import Request
from devfw_cuda import driver
from tests.devices.conftest import Machine, plugins  # noqa: F401
from tests.runtime.helpers import layer

_GPU = SimpleNamespace(
    name="Mock",
    uuid="0",
    is_integrated=0,
    major=7,
    minor=5,
    total_memory=2**34,
    multi_processor_count=40,
    warp_size=32,
    max_threads_per_block=1024,
    shared_memory_per_block=49152,
)


@pytest.fixture
def started(monkeypatch):
    """A machine with two NVIDIA GPUs and no Vulkan. The list grows whenever CUDA is started."""
    starts = []
    monkeypatch.setenv("DEVFW_PLUGINS", "cuda,cpu")
    monkeypatch.setattr(driver, "library", lambda: None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", lambda: starts.append(True))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: _GPU)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    return starts


def test_a_target_describes_the_gpu(started):
    target = devfw.Target.from_device(torch.device("cuda", 1))
    assert str(target) == "cuda:1 (Mock)" and devfw.Target.from_json(target.to_json()) == target
    assert (target.attrs["compute_capability"], target.attrs["memory_size"]) == ((7, 5), 2**34)
    assert not target.attrs["supports_bfloat16"] and not devfw.device("cuda:2").exists


def test_cuda_is_chosen_only_where_there_is_no_other_gpu(started, register):
    register("soft", Machine("software"))
    assert str(devfw.Target.auto_detect().device) == "cuda:0"
    started.clear()
    register("gpu", Machine("integrated"))
    assert str(devfw.compile(layer()).device) == "gpu:0" and not started
    assert list(map(str, devfw.devices())) == ["gpu:0", "cuda:0", "cuda:1", "cpu:0", "soft:0"]


def test_an_annotated_program_lands_on_its_gpu(started, register):
    register("gpu", Machine("discrete"))
    method = layer().methods["forward"]
    inputs = (dataclasses.replace(method.inputs[0], device="cuda:1"),)
    program = dataclasses.replace(layer(), methods={"forward": dataclasses.replace(method, inputs=inputs)})
    assert str(Request().place(program).site.target.device) == "cuda:1"


def _no_gpu():
    raise RuntimeError("No CUDA GPUs are available")


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda patch: patch.setitem(sys.modules, "torch", None), "needs PyTorch"),
        (lambda patch: patch.setattr(torch.version, "cuda", None), "built without CUDA"),
        (lambda patch: patch.setattr(torch.cuda, "init", _no_gpu), "cannot start CUDA: No CUDA GPUs"),
        (lambda patch: patch.setattr(torch.cuda, "get_allocator_backend", lambda: "other"), "Take other out"),
    ],
)
def test_a_missing_device_says_why(started, monkeypatch, spoil, reason):
    spoil(monkeypatch)
    with pytest.raises(devfw.DeviceError, match=f"cuda:0 is not available: .*{reason}"):
        devfw.Target.from_device("cuda")
    assert str(devfw.Target.auto_detect().device) == "cpu:0"


def test_without_a_driver_nothing_imports_torch(python):
    finished = python("""
        import sys, devfw, devfw_cuda.driver
        devfw_cuda.driver._NAME = "absent"
        devfw.devices(), devfw.Target.auto_detect()
        try:
            devfw.Target.from_device("cuda:0")
        except devfw.DeviceError as error:
            print("torch" in sys.modules, error)
    """)
    assert finished.stdout.startswith("False cuda:0 is not available: there is no NVIDIA driver")


def test_another_plugin_may_have_the_name(register, plugins, python, monkeypatch):  # noqa: F811
    register("cuda", Machine("virtual"))
    assert devfw.Target.from_device("cuda").attrs["device_type"] == "virtual"
    with pytest.raises(devfw.BackendError, match="already taken"):
        devfw.register_backend("cuda", Machine("virtual"))
    search_path = os.environ.get("PYTHONPATH", "")
    plugins({"cuda": "from devfw_reference import destroy, execute, init, is_available, targets"})
    monkeypatch.setenv("PYTHONPATH", search_path, prepend=os.pathsep)
    assert python("import devfw; print(devfw.Target.from_device('cuda'))").stdout.strip() == "cuda:0 (numpy)"
