"""State between calls."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import devfw
from devfw.program import Ref, StateRef
from tests.runtime.helpers import FLOAT, FourHooks, InPlace, counter, method, program

X = np.array([0.1, 0.2, -0.3], FLOAT)
A, B = StateRef("a"), StateRef("b")


def test_state_accumulates_resets_and_is_each_models_own(device):
    source = counter()
    with devfw.compile(source, device=device) as model, devfw.compile(source, device=device) as other:
        results = [model(X) for _ in range(3)]
        assert_allclose(other(X), np.tanh(X), atol=1e-6)
        model.reset()
        assert_allclose(model(X), np.tanh(X), atol=1e-6)
    assert_allclose(results, np.tanh([X, 2 * X, 3 * X]), atol=1e-6)
    assert not source.state["total"].any()


def test_a_four_hook_plugin_sees_state_as_plain_values(register):
    register("mine", FourHooks())
    model = devfw.compile(counter(), device="mine")
    assert_allclose([model(X), model(X)], np.tanh([X, 2 * X]), atol=1e-6)


def test_state_stays_on_the_device_across_methods(register):
    plugin = register("mine", InPlace())
    source = counter()
    read = method([("neg.default", StateRef("total"))], [Ref(0)], inputs={}, name="read")
    model = devfw.compile(devfw.Program({**source.methods, "read": read}, {}, source.state), device="mine")
    for step in range(4):
        assert_allclose(model.method("read")(), -step * X, atol=1e-6)
        model(X)
    assert plugin.uploads == 1 + 4  # The first value of the state, and the inputs.


# Each reads an old value after, or apart from, the op that makes the new one.
HAZARDS = {
    "old_value_is_returned": ([("add.Tensor", A, Ref(0), 1)], [A], {"a": Ref(1)}),
    "new_value_is_returned": ([("add.Tensor", A, Ref(0), 1)], [Ref(1)], {"a": Ref(1)}),
    "old_value_is_read_later": (
        [("add.Tensor", A, Ref(0), 1), ("tanh.default", Ref(1)), ("mul.Tensor", Ref(2), A)],
        [Ref(3)],
        {"a": Ref(1)},
    ),
    "new_value_comes_later": (
        [("mul.Tensor", A, Ref(0)), ("tanh.default", Ref(1)), ("neg.default", Ref(2))],
        [Ref(1)],
        {"a": Ref(3)},
    ),
    "new_value_falls_back": ([("add.Tensor", A, Ref(0), 1), ("tanh.default", Ref(1))], [Ref(1)], {"a": Ref(2)}),
    "one_piece_trails_another": ([("add.Tensor", A, Ref(0), 1), ("neg.default", B)], [Ref(2)], {"a": Ref(1), "b": A}),
    "swap": ([("sub.Tensor", A, B, 1)], [Ref(1)], {"a": B, "b": A}),
    "input_is_kept": ([("sub.Tensor", A, Ref(0), 1)], [Ref(1)], {"a": Ref(0)}),
    "one_value_for_two": ([("add.Tensor", A, B, 1)], [Ref(1)], {"a": Ref(1), "b": Ref(1)}),
}


def interpret(calls, results, updates, state, x):
    functions = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "tanh": np.tanh, "neg": np.negative}
    values = {Ref(0): x, A: state["a"], B: state["b"]}
    for number, (op, *args) in enumerate(calls, 1):
        values[Ref(number)] = functions[op.partition(".")[0]](*(values[arg] for arg in args if arg != 1))
    state.update({name: values[ref].copy() for name, ref in updates.items()})
    return values[results[0]]


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("calls", "results", "updates"), HAZARDS.values(), ids=HAZARDS)
def test_updates_in_place_never_reach_a_reader_of_the_old_value(register, calls, results, updates, on_device):
    register("mine", InPlace("tanh"))
    state = {"a": np.array([1, 2, 3], FLOAT), "b": np.array([-5, 0, 7], FLOAT)}
    with warnings.catch_warnings(action="ignore", category=devfw.FallbackWarning):
        model = devfw.compile(program(calls, results, dict(state), inputs={"x": (3,)}, updates=updates), device="mine")
    got, expected, x = [], [], X.copy()
    for _ in range(4):
        x += 1  # The caller may reuse its array.
        got.append(model.on_device(x) if on_device else model(x))
        expected.append(interpret(calls, results, updates, state, x))
    assert_allclose([np.asarray(result) for result in got], expected, atol=1e-5)


def test_a_refused_call_leaves_the_state_alone():
    model = devfw.compile(counter(), device="reference")
    with pytest.raises(devfw.InputError):
        model(X[:2])
    assert_array_equal(model(X), np.tanh(X))


def test_an_update_of_another_shape_is_refused():
    source = program([], [Ref(0)], {"a": np.zeros(5, FLOAT)}, updates={"a": Ref(0)})
    with pytest.raises(devfw.ProgramError, match="state 'a'"):
        devfw.compile(source, device="reference")
