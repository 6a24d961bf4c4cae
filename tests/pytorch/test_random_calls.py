"""Random signatures with branches on sizes, called in random ways: a model equals its function, refuses, or warns."""

import collections
import random
import warnings

import pytest
import torch
from torch.export import Dim
from torch.utils import _pytree as pytree

import devfw

SIZES = (0, 1, 1, 2, 3, 4, 7)
NUMBERS = (-2, 0, 1, 2, 2.0, True, 5)
KINDS = ("tensor", "number", "number", "integer", "parts", "named parts")
# How a parameter of each kind enters the result. Each step scales what came before, so that their order shows.
USES = {
    "tensor": "y = y * 2 + (9 if {0} is None else {0}.sum())",
    "number": "y = y * 2 + (9 if {0} is None else {0} + isinstance({0}, float))",
    "integer": "y = y * 2 + ({0} if {0} {1} else 9 - {0})",
    "parts": "for part in ({0} or {{}}).values(): y = y * 2 + part.sum()",
    "named parts": "y = y * 2 + (9 if {0} is None else {0}['p'].sum() - {0}['q'].sum())",
}


def comparison(rng):
    return f"{rng.choice(['==', '!=', '<', '>', '>=', '<='])} {rng.choice([0, 1, 1, 2, 3, 6])}"


def condition(rng):
    size = rng.choice(["x.shape[0]", "x.shape[1]", "x.numel()", "x.shape[0] % 2", "x.shape[0] - x.shape[1]"])
    simple = size if rng.random() < 0.1 else f"{size} {comparison(rng)}"
    return f"{simple} {rng.choice(['and', 'or'])} {condition(rng)}" if rng.random() < 0.3 else simple


def random_function(rng):
    """Its source, and the kind of each parameter after `x`."""
    kinds = {name: rng.choice(KINDS) for name in "abcd"[: rng.randint(1, 4)]}
    required, positional = rng.randint(0, 1), rng.randint(0, 5)
    header = ["x"]
    for position, (name, kind) in enumerate(kinds.items()):
        default = {"number": rng.choice([None, *NUMBERS]), "integer": 3}.get(kind)
        header += ["*"] * (position == positional) + [name if position < required else f"{name}={default}"]
    body = [f"y = x.sum() + (1 if {condition(rng)} else 2)"]
    body += [USES[kind].format(name, comparison(rng)) for name, kind in kinds.items()]
    body += ["for extra in extras.values(): y = y * 2 + extra.sum()", "return y"]
    return "\n    ".join([f"def function({', '.join(header)}, **extras):", *body]), kinds


def value_of(kind, rng):
    if "parts" in kind:
        return {key: torch.randn(2) for key in rng.sample("pq", 2)}
    return torch.randn(2) if kind == "tensor" else rng.choice(NUMBERS) if kind == "number" else rng.randint(-3, 7)


def random_call(example, kinds, rng):
    """Mostly what the example had, since anything else is refused at once."""
    given = {"x": torch.randn([rng.choice([*SIZES, size, size, size]) for size in example["x"].shape])}
    for name, kind in kinds.items():
        if rng.random() < (0.9 if name in example else 0.1):
            keeps = kind == "number" and name in example and rng.random() < 0.8
            given[name] = example[name] if keeps else value_of(kind, rng)
    names = list(given)
    count = rng.randint(0, len(names))
    return [given[name] for name in names[:count]], {
        name: given[name] for name in rng.sample(names[count:], len(names) - count)
    }


def outcome(program, function, args, kwargs):
    with warnings.catch_warnings(record=True) as seen, devfw.compile(program, device="reference", strict=True) as model:
        warnings.simplefilter("always")
        try:
            result = model(*args, **kwargs)
        except devfw.InputError:
            return "refused"
    if any("may not answer as its module" in str(warning.message) for warning in seen):
        return "warned"
    torch.testing.assert_close(result, function(*args, **kwargs), atol=1e-4, rtol=1e-4, msg=f"{args} {kwargs}")
    return "equal"


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(12, 150))])
def test_a_model_equals_its_function_or_says_that_it_does_not(seed):
    rng, namespace = random.Random(seed), {}
    torch.manual_seed(seed)
    source, kinds = random_function(rng)
    print(source)
    exec(source, namespace)
    function = namespace["function"]
    kinds |= dict.fromkeys(rng.choice(["", "", "uv"]), "tensor")
    example = {"x": torch.randn(rng.choice(SIZES[1:]), rng.choice(SIZES[1:]))}
    example |= {name: value_of(kind, rng) for name, kind in kinds.items() if name in "auv" or rng.random() < 0.7}
    declared = pytree.tree_map(lambda _: None, example) | {"x": [Dim.AUTO] * 2}
    declared |= {name: Dim.AUTO for name in example if kinds.get(name) == "integer"}
    program = devfw.export(function, (), example, dynamic_shapes=rng.choice(["auto", declared, declared]))
    assert outcome(program, function, (), example) == "equal"
    calls = (random_call(example, kinds, rng) for _ in range(40))
    print(collections.Counter(outcome(program, function, *call) for call in calls))
