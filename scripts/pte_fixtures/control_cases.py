"""Sizes that come from data, and loops of any length."""

import torch
from exporter import Case
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch.export import Dim


class Masks(nn.Module):
    """nonzero, a boolean mask and masked_select, with layers after them"""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 2)

    def forward(self, x):
        rows = x[x[:, 0] > 0]
        places = x.relu().nonzero()
        return places, places.flatten() + 1, self.linear(rows).relu(), x.masked_select(x > 0).sum(), rows.shape[0]


class Counts(nn.Module):
    """repeat_interleave, and .item() as a size and as a factor"""

    def forward(self, x, counts):
        count = counts[0].item()
        torch._check(count >= 0)
        torch._check(count <= 4)
        repeated = x.repeat_interleave(counts, 0)
        torch._check(repeated.shape[0] <= 20)
        return repeated * 2, x[:count].sum(0), torch.arange(count) + 1, torch.full((count, 2), 1.5), x * count


class Sequences(nn.Module):
    """map and scan over a dynamic length, with a conditional in the scan"""

    def forward(self, rows, start):
        def step(total, row):
            return torch.cond(row.sum() > 0, lambda: total * 0.5 + row, lambda: total - 1), total - row

        return scan(step, start, map_rows(lambda row, shift: (row + shift).tanh(), rows, start))


def signs():
    x = torch.randn(4, 3)
    return [(x,), (-x.abs(),), (x.abs(),)]


def counts():
    return [(torch.randn(4, 3), torch.tensor(n)) for n in ([2, 0, 3, 2], [0, 0, 0, 0], [4, 1, 0, 5], [1, 0, 0, 0])]


def cases():
    yield Case("masks_xnnpack", Masks, signs, "xnnpack")
    yield Case("counts_portable", Counts, counts, "portable")
    yield Case(
        "sequences_portable",
        Sequences,
        lambda: [(torch.randn(length, 3), torch.randn(3)) for length in (77, 2, 5)],
        "portable",
        dynamic=({0: Dim("length", min=2, max=77)}, None),
    )
