"""Files and pickles that 0.1.0 wrote open whole, and give the answers that they gave."""

import json
import pickle
import tomllib

import numpy as np
import pytest
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

import devfw
from devfw.lowering.scope import host_reason
from devfw.program import Call
from tests.compatibility.outputs import Extremes
from tests.compatibility.samples import FOLDER, PROGRAMS, assert_answers_as_before

pytestmark = pytest.mark.filterwarnings("ignore::devfw.FallbackWarning")

NAMES = sorted(path.stem for path in PROGRAMS.glob("*.pickle"))
CONVERTED = sorted({path.stem for path in PROGRAMS.glob("*.dfw")} - set(NAMES))
NEED_TORCH = ("call_in_torch",)


def unpickled(path):
    return pickle.loads(path.read_bytes())


@pytest.mark.parametrize("name", NAMES)
def test_a_dfw_file(name, device):
    program = devfw.Program.read(PROGRAMS / f"{name}.dfw")
    with devfw.compile(program, device=device, strict=name not in NEED_TORCH) as model:
        assert_answers_as_before(name, model, program)
        model.reset()
        assert_answers_as_before(name, model, program)


@pytest.mark.parametrize("name", CONVERTED)
def test_a_dfw_file_that_was_a_pte(name):
    program = devfw.Program.read(PROGRAMS / f"{name}.dfw")
    with devfw.compile(program, device="reference", strict=True) as model:
        assert_answers_as_before(name, model, program)


def test_every_call_that_a_file_may_hold_still_runs_without_torch():
    assert [op for op in (FOLDER / "calls.txt").read_text().split() if host_reason(Call(op, (), ()))] == []


@pytest.mark.parametrize("name", NAMES)
def test_a_pickled_program_runs_and_can_be_pickled_and_saved_again(name, tmp_path):
    program = unpickled(PROGRAMS / f"{name}.pickle")
    assert program.methods == devfw.Program.read(PROGRAMS / f"{name}.dfw").methods
    program.save(tmp_path / "again.dfw")
    for each in (program, pickle.loads(pickle.dumps(program)), devfw.Program.read(tmp_path / "again.dfw")):
        with devfw.compile(each, device="reference", strict=name not in NEED_TORCH) as model:
            assert_answers_as_before(name, model, each)


def test_a_pickled_program_keeps_the_class_of_its_output():
    def result_of(name):
        program = unpickled(PROGRAMS / f"{name}.pickle")
        return assert_answers_as_before(name, devfw.compile(program, device="reference"), program)

    assert type(result_of("named_tuple")) is Extremes
    output = result_of("hugging_face")
    assert type(output) is BaseModelOutputWithPoolingAndCrossAttentions
    assert output.pooler_output.shape == (1, 8)


def test_a_dynamic_axis_keeps_its_range():
    model = devfw.load(PROGRAMS / "dynamic_transformer.dfw", device="reference")
    assert model(np.zeros((64, 5, 8), np.float32)).shape == (64, 5, 8)
    with pytest.raises(devfw.InputError, match="64"):
        model(np.zeros((65, 5, 8), np.float32))


def test_pickled_values():
    values = unpickled(FOLDER / "values.pickle")
    assert {values["device"]} == {devfw.device("vulkan", 1)}
    assert set(values["targets"]) == {devfw.Target.from_json(path.read_text()) for path in FOLDER.glob("target_*.json")}
    result = values["result"]
    assert (result.name, result.outcome, result.detail) == ("conv-plain", "declined", "no conv")
    assert len(values["errors"]) == 9
    for name, error in values["errors"].items():
        assert (type(error), str(error)) == (getattr(devfw, name), "the cause")
    report = values["report"]
    (departure,) = report.departures
    assert (report.ok, report.error, report.notes) == (False, pytest.approx(1), [])
    assert (departure.device, departure.op) == ("doubling:0", "tanh")
    assert departure.source in str(report) and departure.detail in str(report)


def test_a_saved_target_still_describes_its_device(device):
    if not (path := FOLDER / f"target_{devfw.device(device).type}.json").exists():
        pytest.skip("0.1.0 gave this device no attributes to save")
    saved, here = devfw.Target.from_json(path.read_text()), devfw.Target.from_device(device)
    assert json.loads(saved.to_json()) == json.loads(path.read_text())
    # The attributes that 0.1.0 knew and no others, with this machine's values.
    target = devfw.Target(here.device, {name: here.attrs[name] for name in saved.attrs})
    program = devfw.Program.read(PROGRAMS / "cnn.dfw")
    with devfw.compile(program, device=target, strict=True) as model:
        assert_answers_as_before("cnn", model, program)


@pytest.mark.parametrize("form", ["toml", "json"])
def test_a_config_file(form, device, tmp_path, monkeypatch):
    text = (FOLDER / "devfw.toml").read_text()
    (tmp_path / f"devfw.{form}").write_text(text if form == "toml" else json.dumps(tomllib.loads(text)))
    monkeypatch.chdir(tmp_path)
    assert devfw.Target.from_file(f"devfw.{form}").device == devfw.device("cpu:0")
    program = devfw.Program.read(PROGRAMS / "float16.dfw")
    with devfw.compile(program, device=device) as model:  # Each backend checks its own table.
        assert_answers_as_before("float16", model, program)
    with pytest.raises(devfw.Unsupported, match="strict"):
        devfw.load(PROGRAMS / "call_in_torch.dfw")
