"""Models whose sizes or whose course depend on the data. Each has several inputs of one shape; the first is traced."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan, while_loop

import devfw
from tests.pytorch.op_cases import T, normal, seeded

X = normal(4, 3)
# Some positive elements, none, one, and all.
SIGNS = [(X,), (-X.abs(),), (X - X.flatten().topk(2).values.mean(),), (X.abs(),)]
COUNTS = [(X, T(counts)) for counts in ([2, 0, 3, 2], [0, 0, 0, 0], [1, 0, 0, 0], [3, 5, 1, 0])]
ROWS = T([[1, 2, 0], [0, 5, 5], [1, 2, 0], [1, 2, -1], [0, 5, 5], [0, 5, 5]])
REPEATS = [(ROWS,), (ROWS * 0,), (torch.arange(18).flip(0).view(6, 3),), (ROWS[:, [0, 0, 1]] * 2**40,)]


def written_through_masks(x):
    rows, columns = x[:, 0] > 0, T([1])
    alone = x.index_put((x > 0,), x[x > 0].flip(0))
    return alone, x.index_put((rows, columns), x[rows, columns] * 2), x.index_put((rows, columns), x[0, 0], True)


def sized_by_item(x, counts):
    n = counts[0].item()
    torch._check(n >= 0)
    torch._check(n < 4)
    return x[:n] * 2, x[n], torch.arange(n) + 1, torch.ones(n, 2), torch.full((2,), n), n * 2


def split_by_tolist(x, counts):
    first, second = counts[:2].tolist()
    return torch.arange(10).split([first, second, 10 - first - second])


def collatz(x, counts):
    def step(n, turns, total):
        return torch.where(n % 2 == 0, n // 2, 3 * n + 1), turns + 1, total * 0.5 + x

    return while_loop(lambda n, *_: n > 1, step, (counts[0].clone(), T(0), torch.zeros_like(x)))


def nested(x, counts):
    def row(total, pair):
        line, count = pair

        def repeat():
            return while_loop(lambda k, _: k < count, lambda k, y: (k + 1, y.sin() + line), (count * 0, total.clone()))[
                1
            ]

        total = torch.cond(count > 0, repeat, lambda: total + line[line > 0].sum())
        return total, total * 2

    return scan(row, torch.zeros(3), (x, counts))


def running(x):
    return scan(lambda total, row: (total * 0.9 + row, total - row), torch.ones(3), x, reverse=True)


class Experts(nn.Module):
    """Each token goes to one expert."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(3, 3) for _ in range(3))

    def forward(self, x):
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            (tokens,) = torch.where(x.argmax(1) == number)
            result = result.index_add(0, tokens, expert(x[tokens]))
        return result


LONG = [(normal(139, 3),), (normal(139, 3) + 1,)]
CASES = {
    "nonzero": (lambda x: ((x > 0).nonzero(), x.relu()[None, :, :2].nonzero(), torch.where(x[0] > 0)), SIGNS),
    "nonzero_static": (lambda x: (x.relu().nonzero_static(size=3), x.relu().nonzero_static(size=14)), SIGNS),
    "masks": (lambda x: (x[x > 0].softmax(0), x[x[:, 0] > 0].sum(0), x[:, x[0] > 0]), SIGNS),
    "masked_select": (lambda x: (x.masked_select(x > 0), x[:, :1].masked_select(x[0] > 0) + 1), SIGNS),
    "index_put": (written_through_masks, SIGNS),
    "experts": (seeded(Experts()), [*SIGNS[:2], (X * T([0, 0, 0.0]),)]),
    "unique": (lambda x: (x.unique(return_inverse=True, return_counts=True), (x.float() / 2).unique()), REPEATS),
    "unique along an axis": (lambda x: (x.unique(True, True, True, 0), x.unique(dim=-1)), REPEATS),
    "unique_consecutive": (lambda x: (x.unique_consecutive(True, True), x.unique_consecutive(True, True, 0)), REPEATS),
    "unique of special values": (
        lambda x: (x.unique(True, True, True), x.unique_consecutive(), x.half().nonzero(), (x > 0).unique()),
        [(T([1, math.nan, -0.0, 0, math.nan, math.inf, 1]),)],
    ),
    "no axes": (lambda x: (x.nonzero(), x.masked_select(x > 0), x.unique()), [(T(1.0),), (T(0.0),)]),
    "no elements": (
        lambda x, n: (x.nonzero(), x.unique(dim=0), x[n > 0], n.bincount(minlength=2), x.repeat_interleave(n, 0)),
        [(X[:0], T([], dtype=torch.int64))],
    ),
    "repeat_interleave": (lambda x, n: (x.repeat_interleave(n, 0), torch.repeat_interleave(n.int())), COUNTS),
    "bincount": (lambda x, n: (n.bincount(), n.bincount(x[:, 0], 3), n[n > 1].bincount()), COUNTS),
    "one_hot": (lambda x, n: (F.one_hot(n), F.one_hot(n, 7).nonzero()), COUNTS),
    "item": (sized_by_item, COUNTS),
    "item as a factor": (lambda x: F.relu(x) * x.max().item() + (x > 0).sum().item(), SIGNS[:2]),
    "tolist": (split_by_tolist, COUNTS),
    "cond": (lambda x: torch.cond(x.sum() > 0, lambda: x[:2] * 2, lambda: x.sin()) + 1, SIGNS),
    "while_loop": (collatz, COUNTS),
    "while_loop that counts": (
        lambda x, n: while_loop(lambda k, y: k < n[0], lambda k, y: (k + 1, y * x + k), (0, x.clone()))[1],
        COUNTS,
    ),
    "short scan": (running, SIGNS[:1]),
    "long scan": (running, LONG),
    "map": (lambda x: map_rows(lambda row, y: (row * y[0], row.sum()), x, x.exp()), LONG),
    "nested": (nested, COUNTS),
}


@functools.cache
def program_of(name):
    function, inputs = CASES[name]
    return devfw.export(function, inputs[0])
