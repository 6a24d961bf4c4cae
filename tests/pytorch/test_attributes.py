"""State in plain attributes is followed, or refused. It is never frozen without a word."""

import collections
import copy
import types

import pytest
import torch
from torch import nn

import devfw
from tests.pytorch.checks import assert_same, eager
from tests.pytorch.op_cases import normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
ZEROS = torch.zeros(2)


class Keeper(nn.Module):
    """`step(kept, x)` gives the next value of the attribute, and the result."""

    def __init__(self, first, step):
        super().__init__()
        self.kept, self.step = copy.deepcopy(first), step

    def forward(self, x):
        self.kept, result = self.step(self.kept, x)
        return result


def in_object(kept, x):
    kept.total = kept.total + x
    return kept, kept.total


def in_queue(kept, x):
    kept.append(x)
    return kept, kept[0] * 1


FOLLOWED = {
    "assigned": (ZEROS, lambda kept, x: (kept + x, kept)),
    "in place": (ZEROS, lambda kept, x: (kept.add_(x), kept * 1)),
    "through a view": (ZEROS, lambda kept, x: (kept, kept[1:].add_(x[:1]) + kept)),
    "one tensor twice in a tuple": ((ZEROS, ZEROS), lambda kept, x: ((x, kept[0]), kept[1] + x)),
    "dict of lists": ({"a": [ZEROS], "n": 2}, lambda kept, x: ({"a": [kept["a"][0] + x], "n": 2}, kept["a"][0] * 2)),
    "object": (types.SimpleNamespace(total=ZEROS), in_object),
    "queue": (collections.deque([ZEROS, ZEROS + 1], 2), in_queue),
}
REFUSED = {
    "None at first": (None, lambda kept, x: (x if kept is None else kept + x,) * 2),
    "a number at first": (0, lambda kept, x: (kept + x,) * 2),
    "counter": (0, lambda kept, x: (kept + 1, x + kept)),
    "flag": (True, lambda kept, x: (False, x + kept)),
    "growing tensor": (ZEROS, lambda kept, x: (torch.cat([kept, x]), kept.sum() + x)),
    "growing list": ([], lambda kept, x: ([*kept, x], sum(kept, x))),
    "delay": (None, lambda kept, x: (x, x + 0 if kept is None else kept)),
}
HARMLESS = {
    "filled cache": (None, lambda kept, x: (table := torch.arange(2) if kept is None else kept, x + table)),
    "only written": (None, lambda kept, x: (x * 2, x + 1)),
    "only overwritten": (ZEROS, lambda kept, x: (x * 2, x + 1)),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_tensor_in_an_attribute_is_state(name, device):
    module, inputs = nn.Sequential(Keeper(*FOLLOWED[name])), normal(4, 2)
    with devfw.compile(module, (normal(2),), device=device, strict=True) as model:
        expected = [module(x).clone() for x in inputs]
        for _ in range(2):
            assert_same([model(x) for x in inputs], expected)
            model.reset()


@pytest.mark.parametrize("name", REFUSED)
def test_state_that_cannot_be_followed_is_refused_by_name(name):
    module = nn.Sequential(Keeper(*REFUSED[name]))
    with pytest.raises(devfw.Unsupported, match=r"state in '0\.kept"):
        devfw.export(module, (ZEROS,))
    assert repr(module[0].kept) == repr(REFUSED[name][0])


@pytest.mark.parametrize("name", ["None at first", "growing tensor"])
def test_so_is_such_state_in_a_buffer(name):
    module = Keeper(*REFUSED[name])
    module.register_buffer("kept", vars(module).pop("kept"))
    with pytest.raises(devfw.Unsupported, match="state in 'kept'"):
        devfw.export(module, (ZEROS,))


@pytest.mark.parametrize("name", HARMLESS)
def test_a_change_that_no_answer_depends_on_is_let_pass(name):
    module = Keeper(*HARMLESS[name])
    program = devfw.export(module, (ZEROS,))
    model = devfw.compile(program, device="reference")
    assert not program.state
    for x in normal(2, 2):
        assert_same(model(x), module(x))


def test_a_counter_that_might_matter_later_gets_a_warning():
    with pytest.warns(UserWarning, match="changes 'kept'"):
        devfw.export(Keeper(0, lambda kept, x: (kept + 1, x * (kept < 100))), (ZEROS,))


@pytest.mark.parametrize("step", [lambda kept, x: (kept + x,) * 2, lambda kept, x: (kept.add_(x.sum(0)), kept + x)])
def test_auto_keeps_state_and_leaves_the_module_alone(step):
    module = Keeper(torch.zeros(1, 2), step)
    model = devfw.compile(module, (normal(1, 2),), dynamic_shapes="auto", device="reference")
    assert not module.kept.any()
    for x in normal(3, 1, 2):
        assert_same(model(x), module(x))


def test_methods_share_an_attribute_that_only_one_of_them_changes():
    class Register(nn.Module):
        def __init__(self):
            super().__init__()
            self.value = torch.zeros(2)

        def read(self, x):
            return self.value + x

        def write(self, x):
            self.value = x

    program = devfw.export(Register(), {"read": (ZEROS,), "write": (ZEROS,)})
    model = devfw.compile(program, device="reference")
    model.method("write")(x := normal(2))
    assert list(program.state) == ["value"]
    assert_same(model.method("read")(ZEROS), x)


def test_a_function_has_the_state_of_the_modules_that_it_closes_over():
    keeper = Keeper(*FOLLOWED["assigned"])
    model = devfw.compile(lambda x: keeper(x) * 2, (ZEROS,), device="reference")
    for x in normal(3, 2):
        assert_same(model(x), keeper(x) * 2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm])
def test_a_normalized_weight_is_no_state(norm):
    module, x = norm(nn.Conv1d(2, 3, 2)).eval(), normal(1, 2, 4)
    program = devfw.export(module, (x,))
    assert not program.state
    assert_same(devfw.compile(program, device="reference", strict=True)(x), eager(module, x))


class HooksItself(nn.Module):
    """As models of transformers do, to collect their hidden states."""

    def __init__(self):
        super().__init__()
        self.layer, self.is_hooked = nn.Linear(2, 2), False

    def forward(self, x):
        if not self.is_hooked:
            self.layer.register_forward_hook(lambda module, args, output: output + 1)
            self.is_hooked = True
        return self.layer(x)


@pytest.mark.parametrize("dynamic_shapes", [None, "auto"])
def test_a_hook_that_a_first_call_installs_is_never_installed_twice(dynamic_shapes):
    module, x = HooksItself(), normal(3, 2)
    expected = eager(copy.deepcopy(module), x)
    assert_same(devfw.compile(module, (x,), dynamic_shapes=dynamic_shapes, device="reference")(x), expected)
    assert_same(eager(module, x), expected)


class RescalesItself(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.is_rescaled = nn.Linear(2, 2), False

    def forward(self, x):
        if not self.is_rescaled:
            self.layer.weight.div_(2)
            self.is_rescaled = True
        return self.layer(x)


@pytest.mark.parametrize("dynamic_shapes", [None, "auto"])
def test_weights_that_a_first_call_changes_are_left_as_they_were(dynamic_shapes):
    module, x = RescalesItself(), normal(1, 2)
    expected = eager(copy.deepcopy(module), x)
    with pytest.raises(devfw.Unsupported, match=r"'is_rescaled'.*call the model once"):
        devfw.export(module, (x,), dynamic_shapes=dynamic_shapes)
    assert_same(eager(module, x), expected)
    model = devfw.compile(module, (x,), device="reference")
    assert_same([model(x), model(x)], [expected, expected])
