"""Kernels that divide a long row, or a long line of updates, in plans whose length varies."""

import pytest
import torch

import devfw
from tests.pytorch.checks import assert_same, eager


def along_and_across(x, places):
    """Whole numbers, so that sums in any order are exact."""
    rows, table = x.T.contiguous(), torch.zeros(7, 3)
    return [
        *(part for y, axis in ((x, 0), (rows, 1)) for part in (y.sum(axis), y.argmax(axis), y.cumsum(axis))),
        *rows.sort(dim=1, stable=True),
        rows.topk(3).values,
        table.index_add(0, places, x),
        table.scatter(0, places[:, None].expand_as(x), x),
    ]


def arguments(length):
    random = torch.Generator().manual_seed(length)
    return torch.randint(-50, 50, (length, 3), generator=random).float(), torch.randint(7, (length,), generator=random)


@pytest.mark.slow
def test_any_length_matches_eager(device):
    length = torch.export.Dim("length", min=4)
    program = devfw.export(along_and_across, arguments(100), dynamic_shapes=[{0: length}, {0: length}])
    with devfw.compile(program, device=device, strict=True) as model:
        for count in (100, 70_001, 65_536, 81_920, 98_305, 17, 2049, 2048, 3001, 120):
            assert_same(model(*arguments(count)), eager(along_and_across, *arguments(count)))
        assert "could not vary" not in model.explain()
