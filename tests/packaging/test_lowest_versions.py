"""The command works with the lowest release of each dependency that `pyproject.toml` allows."""

import json
import os
import re
import subprocess
import sys

import pytest

from devfw.language.source import Source
from tests.language.test_server import chat, client_at
from tests.language.test_stored import save
from tests.language.tiny import tiny_model
from tests.packaging.test_install import ROOT, borrow_packages, output_of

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


def test_the_extras_work_on_their_lowest_versions(tmp_path):
    """But for torch, which is gigabytes: the tests' own is borrowed."""
    (tmp_path / "borrowed.txt").write_text("torch")
    extras = ("--extra", "generate", "--extra", "examples", "--excludes", tmp_path / "borrowed.txt")
    programs = install_lowest(tmp_path / "venv", *extras)
    borrow_packages(programs / "python")
    counting = ("--prompt", "1, 2, 3, 4, 5, 6,", "--max-new-tokens", "4", "--temperature", "0")
    assert "7, 8" in output_of(programs / "devfw", "generate", "distilbert/distilgpt2", *counting, cwd=tmp_path)
    assert "analog clock" in output_of(programs / "python", ROOT / "examples" / "classify.py", cwd=tmp_path)


def test_the_server_works_on_its_lowest_versions_alone(tmp_path):
    programs = install_lowest(tmp_path / "venv", "--extra", "serve")
    folder = save(tiny_model(num_hidden_layers=1), tmp_path / "model")
    Source(folder).conversion().write(tmp_path / "tiny.dfw")
    command = [programs / "devfw", "serve", tmp_path / "tiny.dfw", "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": ""}) as process:
        try:
            with client_at(re.search(r"http://\S+", process.stderr.readline())[0]) as client:
                *_, last = chat(client, max_tokens=3, stop=["a", "b"], stream=True, logit_bias={9: 100})
                assert last.choices[0].finish_reason == "length"
        finally:
            process.kill()
