"""The Ray example, on a cluster of this machine alone."""

import importlib.util
import os
import re

import pytest


@pytest.fixture
def private_cluster(tmp_path, monkeypatch):
    """Ray stays on the loopback address, and contacts no other host."""
    if importlib.util.find_spec("ray") is None and os.environ.get("CI") != "true":
        pytest.skip('it needs Ray: pip install "ray[data]"')
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # Even with its statistics off, Ray asks the clouds' metadata services where it runs, unless this file says.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))


@pytest.mark.slow
def test_one_actor_for_each_device(private_cluster, python, pytestconfig):
    example = pytestconfig.rootpath / "examples" / "ray_batch.py"
    printed = python(example, "--devices", "cpu", "reference", "--rows", "600").stdout
    assert "600 of 600 rows sorted correctly" in printed
    counts = dict(re.findall(r"^(\w+:0): (\d+) rows$", printed, re.MULTILINE))
    assert counts.keys() == {"cpu:0", "reference:0"}
    assert sum(map(int, counts.values())) == 600
