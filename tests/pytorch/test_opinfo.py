"""A seeded slice of PyTorch's own op samples. `python -m scripts.opinfo` runs them all."""

import functools
import random

import pytest
import torch

from scripts.opinfo import samples

pytestmark = pytest.mark.slow

SLICES = {torch.float32: 60, torch.float16: 15, torch.bfloat16: 10, torch.int64: 15, torch.int32: 10, torch.uint8: 10}


@functools.cache
def exported_slice(dtype):
    names = random.Random(str(dtype)).sample(samples.names_with(dtype), SLICES[dtype])
    return {name: samples.exported_samples(name, dtype, count=2, seed=0) for name in names}


@pytest.mark.parametrize("dtype", SLICES, ids=str)
def test_no_wrong_answer_and_no_crash(dtype, device):
    outcomes = {name: samples.judge(name, exported, device) for name, exported in exported_slice(dtype).items()}
    assert not {name: outcome for name, outcome in outcomes.items() if outcome[0] in samples.FAULTS}
    assert sum(verdict == "device" for verdict, _ in outcomes.values()) >= len(outcomes) / 2
