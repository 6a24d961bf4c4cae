"""Kinds of input on which GPU runtimes tend to go wrong."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F

import devfw
from tests.pytorch.checks import assert_runs_like_eager, assert_same, eager
from tests.pytorch.op_cases import T, each, integers, normal

FAR = T([-3e4, -104.0, -88.9, -17, 9.5, 44.5, 89, 3e4])
LARGE = T([2**31, -(2**31) - 1, 2**53 + 1, -(2**62), 7])
HIDDEN_ROWS = T([[False] * 5, [True] + [False] * 4, [False] * 4 + [True]])
attend = F.scaled_dot_product_attention

CASES = {
    "saturating activations": (
        each(torch.tanh, torch.sigmoid, torch.erf, F.gelu, F.silu, F.mish, F.softplus, F.elu, F.logsigmoid),
        (FAR,),
    ),
    "saturating gelu by tanh": (lambda x: F.gelu(x, approximate="tanh"), (FAR,)),
    "powers of any base": (
        torch.pow,
        (T([-3.0, -1, -0.5, 0, 1, 2, math.inf, math.nan])[:, None], T([-3.0, -2, -0.5, 0, 1, 2, 5, math.inf])),
    ),
    "integer powers": (torch.pow, (T([-3, -1, 0, 1, 2])[:, None], T([0, 1, 2, 5, 33]))),
    "rows far below zero": (
        each(lambda x: x.softmax(1), lambda x: x.log_softmax(1), lambda x: x.amax(1), lambda x: x.argmax(1)),
        (integers(-9, 0, 3, 13) - 500.0,),
    ),
    "rows of extreme integers": (lambda x: (x.amax(1), (-x).amin(1)), (T([[-(2**62), -(2**40), -(2**50)]]),)),
    "rows masked by flags": (lambda q, k, m: attend(q, k, k, m), (normal(1, 2, 3, 4), normal(1, 2, 5, 4), HIDDEN_ROWS)),
    "rows masked by -inf": (
        lambda q, k, m: attend(q, k, k, m),
        (normal(1, 2, 3, 4), normal(1, 2, 5, 4), HIDDEN_ROWS.float().log()),
    ),
    "rows masked by the lowest float": (
        lambda q, k, m: attend(q, k, k, m),
        (normal(1, 2, 3, 4), normal(1, 2, 5, 4), ~HIDDEN_ROWS * torch.finfo(torch.float32).min),
    ),
    "sums beyond the range of a half": (
        each(lambda x: F.rms_norm(x, (999,)), lambda x: F.layer_norm(x, (999,)), lambda x: x.mean(1), torch.std),
        ((normal(2, 999) * 3e3 + 3e4).half(),),
    ),
    "a large mean beside a small spread": (lambda x: (x.var(1), F.layer_norm(x, (4,))), (T([[0.0, 1, 2, 5]]) + 4096,)),
    "floor division of mixed types": (
        each(torch.floor_divide, torch.remainder, lambda a, b: torch.div(b, a, rounding_mode="trunc")),
        (T([-9.0, -4, -0.5, 0.5, 4, 9]), T([[4], [-4]], dtype=torch.int32)),
    ),
    "indices of both widths": (
        lambda x, a, b: (x.index_select(1, a), x.index_select(1, b), x[a, b], F.embedding(b, x)),
        (normal(4, 5), T([3, 0, 1]), T([2, 3, 3], dtype=torch.int32)),
    ),
    "transposed convolutions that crop": (
        lambda x, w: [F.conv_transpose1d(x, w, stride=s, padding=p) for s, p in [(1, 2), (2, 3), (5, 1)]],
        (normal(1, 2, 6), normal(2, 3, 3)),
    ),
    "moves of small types": (
        lambda *tensors: [F.pad(torch.cat([x, x.flip(0)]), (1, 2)) for x in tensors],
        tuple(integers(0, 3, 5, dtype=dtype) for dtype in (torch.bool, torch.int8, torch.int16, torch.bfloat16)),
    ),
    "int64 beyond 32 bits": (
        lambda x: (x - 1, x * 3, x // 7, x.abs(), x > 2**31, x >> 9, x.sum(), x.sort().values, x.float()),
        (LARGE,),
    ),
    "rows that part-fill a workgroup": (
        lambda *rows: [x.sum(1) for x in rows],
        tuple(integers(1, 9, 2, length).float() for length in (3, 33, 257, 1025)),
    ),
    "more rows than one dispatch has groups": (
        lambda x: (x.log_softmax(1), x.sum(1), F.layer_norm(x, (3,))),
        (integers(0, 9, 66_000, 3).float(),),
    ),
    "empty tensors": (
        lambda e, x: (e * 2, e.sum(0), e.mean(0), e.t() @ e, e @ x.t(), torch.cat([e, x]), x[e[:, 0].long()], e.all()),
        (torch.ones(0, 3), normal(2, 3)),
    ),
    "an empty batch": (lambda x, w: F.max_pool2d(F.conv2d(x, w), 2), (torch.ones(0, 2, 5, 5), normal(3, 2, 2, 2))),
}


@functools.cache
def program_of(name):
    return devfw.export(*CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_matches_eager(name, device):
    assert_runs_like_eager(*CASES[name], device, program_of(name))


def test_halves_round_to_the_nearest_even(device):
    ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 2**-25, 3 * 2**-25]
    x = T([*ties, 1.0007, 6e-6, 65519.0, 65520, -1e9, 3.4e38, math.nan])
    narrow = each(torch.Tensor.half, torch.Tensor.bfloat16, lambda x: x.half().float() * 2)
    with devfw.compile(narrow, (x,), device=device, strict=True) as model:
        torch.testing.assert_close(model(x), narrow(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_tensors_beyond_128_mib(device):
    x = torch.arange(36_000_000, dtype=torch.int32).view(-1, 1000)
    assert_runs_like_eager(lambda x, i: (x + 1, x[i], x.amax(0)), (x, T([35_999, 0])), device)


def guarded_lookup(x, i):
    return torch.cond(i[0] < 4, lambda: x.index_select(0, i), lambda: x[: len(i)] * 2)


# A function of a [4, 5] tensor and two indices, and indices that are out of its range.
INDEXING = {
    "embedding": (lambda x, i: F.embedding(i, x), [[0, 4], [-1, 0], [2**32, 0]]),
    "index": (lambda x, i: x[i].relu(), [[4, 0], [0, -5]]),
    "index by two axes": (lambda x, i: x[i[:1], i[1:]], [[0, 5], [2, -6], [4, -5], [2**32, 0]]),
    "gather": (lambda x, i: x.gather(1, i[None]), [[5, 0], [-1, 0]]),
    "scatter": (lambda x, i: x.scatter_add(1, i[None], x), [[0, 5], [-1, 0]]),
    "index_copy": (lambda x, i: x.index_copy(0, i, x[:2]), [[0, 4], [-1, 0]]),
    "index_put by two axes": (lambda x, i: x.index_put((i[:1], i[1:]), x[0, 0]), [[0, 5], [-5, 0]]),
    "one_hot": (lambda x, i: F.one_hot(i, 4) * x[0, 0], [[4, 0], [-1, 0]]),
    "the branch that is taken": (guarded_lookup, [[0, 4]]),
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_out_of_range_raises_and_the_model_lives_on(name, device):
    (function, bad_indices), x, good = INDEXING[name], normal(4, 5), T([3, 1])
    with devfw.compile(function, (x, good), device=device, strict=True) as model:
        for bad in bad_indices:
            with pytest.raises(devfw.InputError, match="out of range"):
                model(x, T(bad))
        assert_same(model(x, good), x[good] if function is guarded_lookup else eager(function, x, good))


def test_the_branch_not_taken_cannot_raise(device):
    x = normal(4, 5)
    with devfw.compile(guarded_lookup, (x, T([3, 1])), device=device, strict=True) as model:
        assert_same(model(x, T([9, 9])), x[:2] * 2)
