"""An expression gives what plain numbers would, at all the values that its guards let pass."""

import operator
import random

import numpy as np
import pytest

from devfw import sizes

BINARY = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max),
    lambda a, b: -(-a // b),
    lambda a, b: a if a == b else b + 1,
    lambda a, b: a if a % 4 else abs(b),
    lambda a, b: int(a / b),
    lambda a, b: round(a * 0.3) + b,
    lambda a, b: (a >> 1) + b.bit_length(),
    lambda a, b: len(range(a % 5)) + b,
]


def traced(function, *values):
    symbols, guards = sizes.Symbols(shapes_vary=True), sizes.Guards()
    given = [sizes.Number.symbol(symbols, name, value) for name, value in zip("xyz", values, strict=False)]
    with guards.recording():
        return symbols, guards, function(*given)


def holds(function, first, later):
    symbols, guards, _ = traced(function, *first)
    symbols.bind(later)
    return guards.hold()


def random_function(draw):
    steps = [(draw.choice(BINARY), draw.random(), draw.random()) for _ in range(draw.randint(1, 6))]
    constants = [draw.randint(-3, 9) for _ in range(2)]

    def function(x, y):
        known = [*constants, x, y]
        for step, left, right in steps:
            known.append(step(known[-1 - int(left * 3)], known[int(right * len(known))]))
        return known[-1]

    return function


def outcome(function, *values):
    try:
        return function(*values)
    except ZeroDivisionError:
        return None


def test_random_expressions_follow_plain_arithmetic():
    draw, served = random.Random(0), 0
    for _ in range(1500):
        function, first = random_function(draw), (draw.randint(2, 40), draw.randint(2, 40))
        if outcome(function, *first) is None:
            continue
        symbols, guards, result = traced(function, *first)
        assert sizes.now(result) == function(*first)
        for later in [(draw.randint(2, 40), draw.randint(2, 40)) for _ in range(10)]:
            symbols.bind(later)
            if guards.hold():
                served += 1
                assert sizes.now(result) == outcome(function, *later)
    assert served > 5000


@pytest.mark.parametrize("use", [int, str, range, np.zeros, np.float32, lambda x: [0] * x, lambda x: f"{x}"])
def test_a_use_that_needs_the_value_pins_it(use):
    assert holds(use, [5], [5])
    assert not holds(use, [5], [6])


@pytest.mark.parametrize(
    "fact", [lambda x, y: x * y // y == x, lambda x, y: (x + 1) * y == y + y * x, lambda x, y: x // 2 // 3 == x // 6]
)
def test_identities_need_no_guard(fact):
    assert traced(fact, 12, 7)[2] is True
    assert all(holds(fact, [12, 7], [x, y]) for x in range(2, 30) for y in range(2, 9))


def test_a_bucket_serves_up_to_a_power_of_two():
    assert [size for size in range(2, 40) if holds(sizes.bucket, [12], [size])] == list(range(9, 17))


def test_an_optimisation_that_declines_leaves_no_guard():
    shortcut = sizes.optional(lambda x: x // 4 if x % 4 == 0 else None)
    assert holds(shortcut, [5], [8])
    assert not holds(shortcut, [8], [5])


def test_a_broken_guard_is_put_in_words():
    symbols, guards, _ = traced(lambda x, y: x * y < 100, 5, 6)
    symbols.bind([50, 6])
    assert guards.complaint() == "the plan assumed that x*y is at most 99"
