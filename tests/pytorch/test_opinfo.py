"""A seeded slice of PyTorch's own op samples, held to the published list. `python -m scripts.opinfo` runs them all."""

import functools
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

from scripts.opinfo import eager, report, samples

ROOT = Path(__file__).parents[2]
PARTS = report.parts_of((ROOT / "docs" / "operators.md").read_text("utf-8"))
SLICES = {torch.float32: 60, torch.float16: 15, torch.bfloat16: 10, torch.int64: 15, torch.int32: 10, torch.uint8: 10}
# What may come of an entry, by what the list says of it.
ALLOWED = {
    "device": {"device"},
    "fallback": {"device", "fallback"},
    "refused": {"device", "fallback", "refused"},
    "no export": {"device", "fallback", "no export"},
}


@functools.cache
def exported_slice(dtype):
    names = random.Random(str(dtype)).sample(samples.names_with(dtype), SLICES[dtype])
    return {name: samples.exported_samples(name, dtype, count=2, seed=0) for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", SLICES, ids=str)
def test_no_entry_does_worse_than_the_list_says(dtype, device):
    listed = report.published(PARTS["compiled"], device)
    outcomes = {name: samples.judge(name, exported, device) for name, exported in exported_slice(dtype).items()}
    # An entry that takes no float32 is not listed. It must still give the right answer somehow.
    allowed = {name: ALLOWED[listed.get(name, "fallback")] for name in outcomes}
    assert not {name: outcome for name, outcome in outcomes.items() if outcome[0] not in allowed[name]}


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "entries", "count"), [("reference", 40, 8), ("vulkan:0", 12, 2)])
def test_no_entry_does_worse_on_a_torch_device_than_the_list_says(backend, entries, count, tmp_path, request):
    """The script's workers open the device, so this process keeps its torch as it is."""
    if backend.startswith("vulkan"):
        request.getfixturevalue("vulkan")
    # Samples of one entry that differ in an axis make that a number that varies, which `mode` once lost.
    names = {"mode", *random.Random(backend).sample(eager.names_with(torch.float32, "backward"), entries)}
    command = [sys.executable, "-m", "scripts.opinfo", "--torch-device", backend, "--samples", str(count), "--only"]
    run = subprocess.run([*command, *names, "--page", tmp_path / "page.md"], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    found = report.parts_of((tmp_path / "page.md").read_text("utf-8"))
    for which in eager.PASSES:
        listed, got = report.published(PARTS[which], "vulkan:0"), report.published(found[which], backend)
        assert set(got) == names
        assert not {name: got[name] for name in names if got[name] not in ALLOWED[listed.get(name, "fallback")]}


@pytest.mark.parametrize("part", PARTS)
def test_the_list_is_read_whole(part):
    heading, _, *rows = (line.split("|")[2:-1] for line in PARTS[part].splitlines() if line.startswith("|"))
    assert heading
    for column, name in enumerate(heading):
        counts = Counter(report.published(PARTS[part], name.strip(" `")).values())
        assert [int(row[column]) for row in rows[:4]] == [counts[verdict] for verdict in ALLOWED]
