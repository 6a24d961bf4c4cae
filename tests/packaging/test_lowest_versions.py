"""The command, and each extra alone, work with the lowest release of each dependency that `pyproject.toml` allows."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from devfw.language.source import Source
from tests.language.test_server import chat, client_at
from tests.language.test_stored import save
from tests.language.tiny import tiny_model
from tests.onnx.models import build
from tests.packaging.test_install import ROOT, output_of

pytestmark = pytest.mark.slow

MODEL, DIGITS = ROOT / "examples" / "sort.pte", ROOT / "examples" / "digits.npy"
SORTED = "[[1 1 2 3 3 4 5 5 6 9]]"
CONFIG = 'device = "{}"\nstrict = true\n[backends.cpu]\nthreads = 1\n[backends.vulkan]\nfusion = false\n'


def install_lowest(folder, *more):
    """Gives the folder of its programs. What the dependencies need comes in its newest release, as for a user."""
    uv = (sys.executable, "-m", "uv")
    output_of(*uv, "venv", "--python", sys.executable, folder)
    lowest = ("--resolution", "lowest-direct", "--requirements", ROOT / "pyproject.toml")
    output_of(*uv, "pip", "install", "--python", folder, *lowest, *more, ROOT)
    return folder / ("Scripts" if os.name == "nt" else "bin")


def install_with_torch(folder, extra):
    """torch is gigabytes, so the tests' own is linked in, with what it needs and no more."""
    (excluded := folder.with_name("excluded.txt")).write_text("torch")
    programs, names = install_lowest(folder, "--extra", extra, "--excludes", excluded), ["torch"]
    packages = Path(output_of(programs / "python", "-c", "import site; print(site.getsitepackages()[-1])").strip())
    for name in names:
        found = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in found.files} - {"..", *os.listdir(packages)}:
            (packages / top).symlink_to(found.locate_file(top))
        needs = map(Requirement, found.requires or ())
        names += {need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})} - {*names}
    return programs


def test_the_command_works_on_the_lowest_versions(vulkan, tmp_path):
    programs = install_lowest(tmp_path / "venv")

    def devfw(*arguments):
        return output_of(programs / "devfw", *arguments, cwd=tmp_path)

    assert SORTED in devfw("run", MODEL, "--input", DIGITS)
    assert "convert" in devfw("--help")
    assert "--precision" in devfw("run", "--help")
    assert vulkan in devfw("devices")
    assert "forward" in devfw("inspect", MODEL)
    devfw("convert", MODEL, "packed.dfw", "--weights", "int8")
    assert "uint8" in {weight["dtype"] for weight in json.loads(devfw("inspect", "packed.dfw", "--json"))["weights"]}
    for device in ("cpu:0", vulkan):
        (tmp_path / "devfw.toml").write_text(CONFIG.format(device))
        printed = devfw("run", "packed.dfw", "--input", DIGITS, "--precision", "fp16")
        assert SORTED in printed and f"on {device}" in printed
        assert "agree with the reference" in devfw("check", MODEL, "--input", DIGITS)
        assert "GFLOP/s" in devfw("profile", MODEL, "--input", DIGITS)


def test_the_extra_torch_alone(tmp_path):
    programs = install_with_torch(tmp_path / "venv", "torch")
    code = """import devfw, torch
module, x = torch.nn.Linear(4, 2), torch.randn(3, 4)
wanted = module(x).detach()
torch.testing.assert_close(devfw.compile(module, (x,), device="cpu")(x), wanted)
device = devfw.torch_device("reference")
torch.testing.assert_close(module.to(device)(x.to(device)).cpu(), wanted)
print("agreed")"""
    assert output_of(programs / "python", "-c", code, cwd=tmp_path) == "agreed\n"


def test_the_extra_generate_alone(tmp_path):
    programs = install_with_torch(tmp_path / "venv", "generate")
    counting = ("--prompt", "1, 2, 3, 4, 5, 6,", "--max-new-tokens", "4", "--temperature", "0")
    assert "7, 8" in output_of(programs / "devfw", "generate", "distilbert/distilgpt2", *counting, cwd=tmp_path)


def test_the_extra_examples_alone(tmp_path):
    python, speech = (
        install_with_torch(tmp_path / "venv", "examples") / "python",
        ROOT / "tests/torch_device/speech.ogg",
    )
    assert "analog clock" in output_of(python, ROOT / "examples" / "classify.py", cwd=tmp_path)
    assert "fine today" in output_of(python, ROOT / "examples" / "transcribe.py", speech, "--device", "cpu")


def test_the_extra_onnx_alone(tmp_path):
    programs = install_lowest(tmp_path / "venv", "--extra", "onnx")
    np.save(tmp_path / "x.npy", x := np.float32([[1, 10]]))
    model = build("y = MatMul(x, w)", {"x": x}, w=np.float32([[1, 2], [3, 4]]))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert "[[31. 42.]]" in output_of(programs / "devfw", "run", "model.onnx", "--input", "x.npy", cwd=tmp_path)


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    folder = save(tiny_model(num_hidden_layers=1), tmp_path_factory.mktemp("model"))
    Source(folder).conversion().write(folder / "tiny.dfw")
    return folder / "tiny.dfw"


def test_the_extra_chat_alone(language_model, tmp_path):
    programs = install_lowest(tmp_path / "venv", "--extra", "chat")
    arguments = ("chat", language_model, "--device", "cpu", "--max-new-tokens", "8", "--temperature", "0")
    answer = output_of(programs / "devfw", *arguments, input="Hello\n", cwd=tmp_path)
    assert answer.strip() and answer == output_of(sys.executable, "-m", "devfw", *arguments, input="Hello\n")


def test_the_extra_serve_alone(language_model, tmp_path):
    programs = install_lowest(tmp_path / "venv", "--extra", "serve")
    command = [programs / "devfw", "serve", language_model, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": ""}) as process:
        try:
            with client_at(re.search(r"http://\S+", process.stderr.readline())[0]) as client:
                *_, last = chat(client, max_tokens=3, stop=["a", "b"], stream=True, logit_bias={9: 100})
                assert last.choices[0].finish_reason == "length"
        finally:
            process.kill()
