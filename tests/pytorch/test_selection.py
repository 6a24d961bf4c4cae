"""`topk` of a long axis, which sorts only a part of it."""

import math

import pytest
import torch

import devfw
from tests.pytorch.checks import assert_same


def tied_rows(length, dtype):
    """Few distinct values, so that ties cross every group. The best of one row are all in its ragged end."""
    x = torch.randint(-40, 40, (4, length), generator=torch.Generator().manual_seed(length)).to(dtype)
    x[1, -2:] = torch.tensor([99, -99])
    if dtype.is_floating_point:
        x[2, 5::97] = math.nan
        x[3] = math.nan
        x[3, [length // 2, length - 40]] = math.inf
    return x


def assert_selects_as_a_stable_sort(model, x, count):
    ranked = [x.sort(dim=1, descending=largest, stable=True) for largest in (True, False)]
    assert_same(model(x), [part[:, :count] for pair in ranked for part in pair])


@pytest.mark.parametrize(("dtype", "length", "count"), [(torch.float32, 9003, 3), (torch.int64, 1000, 17)], ids=str)
def test_ties_and_nan_come_in_the_order_of_a_stable_sort(dtype, length, count):
    x = tied_rows(length, dtype)

    def select(x):
        return [*x.topk(count), *(part.T for part in x.T.topk(count, 0, largest=False))]

    with devfw.compile(devfw.export(select, (x,)), device="cpu", strict=True) as model:
        assert_selects_as_a_stable_sort(model, x, count)


def test_a_length_that_varies():
    lengths = [{1: torch.export.Dim("length", min=100)}]
    program = devfw.export(
        lambda x: [*x.topk(4), *x.topk(4, largest=False)], (tied_rows(600, torch.float16),), dynamic_shapes=lengths
    )
    with devfw.compile(program, device="cpu", strict=True) as model:
        for length in (600, 640, 641, 1024, 777, 200):
            assert_selects_as_a_stable_sort(model, tied_rows(length, torch.float16), 4)
