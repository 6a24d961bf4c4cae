"""The example plugin, installed by pip, as its user meets it."""

import json
import re

import numpy as np


def test_it_is_listed_chosen_conformant_and_falls_back(pytestconfig, install, python, tmp_path, monkeypatch):
    root = pytestconfig.rootpath
    install(root / "plugins" / "example")
    monkeypatch.chdir(tmp_path)
    assert re.search(r"^  example:0 +ONNX Runtime", python("-m", "devfw", "devices").stdout, re.MULTILINE)

    (tmp_path / "devfw.toml").write_text('device = "example"\n[backends.example]\nthreads = 1\n')
    assert json.loads(python("-m", "devfw", "devices", "--json").stdout)["default"] == "example:0"
    passed = re.search(r"(\d+) passed, \d+ declined, 0 failed", python("-m", "devfw.testing", "example:0").stdout)
    assert int(passed[1]) > 100

    model, digits = root / "examples" / "sort.pte", root / "examples" / "digits.npy"
    finished = python("-m", "devfw", "run", model, "--input", digits, "--output", "out.npz")
    assert "on example:0" in finished.stdout
    assert "the example has no translation of" in finished.stderr
    assert np.array_equal(np.load("out.npz")["out0"], np.sort(np.load(digits)))
    explained = python(f"import devfw; print(devfw.load({str(model)!r}).explain())").stdout
    assert re.search(r"example:0 runs .* matmul", explained)
