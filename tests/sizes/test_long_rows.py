"""Long rows, long lines of updates and long outputs, in plans whose length varies."""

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


def test_outputs_may_grow_and_shrink_past_each_way_of_delivering_them(device):
    """Vulkan writes up to 4,096 floats straight to the host, copies more, and lends the memory of 2 ** 18 or more."""

    def results(x):
        return [x + 1, x.sum(), x.flip(0)[1:]]

    program = devfw.export(results, (torch.zeros(9000),), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    with devfw.compile(program, device=device, strict=True) as model:
        for count in (8000, 4097, 4096, 100, 4098, 4096, 2**18, 2**18 - 1, 10, 5000):
            x = arguments(count)[0][:, 0].contiguous()
            assert_same(model(x), results(x))
            assert_same([torch.tensor(y.numpy()) for y in model.on_device(x)], results(x))
