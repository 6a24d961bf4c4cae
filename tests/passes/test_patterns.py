"""Spelled-out softmax, norms and attention become single nodes, and nothing changes its meaning."""

import itertools
import math

import numpy as np
import pytest

from devfw.ir import Graph, evaluate, ops
from devfw.ir.dtypes import BOOL, FLOAT16, FLOAT32
from devfw.passes.patterns import recognize
from devfw.passes.sharing import merge_duplicates

LOWEST = float(np.finfo(np.float32).min)


def recognized(function, *arrays, tolerance=1e-5):
    """The nodes of `function` after the pass, which must have left its results alone."""
    inputs = [ops.placeholder(array.shape, array.dtype) for array in arrays]
    outputs = function(*inputs)
    graph = Graph(inputs, outputs if isinstance(outputs, tuple) else [outputs])
    rewritten = recognize(merge_duplicates(graph))
    for got, want in zip(evaluate(rewritten, arrays), evaluate(graph, arrays), strict=True):
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)
    return rewritten.nodes


def kinds(nodes):
    return {node.op for node in nodes}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def unary(op, x):
    return ops.pointwise(op, x)


def over(kind, x, axis):
    return ops.reduce(x, kind, [axis], keep=True)


def mean(x, axis):
    return over("sum", x, axis) / x.shape[axis]


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("log", [False, True])
def test_softmax(axis, log):
    def spelled(x):
        shifted = x - over("max", x, axis)
        total = over("sum", unary("exp", shifted), axis)
        return shifted - unary("log", total) if log else unary("exp", shifted) / total

    assert kinds(recognized(spelled, normal(4, 4, 4) * 50)) - {"permute"} == {"input", "softmax"}


@pytest.mark.parametrize(
    "spelled",
    [
        lambda x: unary("exp", x) / over("sum", unary("exp", x), 1),
        lambda x: (e := unary("exp", x - over("max", x, 0))) / over("sum", e, 1),
        lambda x: (e := unary("exp", x - over("max", x, 1))) / ops.reshape(over("sum", e, 1), (1, 4)),
    ],
    ids=["overflows", "two axes", "transposed total"],
)
def test_near_misses_of_softmax_stay(spelled):
    assert "softmax" not in kinds(recognized(spelled, normal(4, 4) * 100))


@pytest.mark.parametrize(
    ("axis", "center", "count", "form"), list(itertools.product([1, 2], [True, False], [6, 5], range(3)))
)
def test_norm(axis, center, count, form):
    def spelled(x, weight):
        x = ops.permute(x, (1, 0, 2))
        y = x - mean(x, axis) if center else x
        root = unary("sqrt", over("sum", y * y, axis) / count + 0.1)
        return (y / root, (1 / root) * y, weight * y / root)[form]

    nodes = recognized(spelled, normal(6, 6, 6) + 2, normal(6))
    assert [node.attrs["center"] for node in nodes if node.op == "norm"] == [center]
    assert "reduce" not in kinds(nodes)


@pytest.mark.parametrize(
    "spelled",
    [
        lambda x, y: x / unary("sqrt", mean(y * y, 1) + 0.1),
        lambda x, y: x / unary("sqrt", mean(x * y, 1) + 9),
        lambda x, y: x / (unary("sqrt", mean(x * x, 1)) + 0.1),
        lambda x, y: x / unary("sqrt", ops.reshape(mean(x * x, 1), (1, 4)) + 0.1),
    ],
)
def test_near_misses_of_norm_stay(spelled):
    assert "norm" not in kinds(recognized(spelled, normal(4, 4), normal(4, 4, seed=1)))


def test_a_mean_along_another_axis_is_not_taken_for_centering():
    def spelled(x):
        y = x - mean(x, 0)
        return y / unary("sqrt", mean(y * y, 1) + 0.1)

    assert [node.attrs["center"] for node in recognized(spelled, normal(4, 4)) if node.op == "norm"] == [False]


def batched(a, b):
    """A matmul as exporters write it, on three axes."""
    product = ops.matmul(*(ops.reshape(x, (-1, *x.shape[-2:])) for x in (a, b)))
    return ops.reshape(product, (*a.shape[:-1], b.shape[-1]))


