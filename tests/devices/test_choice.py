"""Which device a model lands on."""

import dataclasses

import pytest

import devfw
from devfw import Target
from tests.runtime.helpers import layer


def chosen(program=None, **placement):
    return str(devfw.compile(program or layer(), **placement).device)


def annotated(device):
    source = layer()
    method = source.methods["forward"]
    inputs = (dataclasses.replace(method.inputs[0], device=device),)
    return dataclasses.replace(source, methods={"forward": dataclasses.replace(method, inputs=inputs)})


def test_ranking(machine):
    machine("plain", None)
    machine("gpu", "integrated", "software")
    machine("host", "cpu")
    machine("guest", "virtual")
    machine("card", "discrete")
    order = ["card:0", "gpu:0", "guest:0", "host:0", "gpu:1", "plain:0", "reference:0"]
    assert list(map(str, devfw.devices())) == order
    assert str(Target.auto_detect().device) == chosen(device=" Auto ") == chosen() == "card:0"


def test_a_software_driver_is_used_only_when_nothing_else_is_named(machine):
    machine("gpu", "software")
    assert (
        chosen(device="auto") == chosen(device=["gpu", "reference"]) == chosen(device=("gpu", "auto")) == "reference:0"
    )
    assert chosen(device="gpu") == chosen(device=["gpu:7", "gpu:0"]) == chosen(device=("gpu", 0)) == "gpu:0"


def test_the_order_of_choice(machine, monkeypatch, tmp_path):
    machine("gpu", *["discrete"] * 6)
    source = annotated("gpu:1")
    assert chosen(annotated("cpu:0")) == "gpu:0"
    assert chosen(source) == "gpu:1"
    (tmp_path / "devfw.toml").write_text('device = "gpu:2"')
    monkeypatch.setenv("DEVFW_DEVICE", " ")
    assert chosen(source) == "gpu:2"
    monkeypatch.setenv("DEVFW_DEVICE", "gpu:9, GPU:3")
    assert chosen(source) == "gpu:3"
    with Target.from_device("gpu:4"):
        assert chosen(source) == "gpu:4"
        assert chosen(source, device=devfw.device("gpu:5")) == "gpu:5"
        assert chosen(source, device="auto") == "gpu:0"


def test_an_annotation_for_a_missing_device_is_reported(machine):
    machine("gpu", "discrete")
    with pytest.warns(devfw.FallbackWarning, match="annotated for cuda:1"):
        model = devfw.compile(annotated("cuda:1"), strict=True)
    assert str(model.device) == "gpu:0" and "cuda:1" in model.explain()


def test_a_named_device_that_is_missing_is_an_error(machine, monkeypatch, tmp_path):
    machine("gpu", "discrete")
    message = r"gpu:1 does not exist.*\nDevices here: gpu:0, reference:0"
    with pytest.raises(devfw.DeviceError, match=message):
        chosen(device="gpu:1")
    (tmp_path / "devfw.toml").write_text('device = ["gpu:1"]')
    with pytest.raises(devfw.DeviceError, match=f"devfw.toml: device: {message}"):
        chosen()
    monkeypatch.setenv("DEVFW_DEVICE", "gpu:1")
    with pytest.raises(devfw.DeviceError, match=f"DEVFW_DEVICE: {message}"):
        chosen()


def test_a_target_reaches_the_backend_lowered_but_never_raised(machine):
    plugin, target = machine("gpu", "discrete"), Target.from_device("gpu")
    chosen(device=Target("gpu:0", {"fast": False}))
    assert plugin.target == target.replace(fast=False)
    with pytest.raises(devfw.DeviceError, match="asks for magic"):
        chosen(device=target.replace(magic=True))


def test_options_lie_over_the_config(machine, tmp_path):
    plugin = machine("gpu", "discrete")
    machine("other", "virtual")
    (tmp_path / "devfw.toml").write_text('[backends.gpu]\nlevel = 1\nlabel = "file"')
    for options, level in [(None, 1), ({"level": 2}, 2), ({"gpu": {"level": 3}, "other": {"level": 4}}, 3)]:
        chosen(options=options)
        assert (plugin.options.level, plugin.options.label) == (level, "file")
    for options, message in [({"levl": 2}, "Did you mean 'level'"), ({"other": {"level": "high"}}, "other.level")]:
        with pytest.raises(devfw.ConfigError, match=message):
            chosen(options=options)
    with pytest.raises(devfw.ConfigError, match=r"unknown key 'options.level'"):
        chosen(device="reference", options={"level": 1})
    with pytest.raises(devfw.ConfigError, match="Did you mean 'fp16'"):
        chosen(precision="float16")
