"""Random ops. Every test is seeded, and a true sample would pass its bound at odds of about a million to one."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import distributions
from torch._higher_order_ops import scan, while_loop

import devfw
from devfw import kit
from devfw.ir import Graph, interpreter, ops
from devfw.ir.dtypes import FLOAT32, INT32
from devfw.lowering.aten.generator import words
from devfw.lowering.table import RANDOM, TABLE
from tests.pytorch.checks import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:the model has dropout")

COUNT = 20_000
SIGMAS = 5


def compiled(function, *examples, device="reference", **options):
    torch.manual_seed(0)
    return devfw.compile(function, examples, device=device, strict=True, **options)


def assert_follows(sample, cdf):
    """Kolmogorov and Smirnov's test."""
    ranks = cdf(sample.double().flatten().sort().values)
    assert (ranks - torch.linspace(0, 1, len(ranks))).abs().max() < 2.7 / math.sqrt(len(ranks))


def assert_counts(sample, probabilities):
    """Pearson's test. What has no probability must never come up."""
    counts = torch.bincount(sample.flatten().long(), minlength=len(probabilities))
    expected = torch.as_tensor(probabilities) * sample.numel()
    assert not counts[expected == 0].any()
    freedom = int((expected > 0).sum()) - 1
    assert ((counts - expected) ** 2 / expected)[expected > 0].sum() < freedom + SIGMAS * math.sqrt(2 * freedom) + 20


def assert_independent(*samples):
    """Each pair of uniform samples fills a grid evenly."""
    for position, first in enumerate(samples):
        for second in samples[:position]:
            assert_counts((first * 8).floor() * 8 + (second * 8).floor(), [1 / 64] * 64)


def like(x):
    return torch.empty_like(x)


def uniform(low=0.0, high=1.0):
    return lambda x: (x - low) / (high - low)


