"""The command works with the lowest release of each dependency that `pyproject.toml` allows."""

import json
import os
import sys

import pytest

from tests.packaging.test_install import ROOT, output_of

pytestmark = pytest.mark.slow

MODEL, DIGITS = ROOT / "examples" / "sort.pte", ROOT / "examples" / "digits.npy"
SORTED = "[[1 1 2 3 3 4 5 5 6 9]]"
CONFIG = 'device = "{}"\nstrict = true\n[backends.cpu]\nthreads = 1\n[backends.vulkan]\nfusion = false\n'


def test_the_command_works_on_the_lowest_versions(vulkan, tmp_path):
    uv, programs = (sys.executable, "-m", "uv"), tmp_path / "venv" / ("Scripts" if os.name == "nt" else "bin")
    output_of(*uv, "venv", "--python", sys.executable, programs.parent)
    # What the dependencies themselves need comes in its newest release, as it would for a user.
    lowest = ("--resolution", "lowest-direct", "--requirements", ROOT / "pyproject.toml")
    output_of(*uv, "pip", "install", "--python", programs.parent, *lowest, ROOT)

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
