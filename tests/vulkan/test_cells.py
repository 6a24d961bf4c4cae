"""Recurrent cells, whose gates are the epilogue of their product."""

import pytest
import torch
from torch import nn

import devfw
from devfw.runtime.method import trace
from tests.pytorch.checks import eager, relative_error
from tests.pytorch.op_cases import normal, seeded

pytestmark = pytest.mark.usefixtures("vulkan")


def stages(layer, x, precision="native"):
    """Of a call whose results are right."""
    with devfw.compile(seeded(layer), (x,), device="vulkan", precision=precision, strict=True) as model:
        assert relative_error(model(x), eager(layer, x)) < (3e-3 if precision == "fp16" else 1e-5)
        (execution,) = trace(model.method(), [x])
        return [[step.launch.name for step in stage] for stage in execution.handle.stages]


@pytest.mark.parametrize(
    ("kind", "units", "batch", "precision"),
    [(nn.LSTM, 8, 1, "native"), (nn.GRU, 8, 2, "fp16"), (nn.LSTM, 5, 6, "native")],
)
def test_a_step_is_one_dispatch(kind, units, batch, precision):
    few, more = (stages(kind(4, units), normal(steps, batch, 4), precision) for steps in (5, 8))
    assert sum(map(len, more)) - sum(map(len, few)) == 3


def test_the_steps_of_stacked_layers_run_side_by_side():
    assert len(stages(nn.LSTM(8, 8, 2), normal(24, 1, 8))) < 40


def test_blocks_that_are_read_in_another_way_too_stay_apart():
    class Mixed(nn.Linear):
        def forward(self, x):
            a, b, c, d = super().forward(x).chunk(4, -1)
            return a * b + c * torch.flip(d, [-1])

    assert len(stages(Mixed(8, 16), normal(2, 8))) == 2
