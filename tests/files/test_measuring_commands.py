"""`devfw profile`, `bench` and `tune`."""

import itertools
import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from devfw.cli import app

MODEL = str(Path(__file__).parent.parent / "pte" / "fixtures" / "mlp_xnnpack.pte")


def devfw(*args, status=0):
    result = CliRunner().invoke(app, [str(arg) for arg in args])
    assert result.exit_code == status, result.output
    return result.output


def test_profile_names_the_source_ops_and_writes_a_trace(device, tmp_path):
    table = devfw("profile", MODEL, "--device", device, "--trace", tmp_path / "trace.json")
    assert "GFLOP/s" in table
    assert "aten.linear" in table
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(events))
    assert any("softmax" in source for event in events for source in event["args"]["sources"])
    if device.startswith("vulkan"):
        assert [event["name"] for event in events] == ["matvec"] * 3 + ["normalize"]


@pytest.mark.against_reference
def test_bench_compares_each_device_with_the_first(device):
    *_, last = devfw("bench", MODEL, "--device", "reference", "--device", device, "--warm-up", 0).splitlines()
    assert last.startswith(device.partition(":")[0])
    assert float(last.split()[-1]) < 1e-5


def test_bench_refuses_a_missing_device():
    assert "cpu:7" in devfw("bench", MODEL, "--device", "cpu:7", status=1)


def test_tune_says_so_where_there_is_nothing_to_tune():
    assert "nothing to tune" in devfw("tune", MODEL, "--device", "reference")


def test_tune_reports_the_time_before_and_after(vulkan, tmp_path, monkeypatch):
    monkeypatch.setenv("DEVFW_CACHE_DIR", str(tmp_path))
    assert "ms after" in devfw("tune", MODEL, "--device", vulkan)
    assert len(list((tmp_path / "vulkan-tuning").iterdir())) == 1