def transposed(x):
    return ops.move_axis(x, -1, -2)


def safe_softmax(scores):
    seeing = over("max", ~ops.pointwise("eq", scores, -math.inf), -1)
    return ops.where(~seeing, 0, ops.softmax(scores, -1))


def repeated(x, axis, times):
    spread = ops.reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
    copies = ops.expand(spread, (*x.shape[: axis + 1], times, *x.shape[axis + 1 :]))
    return ops.reshape(copies, (*x.shape[:axis], -1, *x.shape[axis + 1 :]))


def operands(heads=4):
    hidden = normal(2, 1, 5, 6, seed=3) > 0.5
    hidden[1, 0, 2] = True  # A query that sees no key.
    return normal(2, 4, 5, 8), normal(2, heads, 6, 8, seed=1), normal(2, heads, 6, 3, seed=2), hidden


def additive(hidden, fill):
    return ops.where(hidden, ops.constant(fill, FLOAT32), 0)


MASKS = {
    "none": lambda scores, hidden: scores / 3,
    "added -inf": lambda scores, hidden: scores * 0.3 + additive(hidden, -math.inf),
    "added lowest": lambda scores, hidden: additive(hidden, LOWEST) + scores,
    "scaled after": lambda scores, hidden: (scores + ops.cast(hidden, FLOAT32)) * 0.5,
    "filled -inf": lambda scores, hidden: ops.where(hidden, -math.inf, scores),
    "filled -1e9": lambda scores, hidden: ops.where(hidden, -1e9, scores * 20),
    "kept": lambda scores, hidden: ops.where(~hidden, scores, LOWEST),
    "capped": lambda scores, hidden: unary("tanh", scores / 2) * 2 + additive(hidden, -math.inf),
    "capped and filled": lambda scores, hidden: ops.where(hidden, -1e9, unary("tanh", scores)),
    "two": lambda scores, hidden: ops.where(hidden, -math.inf, scores + ops.constant(normal(4, 1, 6))),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("product", [ops.matmul, batched])
@pytest.mark.parametrize("softmax", [safe_softmax, lambda x: ops.softmax(x, -1)], ids=["safe", "plain"])
def test_attention(mask, product, softmax):
    def spelled(q, k, v, hidden):
        return product(softmax(MASKS[mask](product(q * 0.7, transposed(k) * 0.7), hidden)), v)

    nodes = recognized(spelled, *operands(), tolerance=1e-4)
    (attention,) = (node for node in nodes if node.op == "attention")
    assert not kinds(nodes) & {"matmul", "softmax"}
    assert [x.op for x in attention.inputs[1:3]] == ["input", "input"]


def test_attention_in_halves():
    def spelled(q, k, v):
        scores = ops.cast(ops.matmul(q, transposed(k)), FLOAT16) * 0.25
        return ops.cast(ops.matmul(ops.softmax(scores, -1), v), FLOAT16)

    assert "matmul" not in kinds(recognized(spelled, *(x.astype(FLOAT16) for x in operands()[:3]), tolerance=5e-3))


@pytest.mark.parametrize("batch", [(), (3,), (2, 3, 2)])
def test_attention_of_any_rank_with_shared_keys(batch):
    def spelled(q, k, v, bias):
        return ops.matmul(ops.softmax(ops.matmul(q, transposed(k)) + bias, -1), v)

    arrays = normal(*batch, 5, 8), normal(6, 8), normal(6, 8, seed=1), normal(*batch[1:], 1, 6)
    assert "matmul" not in kinds(recognized(spelled, *arrays))


def test_a_causal_mask_becomes_a_limit():
    def spelled(q, k, v):
        mask = additive(ops.constant(~np.tri(5, 6, dtype=BOOL)), -math.inf)
        return batched(ops.softmax(batched(q, transposed(k)) + mask, -1), v)

    nodes = recognized(spelled, *operands()[:3])
    assert [node.attrs["extras"] for node in nodes if node.op == "attention"] == [("limit",)]
    assert "where" not in kinds(nodes)


def shown_by(condition, hidden=-math.inf):
    return ops.where(condition, ops.constant(0, FLOAT32), hidden)


ALL, CAUSAL = ops.constant(np.ones((5, 1), BOOL)), ops.constant(np.tri(5, 6, dtype=BOOL))
BY_BATCH = ops.constant(np.arange(6) < np.array([2, 6]).reshape(2, 1, 1, 1))
GIVEN_MASKS = {
    "shows all": (lambda _: shown_by(ALL), None, False),
    "causal": (lambda _: shown_by(CAUSAL), None, True),
    "causal and finite": (lambda _: shown_by(CAUSAL, LOWEST), None, True),
    "by batch": (lambda _: shown_by(BY_BATCH), None, True),
    "padding": (lambda padding: shown_by(ALL & padding, LOWEST), 12, False),
    "causal and padding": (lambda padding: shown_by(CAUSAL & padding), 12, True),
    "causal and padding, finite": (lambda padding: shown_by(CAUSAL & padding, LOWEST), 60, False),
    "a window": (lambda _: shown_by(CAUSAL & ops.constant(~np.tri(5, 6, -2, dtype=BOOL))), 30, False),
    "a blind row": (lambda _: shown_by(ops.constant(np.tri(5, 6, -1, dtype=BOOL)), LOWEST), 30, False),
    "a mild penalty": (lambda _: shown_by(CAUSAL, -2.0), 30, False),
}


@pytest.mark.parametrize("name", GIVEN_MASKS)
def test_a_given_mask_keeps_only_what_a_limit_cannot_say(name):
    make, mask_size, has_limit = GIVEN_MASKS[name]
    padding = np.array([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]], BOOL).reshape(2, 1, 1, 6)
    nodes = recognized(lambda q, k, v, x: ops.attention(q, k, v, 0.3, mask=make(x)), *operands()[:3], padding)
    (attention,) = (node for node in nodes if node.op == "attention")
    extras = dict(zip(attention.attrs["extras"], attention.inputs[3:], strict=True))
    assert ("limit" in extras, extras["mask"].inputs[0].size if "mask" in extras else None) == (has_limit, mask_size)


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize(
    ("repeat", "heads"),
    [
        (lambda x: repeated(x, 1, 2), 2),
        (lambda x: ops.move_axis(repeated(ops.move_axis(x, 1, 2), 2, 2), 2, 1), 2),
        (lambda x: ops.reshape(repeated(ops.reshape(x, (2, 1, 2, *x.shape[2:])), 1, 2), (2, 4, *x.shape[2:])), 4),
    ],
    ids=["heads first", "positions first", "tiled, which is not grouped"],
)
def test_repeated_heads_fold(whole, repeat, heads):
    def spelled(q, k, v):
        if whole:
            return ops.attention(q, repeat(k), repeat(v), 0.3)
        return batched(ops.softmax(batched(q, transposed(repeat(k)) * 0.3), -1), repeat(v))

    nodes = recognized(spelled, *operands(heads=2)[:3])
    assert [node.inputs[1].shape[1] for node in nodes if node.op == "attention"] == [heads]


@pytest.mark.parametrize(
    "weights",
    [
        lambda scores, hidden: ops.softmax(scores, -2),
        lambda scores, hidden: ops.softmax(scores, -1, log=True),
        lambda scores, hidden: ops.softmax(ops.where(hidden, -3, scores), -1),
        lambda scores, hidden: ops.softmax(unary("tanh", scores + additive(hidden, -3)), -1),
        lambda scores, hidden: ops.softmax(unary("tanh", unary("tanh", scores) * 2), -1),
        lambda scores, hidden: ops.where(hidden, 0, ops.softmax(scores, -1)),
        lambda scores, hidden: ops.softmax(ops.where(hidden, -1e9, scores) + additive(~hidden, -math.inf), -1),
    ],
)
def test_near_misses_of_attention_stay(weights):
    def spelled(q, k, v, hidden):
        return ops.matmul(weights(ops.matmul(q, transposed(k)), hidden), v)

    assert "attention" not in kinds(recognized(spelled, *operands()))


def test_attention_whose_weights_are_an_output_stays():
    def spelled(q, k, v):
        weights = ops.softmax(ops.matmul(q, transposed(k)), -1)
        return ops.matmul(weights, v), weights

    assert "attention" not in kinds(recognized(spelled, *operands()[:3]))
