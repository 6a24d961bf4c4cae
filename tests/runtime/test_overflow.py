"""Under precision="fp16", an overflow is reported, and nothing else is."""

import math
import warnings

import numpy as np
import pytest
import torch
from torch.nn import functional

import devfw
from devfw.runtime.method import trace

GENERATOR = torch.Generator().manual_seed(0)
W, FILTERS = torch.rand(16, 16, generator=GENERATOR) / 100, torch.rand(8, 4, 3, 3, generator=GENERATOR) / 100
HIDDEN = torch.arange(16) > 7


def alarms(model, *calls):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for x in calls:
            model(x)
    return [warning for warning in seen if "fp16" in str(warning.message)]


def with_one(value, shape):
    x = torch.ones(shape)
    x.view(-1)[-5] = value
    return x


def tokens_and_pooled(x):
    tokens = (x * x) @ W
    return tokens, tokens[0] @ W


OVERFLOWING = {
    "one row of a large output": (lambda x: (x * x) @ W, (3000, 16)),
    "an early layer": (lambda x: (((x * x) @ W).relu() @ W) @ W, (4, 16)),
    "behind an argmax": (lambda x: ((x * x) @ W).argmax(-1), (4, 16)),
    "behind a tanh": (lambda x: ((x * x) @ W / 1e4).tanh() @ W, (4, 16)),
    "beside a mask": (lambda x: ((x * x) @ W).masked_fill(HIDDEN, -math.inf), (4, 16)),
    "a row that no later layer reads": (tokens_and_pooled, (4, 16)),
    "one pixel": (lambda x: functional.conv2d(x * x, FILTERS).sigmoid(), (1, 4, 9, 9)),
    "a pool": (lambda x: functional.max_pool2d(x * x, 2), (1, 4, 8, 8)),
    "attention": (lambda x: functional.scaled_dot_product_attention(x / 400, x / 400, x * x), (1, 1, 4, 16)),
}


@pytest.mark.parametrize("name", OVERFLOWING)
def test_an_overflow_is_reported_once(name, device):
    function, shape = OVERFLOWING[name]
    fine, large = with_one(200, shape), with_one(400, shape)
    with devfw.compile(function, (fine,), device=device, precision="fp16", strict=True) as model:
        assert not alarms(model, fine, fine)
        (alarm,) = alarms(model, large, large)
    assert (alarm.category, alarm.filename) == (RuntimeWarning, __file__)


MEANT = {
    "masked logits": lambda x: (x @ W).masked_fill(HIDDEN, -math.inf),
    "the lowest float": lambda x: (x @ W).masked_fill(HIDDEN, torch.finfo(torch.float32).min),
    "the logarithm of silence": lambda x: ((x - 1) @ W).log(),
    "a large result": lambda x: (x * 6e4) @ W * 1e6,
    "a masked pool": lambda x: functional.max_pool1d(x.masked_fill(HIDDEN, -1e9), 2),
    "a masked softmax": lambda x: (x @ W).masked_fill(HIDDEN, -math.inf).softmax(-1) @ W,
}


@pytest.mark.parametrize("name", MEANT)
def test_infinities_that_the_model_means_are_no_alarm(name, device):
    x = torch.ones(4, 16)
    with devfw.compile(MEANT[name], (x,), device=device, precision="fp16") as model:
        assert not alarms(model, x, x)


def test_a_nan_that_came_in_is_no_alarm_and_uses_none_up():
    with devfw.compile(lambda x: x @ W, (torch.ones(4, 16),), device="reference", precision="fp16") as model:
        assert not alarms(model, with_one(math.nan, (4, 16)))
        assert alarms(model, with_one(1e5, (4, 16)))


def test_a_weight_beyond_the_range_of_halves(device):
    weight, x = W * 1e8, torch.ones(4, 16)
    with devfw.compile(lambda x: x @ weight, (x,), device=device, precision="fp16") as model:
        assert alarms(model, x)


def test_results_that_stay_on_the_device(device):
    with devfw.compile(lambda x: x @ W, (torch.ones(4, 16),), device=device, precision="fp16") as model:
        assert not alarms(model.on_device, torch.ones(4, 16))
        assert len(alarms(model.on_device, *[with_one(1e5, (4, 16))] * 16)) == 1


@pytest.mark.parametrize(("precision", "sums"), [("fp16", 1), ("native", 0)])
def test_a_deep_model_gains_one_sum_and_only_in_fp16(precision, sums):
    def residual(x):
        for _ in range(6):
            x = x + functional.gelu(x @ W) @ W
        return x

    with devfw.compile(residual, (torch.ones(4, 16),), device="reference", precision=precision) as model:
        (execution,) = trace(model.method(), (np.ones((4, 16), np.float32),))
    assert sum(node.op == "reduce" for node in execution.graph.nodes) == sums
