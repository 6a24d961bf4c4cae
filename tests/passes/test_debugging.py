"""`DEVFW_DEBUG` and `DEVFW_SKIP_PASSES`."""

import re
from pathlib import Path

import numpy as np
import pytest

import devfw
from devfw import passes

EXAMPLES = Path(__file__).parents[2] / "examples"


def titles(capsys):
    return re.findall(r"^== (.*) ==$", capsys.readouterr().err, re.MULTILINE)


def test_the_dial(monkeypatch, capsys):
    def load(dial):
        monkeypatch.setenv("DEVFW_DEBUG", dial)
        devfw.load(EXAMPLES / "sort.pte", device="cpu")

    load("")
    assert titles(capsys) == []
    load("1")
    assert re.search(
        r"(?s)== graph for cpu:0 ==.* = matmul\(%.*== kernels after fusion ==.*level 1: ", capsys.readouterr().err
    )
    load("2")
    assert titles(capsys)[:4] == ["after lowering", "after doubles", "after duplicates", "after patterns"]
    with pytest.raises(devfw.ConfigError, match="DEVFW_DEBUG must be"):
        load("all")


@pytest.mark.parametrize("name", passes.SWITCHES)
def test_each_pass_can_be_left_out(name, monkeypatch, capsys):
    monkeypatch.setenv("DEVFW_DEBUG", "2")
    monkeypatch.setenv("DEVFW_SKIP_PASSES", name)
    model = devfw.load(EXAMPLES / "sort.pte", device="reference", precision="fp32" if name == "fp32" else "fp16")
    digits = np.load(EXAMPLES / "digits.npy")
    assert (model(digits) == np.sort(digits)).all()
    assert f"after {name}" not in titles(capsys)
    assert ("attention" in model.explain()) == (name not in ("patterns", "attention"))


def test_a_misspelled_pass_is_an_error(monkeypatch):
    monkeypatch.setenv("DEVFW_SKIP_PASSES", "siblings, convolution")
    with pytest.raises(devfw.ConfigError, match="Did you mean 'convolutions'"):
        devfw.load(EXAMPLES / "sort.pte", device="reference")
