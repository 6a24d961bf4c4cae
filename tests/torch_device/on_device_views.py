"""Seeded random programs of views and writes in place give what they give on the CPU.

DEVFW_TEST_SEEDS=1000 runs more of them.
"""

import os
import random

import pytest
import torch

SEEDS = int(os.environ.get("DEVFW_TEST_SEEDS", "0"))


def a_slice(draw, size):
    start = draw.randrange(size)
    return slice(start, draw.randint(start + 1, size), draw.choice([1, 1, 2, 3]))


def a_view(draw, x):
    axis = draw.randrange(x.ndim) if x.ndim else None
    options = [lambda: x.unsqueeze(draw.randint(0, x.ndim)), lambda: x.reshape(-1), x.detach, x.squeeze, x.contiguous]
    if x.ndim:
        size = x.shape[axis]
        divisor = draw.choice([n for n in range(1, size + 1) if size % n == 0])
        options += [
            lambda: x.permute(draw.sample(range(x.ndim), x.ndim)),
            lambda: x[tuple(a_slice(draw, size) for size in x.shape)],
            lambda: x[(slice(None),) * axis + (a_slice(draw, size),)],
            lambda: x.select(axis, draw.randrange(size)),
            lambda: x.unflatten(axis, (divisor, -1)),
            lambda: draw.choice(x.chunk(2, axis)),
            lambda: x.unfold(axis, divisor, divisor),
        ]
    if x.ndim > 1:
        options.append(lambda: x.diagonal(0, *draw.sample(range(x.ndim), 2)))
    return draw.choice(options)()


def write(draw, x, pool):
    """The other operand may overlap `x`, which torch leaves undefined, so it is copied."""
    other = draw.choice([y for y in pool if y.shape == x.shape]).clone()
    number, on_host = draw.randint(-3, 3), torch.arange(x.numel(), dtype=x.dtype).view(x.shape)
    options = [
        lambda: x.add_(other),
        lambda: x.sub_(number),
        lambda: x.fill_(number),
        lambda: x.copy_(other.neg()),
        lambda: x.copy_(on_host),
        lambda: x.masked_fill_(other > 2, number),
        lambda: x.clamp_(-9, 9),
        lambda: torch.maximum(other, -other, out=x),
        lambda: x.copy_(other.unsqueeze(0).expand(2, *x.shape).sum(0)),
    ]
    if x.ndim:
        options += [lambda: x.__setitem__([0], number), lambda: x.cumsum_(0).clamp_(-50, 50)]
    draw.choice(options)()


def run(seed, device):
    draw = random.Random(seed)
    dtype = draw.choice([torch.float32, torch.float32, torch.int64])
    shapes = [[draw.choice([1, 2, 3, 4, 6]) for _ in range(draw.randint(1, 4))] for _ in range(2)]
    pool = [(torch.arange(torch.Size(shape).numel()) % 7).view(shape).to(device, dtype) for shape in shapes]
    seen = []
    for _ in range(24):
        x, kind = draw.choice(pool), draw.random()
        if kind < 0.5:
            pool.append(a_view(draw, x))
        elif kind < 0.85:
            write(draw, x, pool)
        elif kind < 0.95:
            pool.append(x + 1)
        else:
            seen.append(x.tolist())
    return seen, [(x.shape, x.tolist()) for x in pool]


@pytest.mark.parametrize("part", range(4))
def test_random_programs(there, device, part):
    for seed in range(part, SEEDS or (120 if device == "reference" else 4), 4):
        assert run(seed, there) == run(seed, "cpu"), seed


def test_views_that_overlap_or_repeat(there):
    def use(x):
        x.as_strided((2, 2), (5, 3), 1).mul_(10)
        x[:1].expand(3).fill_(-1)
        return [x.unfold(0, 4, 2) + 0, x.as_strided((3, 3), (1, 1), 2) * 2, x[2:4, None].expand(2, 3).cumsum(1), x]

    x = torch.arange(12.0)
    assert [y.tolist() for y in use(x.to(there))] == [y.tolist() for y in use(x)]


def test_one_op_writes_several_views_of_a_storage(there):
    flat = torch.zeros(6, device=there)
    torch._foreach_add_(list(flat.split(2)), [1.0, 2.0, 3.0])
    assert flat.tolist() == [1, 1, 2, 2, 3, 3]
