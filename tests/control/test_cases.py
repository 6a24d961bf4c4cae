import functools

import pytest
import torch

import devfw
from tests.control.cases import CASES, program_of
from tests.pytorch.checks import assert_same


@functools.cache
def answers(name):
    function, inputs = CASES[name]
    with torch.no_grad():
        return [function(*args) for args in inputs]


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, device):
    with devfw.compile(program_of(name), device=device, strict=True) as model:
        for args, expected in zip(CASES[name][1], answers(name), strict=True):
            assert_same(model(*args), expected)
