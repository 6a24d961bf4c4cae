"""Device strings and targets."""

import asyncio
import copy
import json
import pickle
import threading

import pytest
import torch

import devfw
from devfw import Device, Target


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (("vulkan:1",), "vulkan:1"),
        (("vulkan",), "vulkan:0"),
        (("vulkan", 2), "vulkan:2"),
        ((("vulkan", 2),), "vulkan:2"),
        ((" Vulkan:0\r\n",), "vulkan:0"),
        (("CPU",), "cpu:0"),
        ((Device("vulkan", 3),), "vulkan:3"),
        ((torch.device("cpu"),), "cpu:0"),
        ((torch.device("vulkan", 1),), "vulkan:1"),
        (("cuda:0",), "cuda:0"),
        ((torch.device("cuda"),), "cuda:0"),
    ],
)
def test_spellings(args, expected):
    device = devfw.device(*args)
    assert str(device) == f"{device.type}:{device.index}" == expected
    assert {device, devfw.device(expected), pickle.loads(pickle.dumps(device))} == {device}


_REFUSED = ["vulkan:", ":0", "vulkan:-1", "vulkan:1_0", "vulkan:0:0", "vulkan 1", "vulkan: 1", "vulkan:+1", "", "auto"]
_REFUSED += ["vulkan:\u0661", "vul\u212aan", "vulkan:" + "9" * 5000, None, 0, b"cpu"]
_REFUSED += [("vulkan:0", 1), ("vulkan", -1), ("vulkan", True), ("vulkan", 1.0), ("vulkan", "0")]


@pytest.mark.parametrize("name", _REFUSED, ids=lambda name: ascii(name)[:20])
def test_refused(name):
    with pytest.raises(devfw.DeviceError):
        devfw.device(name)


@pytest.mark.parametrize("name", ["vulcan:0", "gpu:0", torch.device("mps")])
def test_an_unknown_type_gets_a_suggestion(name):
    with pytest.raises(devfw.DeviceError, match="Did you mean 'vulkan'"):
        devfw.device(name)


def test_importing_and_parsing_load_neither_torch_nor_a_plugin(python):
    finished = python("""
        import sys, devfw
        devfw.device("vulkan:0"), devfw.device("cuda:0"), devfw.compile
        devfw.Target.from_json('{"device": "vulkan:0"}')
        print([name for name in sys.modules if name.startswith(("torch", "vulkan", "llvmlite", "devfw_"))])
    """)
    assert finished.stdout.strip() == "[]"


def test_a_real_target_is_plain_data(device):
    target = Target.from_device(device)
    assert (target.kind, target.device) == (devfw.device(device).type, devfw.device(device))
    assert target.device.exists and target.device in devfw.devices()
    assert not Device(target.kind, 99).exists
    twins = [Target.from_json(target.to_json()), pickle.loads(pickle.dumps(target)), copy.deepcopy(target)]
    assert {target, *twins} == {target}
    assert json.loads(json.dumps(target.attrs)).keys() == target.attrs.keys()


def test_replace_makes_a_checked_copy():
    target = Target("gpu:0", {"supports_float16": True, "shapes": [[16, 16, 16]]})
    assert target.replace(supports_float16=False, shapes=[]).attrs == {"supports_float16": False, "shapes": ()}
    assert target.attrs == {"supports_float16": True, "shapes": ((16, 16, 16),)}
    with pytest.raises(devfw.ConfigError, match="Did you mean 'supports_float16'"):
        target.replace(supports_fp16=False)
    with pytest.raises(devfw.ConfigError, match="a value like True"):
        target.replace(supports_float16="no")
    with pytest.raises(TypeError, match="replace"):
        target.attrs["supports_float16"] = False


@pytest.mark.parametrize(
    "text",
    ["", "[]", "{}", '{"device": "cpu", "attrs": 3}', '{"device": ":"}', "[" * 100_000, None],
    ids=lambda text: repr(text)[:20],
)
def test_bad_json(text):
    with pytest.raises(devfw.Error):
        Target.from_json(text)


def test_with_nests_and_belongs_to_one_thread():
    outer, inner, seen = Target("a:0"), Target("b:0"), []
    with outer:
        with pytest.raises(KeyError), inner:
            assert Target.current() is inner
            raise KeyError
        assert Target.current() is outer
        thread = threading.Thread(target=lambda: seen.append(Target.current()))
        thread.start()
        thread.join()
    assert seen == [None] and Target.current() is None


def test_with_belongs_to_one_task():
    async def inside(target):
        with target:
            await asyncio.sleep(0)
            return Target.current()

    async def both():
        return await asyncio.gather(inside(Target("a:0")), inside(Target("b:0")))

    assert asyncio.run(both()) == [Target("a:0"), Target("b:0")]