NORMAL = distributions.Normal(0.0, 1.0).cdf
SHIFTED = distributions.Normal(3.0, 2.0).cdf
CONTINUOUS = {
    "rand": (lambda x: torch.rand(100, COUNT // 100), uniform()),
    "rand_like": (torch.rand_like, uniform()),
    "uniform": (lambda x: like(x).uniform_(-2, 5), uniform(-2, 5)),
    "randn": (lambda x: torch.randn(COUNT), NORMAL),
    "randn_like": (torch.randn_like, NORMAL),
    "half": (lambda x: torch.randn_like(x, dtype=torch.float16), NORMAL),
    "normal in place": (lambda x: like(x).normal_(3, 2), SHIFTED),
    "normal of means": (lambda x: torch.normal(x + 3, 2), SHIFTED),
    "normal of deviations": (lambda x: torch.normal(3, x + 2), SHIFTED),
    "normal of both": (lambda x: torch.normal(x[:1] + 3, x + 2), SHIFTED),
    "normal of numbers": (lambda x: torch.normal(3, 2, (COUNT,)), SHIFTED),
    "log_normal": (lambda x: like(x).log_normal_(3, 2).log(), SHIFTED),
    "exponential": (lambda x: like(x).exponential_(3), distributions.Exponential(3.0).cdf),
    "cauchy": (lambda x: like(x).cauchy_(1, 2), distributions.Cauchy(1.0, 2.0).cdf),
    "rrelu": (lambda x: -F.rrelu(x - 1, 0.1, 0.3, training=True), uniform(0.1, 0.3)),
    "wide integers": (lambda x: torch.randint(-(2**40), 2**41, (COUNT,)), uniform(-(2**40), 2**41)),
    "every long": (lambda x: like(x.long()).random_(), uniform(0, 2.0**63)),
    "nearly all longs": (lambda x: torch.randint(-(2**63), 2**63 - 1, (COUNT,)), uniform(-(2.0**63), 2.0**63)),
    "every whole float": (lambda x: like(x).random_(), uniform(0, 2**24)),
}
WEIGHTS = [0.0, 0.1, 0.0, 0.6, 0.3, 0.0]
SECOND_CHOICE = [sum(a * b / (1 - a) for i, a in enumerate(WEIGHTS) if i != j) for j, b in enumerate(WEIGHTS)]


def rows(x):
    return x[:, None] + torch.tensor(WEIGHTS) * 7


DISCRETE = {
    "randint": (lambda x: torch.randint(7, (COUNT,)), [1 / 7] * 7),
    "randint from": (lambda x: torch.randint(-3, 2, (COUNT,), dtype=torch.int8) + 3, [0.2] * 5),
    "randint_like": (lambda x: torch.randint_like(x, 2, 4), [0, 0, 0.5, 0.5]),
    "random": (lambda x: like(x.byte()).random_(), [1 / 256] * 256),
    "random to": (lambda x: like(x).random_(3), [1 / 3] * 3),
    "bernoulli": (lambda x: torch.bernoulli(x + 0.2), [0.8, 0.2]),
    "bernoulli in place": (lambda x: like(x.bool()).bernoulli_(0.9), [0.1, 0.9]),
    "never": (lambda x: like(x).bernoulli_(x), [1, 0]),
    "always": (lambda x: torch.bernoulli(x, 1.0), [0, 1]),
    "geometric": (lambda x: like(x).geometric_(0.5).clamp(max=4), [0, 0.5, 0.25, 0.125, 0.125]),
    "one sample": (lambda x: torch.multinomial(rows(x), 1), WEIGHTS),
    "with replacement": (lambda x: torch.multinomial(rows(x[:2]), COUNT // 2, True), WEIGHTS),
    "without replacement": (lambda x: torch.multinomial(rows(x), 3)[:, 1], SECOND_CHOICE),
    "randperm": (lambda x: torch.randperm(COUNT)[:2000] * 10 // COUNT, [0.1] * 10),
    "dropout": (lambda x: F.dropout(x + 3, 0.25).round(), [0.25, 0, 0, 0, 0.75]),
    "native_dropout": (lambda x: torch.native_dropout(x, 0.25, True)[1], [0.25, 0.75]),
    "dropout of all": (lambda x: F.dropout(x + 1, 1.0), [1, 0]),
    "channels": (lambda x: F.dropout1d(x.view(2, -1, 1).expand(2, -1, 3) + 1, 0.5).sum(-1), [0.5, *[0] * 5, 0.5]),
}
CASES = CONTINUOUS | DISCRETE


def every_case(x):
    return {name: function(x) for name, (function, _) in CASES.items()}


@pytest.fixture(scope="module")
def samples():
    program = devfw.export(every_case, (x := torch.zeros(COUNT),))
    model = devfw.compile(program, device="reference", strict=True)
    torch.manual_seed(0)
    return program, model(x), every_case(x)


@pytest.mark.parametrize("name", CASES)
def test_distribution(name, samples):
    drawn, eager = samples[1][name], samples[2][name]
    assert (drawn.shape, drawn.dtype) == (eager.shape, eager.dtype)
    (assert_follows if name in CONTINUOUS else assert_counts)(drawn, CASES[name][1])


@pytest.mark.slow
@pytest.mark.against_reference
def test_every_backend_draws_the_same(device, samples):
    program, expected, _ = samples
    model = devfw.compile(program, device=device, strict=True)
    torch.manual_seed(0)
    drawn = model(torch.zeros(COUNT))
    assert all(torch.equal(drawn[name], expected[name]) for name in ("rand", "rand_like", *DISCRETE))
    assert_same(drawn | {"cauchy": drawn["cauchy"].atan()}, expected | {"cauchy": expected["cauchy"].atan()})


def words_of(key, shape, stream=0):
    node = words(given := ops.placeholder((4,), INT32), shape, stream)
    return interpreter.run(Graph([given], [node]).nodes, {given: np.array(key).astype(INT32)}, [node])[0]


def unit(drawn):
    return torch.from_numpy(drawn / 2**32 + 0.5)


def test_keys_that_differ_in_one_bit_are_independent():
    base = words_of([0] * 4, (COUNT,))
    for word, bit in np.ndindex(4, 32):
        other = words_of(np.eye(4, dtype=int)[word] << bit, (COUNT,))
        assert_independent(unit(base), unit(other))
        assert len(np.intersect1d(base, other)) < 5
    assert_independent(*(unit(words_of([0] * 4, (COUNT,), stream)) for stream in range(4)))


def test_each_bit_of_a_position_flips_half_of_every_bit():
    drawn = words_of([1, 2, 3, 4], (2**8, 2**8)).ravel()
    for bit in range(16):
        flips = (drawn ^ drawn[np.arange(2**16) ^ 2**bit])[:, None] >> np.arange(32) & 1
        assert np.abs(flips.mean(0) - 0.5).max() < 6 * 0.5 / math.sqrt(2**15)


def test_a_draw_depends_on_the_position_and_not_on_the_shape():
    flat = words_of([5, 6, 7, 8], (120,))
    for shape in ((2, 60), (4, 5, 6), (1, 120, 1)):
        assert np.array_equal(words_of([5, 6, 7, 8], shape).ravel(), flat)


def test_dropout_is_one_pass_over_memory():
    x, key = ops.placeholder((8, 128, 256), FLOAT32), ops.placeholder((4,), INT32)
    assert "aten.native_dropout.default" in RANDOM
    graph = Graph([x, key], TABLE["aten.native_dropout.default"](x, 0.1, True, key=key))
    assert sum(kernel.size >= 1024 for kernel in kit.schedule(graph, kit.Policy()).kernels) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_no_type_rounds_up_to_the_open_end(dtype):
    x = torch.zeros(COUNT, dtype=dtype)
    fractions, others = compiled(lambda x: (torch.rand_like(x), like(x).uniform_(100, 101)), x)(x)
    assert fractions.min() >= 0 and fractions.max() < 1 and others.min() >= 100 and others.max() < 101
    assert_follows(fractions, uniform())
    assert dtype != torch.float64 or (fractions != fractions.float()).all()


def test_permutations_and_samples_without_replacement_repeat_nothing():
    order, chosen = compiled(lambda x: (torch.randperm(50), torch.multinomial(x, 50)), x := torch.rand(50))(x)
    assert sorted(order.tolist()) == sorted(chosen.tolist()) == list(range(50))


@pytest.mark.parametrize("weights", [[1.0, -1.0], [0.0, 0.0], [1.0, math.nan], [1.0, math.inf]])
def test_weights_that_are_no_distribution_are_an_error(weights):
    with pytest.raises(devfw.InputError, match="multinomial"):
        compiled(lambda x: torch.multinomial(x, 1), torch.ones(2))(torch.tensor(weights))


def test_alpha_dropout_gives_the_values_of_torch():
    def function(x):
        return F.alpha_dropout(x, 0.3, training=True)

    x = torch.full((1000,), 2.0)
    assert_same(compiled(function, x)(x).unique(), function(x).unique())


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": torch.ones(6, 6).tril(-1).bool()}])
def test_attention_drops_weights(options):
    def function(q, k, dropout=0.25):
        return F.scaled_dot_product_attention(q, k, torch.eye(6)[None], dropout_p=dropout, enable_gqa=True, **options)

    q, k = torch.randn(50, 4, 6, 8), torch.randn(50, 2, 6, 8)
    dropped, whole = compiled(function, q, k)(q, k), function(q, k, 0.0)
    assert_same(dropped, whole / 0.75 * (dropped != 0))
    assert_counts(dropped[whole != 0] != 0, [0.25, 0.75])


def twice(x):
    return torch.rand_like(x), torch.rand_like(x)


def in_a_scan(x):
    return scan(lambda total, row: (total + 1, torch.rand_like(row)), torch.zeros(()), x)[1]


def in_a_loop(x):
    def turn(count, _, last):
        return count + 1, last.clone(), torch.rand_like(last)

    return while_loop(lambda count, *_: count < 3, turn, (torch.tensor(0), x.clone(), x.clone()))[1:]


def around_a_branch(x):
    before = torch.rand(COUNT)
    inside = torch.cond(before.sum() > 0, lambda y: torch.rand_like(y), lambda y: y + 1, (x,))
    return before, inside, torch.rand(COUNT)


@pytest.mark.parametrize(
    ("function", "shape"),
    [(twice, (COUNT,)), (in_a_scan, (3, COUNT)), (in_a_loop, (COUNT,)), (around_a_branch, (COUNT,))],
)
def test_draws_are_fresh_and_a_seed_repeats_them(function, shape):
    model = compiled(function, x := torch.zeros(shape))
    torch.manual_seed(1)
    first = model(x)
    plans = model.explain().partition("made:")[2]
    assert_independent(*first, *model(x))
    torch.manual_seed(1)
    assert all(map(torch.equal, model(x), first))
    assert model.explain().partition("made:")[2] == plans


@pytest.mark.slow
def test_the_chunks_of_a_long_scan_draw_afresh():
    assert len(compiled(in_a_scan, x := torch.zeros(130, 4))(x).unique(dim=0)) == 130


def test_one_draw_has_one_value_in_every_stage():
    def function(x):
        drawn = torch.rand(5)
        return drawn, torch.cond(x.sum() + drawn.sum() > 0, lambda y: y + 1, lambda y: y - 1, (drawn,))

    drawn, later = compiled(function, x := torch.zeros(2))(x)
    assert torch.equal(drawn + 1, later)


def test_sizes_vary_without_new_plans():
    model = compiled(torch.rand_like, torch.zeros(3, 50), device="cpu", dynamic_shapes="auto")
    for size in (60, 70):
        model(torch.zeros(3, size))
    plans = model.explain().partition("made:")[2]
    drawn = model(torch.zeros(3, 85))
    assert model.explain().partition("made:")[2] == plans
    assert len(drawn.unique()) == drawn.numel()


@pytest.mark.slow
def test_torch_compile_draws_afresh():
    fast, x = torch.compile(twice, backend="devfw", options={"device": "reference", "strict": True}), torch.zeros(COUNT)
    torch.manual_seed(0)
    assert_independent(*fast(x), *fast(x))


def test_without_torch_numpy_gives_the_seed(tmp_path, python):
    devfw.export(twice, (torch.zeros(8),)).save(path := tmp_path / "twice.dfw")
    python(f"""
        import sys, numpy as np, devfw
        model, x = devfw.load({str(path)!r}, device="reference", strict=True, trusted=False), np.zeros(8, "float32")
        np.random.seed(3)
        first, second = model(x)[0], model(x)[0]
        np.random.seed(3)
        assert (model(x)[0] == first).all() and (first != second).all() and "torch" not in sys.modules
    """)


class Seeded(torch.nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def forward(self, x):
        return torch.rand(COUNT, generator=self.generator), like(x).uniform_(generator=self.generator) + x.square()


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch.export cannot trace a generator")
def test_a_generator_in_the_module_becomes_state():
    x = torch.zeros(COUNT)
    model, same, other = (compiled(Seeded(seed), x) for seed in (1, 1, 2))
    first = model(x)
    assert all(map(torch.equal, same(x), first))
    assert_independent(*first, *model(x), *other(x))
