"""`devfw run`, `inspect` and `convert`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import devfw
from devfw.cli import app
from tests.files.test_dfw import sample, with_step
from tests.pte.samples import FOLDER, calls, pte

EXAMPLES = Path(__file__).parents[2] / "examples"
((_, (A, B), ARITH_OUTPUTS),) = calls("arith_xnnpack")


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DEVFW_DEVICE", "reference")


def succeeds(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def fails(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 1 and result.output.startswith("error: ") and result.output.count("\n") == 1
    return result.output


def assert_saved(expected):
    with np.load("out.npz") as saved:
        assert list(saved) == [f"out{position}" for position in range(len(expected))]
        for name, want in zip(saved, expected, strict=True):
            np.testing.assert_allclose(saved[name], want, atol=1e-4, strict=True)


def test_the_example_sorts_without_torch():
    code = "import sys; sys.modules.update(torch=None, executorch=None); from devfw.cli import main; main()"
    words = ["run", EXAMPLES / "sort.pte", "--input", EXAMPLES / "digits.npy", "--device", "cpu"]
    printed = subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, check=True).stdout
    assert "in0: int64[1, 10] = [[3 1 4 1 5 9 2 6 5 3]]\nout0: int64[1, 10] = [[1 1 2 3 3 4 5 5 6 9]]" in printed


def test_the_example_sorts_other_digits(device):
    with devfw.load(EXAMPLES / "sort.pte", device=device, strict=True) as model:
        for digits in np.random.default_rng(0).integers(0, 10, (20, 1, 10)):
            np.testing.assert_array_equal(model(digits), np.sort(digits))


@pytest.mark.parametrize(
    "words",
    [
        [FOLDER / "arith_xnnpack.npz"],
        ["a.npy", "b.npy"],
        ["a.npy", "--input", "b.npy"],
        ["second.npz", "a.npy"],
        ["unnamed.npz"],
        ["as people save.npz"],
    ],
)
def test_the_ways_to_give_inputs(words):
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.savez("second.npz", in1=B)
    np.savez("unnamed.npz", A, B)
    np.savez_compressed("as people save.npz", in1=B.astype(">f4"), in0=np.asfortranarray(A, np.float64))
    printed = succeeds("run", pte("arith_xnnpack"), "--input", *words, "--output", "out.npz", "--strict")
    assert "random" not in printed and "warning" not in printed
    assert_saved(ARITH_OUTPUTS)


def test_rounding_an_input_is_reported_and_losing_it_is_refused():
    np.savez("fine.npz", A + np.float64(1e-12), B)
    assert "rounded from float64 to float32" in succeeds("run", pte("arith_xnnpack"), "--input", "fine.npz")
    np.savez("huge.npz", A * np.float64(1e100), B)
    assert "cannot hold" in fails("run", pte("arith_xnnpack"), "--input", "huge.npz")
    np.save("halves.npy", np.full((1, 12), 0.5))
    assert "must be int64" in fails("run", pte("encoder_portable"), "--input", "halves.npy")


@pytest.mark.parametrize("name", ["encoder_xnnpack", "dtypes_portable", "bf16_portable", "dynbatch_vulkan"])
def test_random_inputs_are_seeded_and_announced(name):
    printed = succeeds("run", pte(name), "--output", "out.npz")
    assert "inputs are random" in printed and printed == succeeds("run", pte(name), "--output", "out.npz")


def test_choosing_a_method():
    assert "encode, project, get_width" in fails("run", pte("multimethod_xnnpack"))
    succeeds("run", pte("multimethod_xnnpack"), "--method", "get_width", "--output", "out.npz")
    assert_saved([np.array(4)])


def test_named_inputs_and_nested_outputs():
    sample().save("model.dfw")
    np.savez("in.npz", x=np.ones((1, 3)), in1=2)
    succeeds("run", "model.dfw", "--method", "step", "--input", "in.npz", "--output", "out.npz")
    assert_saved([np.array([[8, 22]], np.float32)] * 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--input", "absent.npy"], "No such file"),
        (["--input", "text.npy"], "numpy.save"),
        (["--input", "objects.npy"], "allow_pickle"),
        (["--input", "cut.npz"], "cannot read cut.npz"),
        (["--input", "a.npy"], "no array was given for in1"),
        (["--input", "a.npy", "a.npy", "a.npy"], "takes 2 inputs"),
        (["--input", "a.npy", "row.npy"], "'in1' must be float32[3, 4]"),
        (["--input", "misnamed.npz"], "other arrays are named left, right"),
        (["--input", "a.npy", "a.npy", "--output", "a.npy"], "choose another"),
        (["a.npy"], "--input"),
        (["--output", "absent/out.npz"], "cannot write"),
        (["--device", "vulcan"], "vulkan"),
        (["--precision", "fp8"], "fp16"),
    ],
)
def test_a_mistake_gets_one_message(words, message):
    np.save("a.npy", A)
    np.save("row.npy", A[0])
    np.save("objects.npy", np.array([{}]))
    np.savez("misnamed.npz", left=A, right=B)
    Path("text.npy").write_text("1 2 3")
    Path("cut.npz").write_bytes(Path("misnamed.npz").read_bytes()[:100])
    assert message in fails("run", pte("arith_xnnpack"), *words)


def test_convert_takes_in_the_ptd():
    shutil.copy(pte("external_xnnpack"), "model.pte")
    assert "model.ptd is missing" in fails("convert", "model.pte", "model.dfw")
    assert "must end in .dfw" in fails("convert", "model.pte", "model.pte")
    succeeds("convert", "model.pte", "model.dfw", "--data", FOLDER / "external_xnnpack.ptd")
    succeeds("run", "model.dfw", "--input", FOLDER / "external_xnnpack.npz", "--output", "out.npz")
    assert_saved(next(calls("external_xnnpack"))[2])


def test_inspect_shows_annotations_before_and_after_conversion():
    succeeds("convert", pte("device_xnnpack"), "model.dfw")
    report = json.loads(succeeds("inspect", pte("device_xnnpack"), "--json"))
    assert report == json.loads(succeeds("inspect", "model.dfw", "--json"))
    (method,) = report["methods"]
    assert method["inputs"] == [
        {"name": "in0", "dtype": "float32", "shape": [2, 16], "device": "cpu:0", "scalar": False}
    ]
    assert [entry["device"] for entry in method["annotations"]] == ["cuda:1"] * 2
    assert "2 inner tensors on cuda:1" in succeeds("inspect", "model.dfw")


def test_inspect_shows_bounds_state_and_constants():
    assert "float32[in0_0<=8, " in succeeds("inspect", pte("dynbatch_xnnpack"))
    assert "state: 1 tensor, 12 bytes" in succeeds("inspect", pte("counter_portable"))
    assert "method get_width\n  returns 4" in succeeds("inspect", pte("multimethod_xnnpack"))


def test_names_from_a_file_stay_text():
    with_step(name="[bold]\x1b[2J\nmethod fake").save("model.dfw")
    assert "method [bold]\\x1b[2J\\nmethod fake\n" in succeeds("inspect", "model.dfw")
