"""A model takes its arguments as its module does, or says that it does not."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import devfw
from tests.pytorch.checks import assert_same
from tests.pytorch.op_cases import T, normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X, Y = T([1.0, -2.0]), T([5.0, 7.0])


@pytest.fixture(params=["as it is", "saved", "pickled"])
def made(request, tmp_path):
    """`devfw.compile`, by each way that a Program can travel."""

    def make(*args, device="reference", **kwargs):
        program = devfw.export(*args, **kwargs)
        if request.param == "saved":
            program.save(tmp_path / "model.dfw")
            program = devfw.Program.read(tmp_path / "model.dfw")
        if request.param == "pickled":
            program = pickle.loads(pickle.dumps(program))
        return devfw.compile(program, device=device, strict=True)

    return make


def affine(x, scale=None, shift=None, *, power=1, axes=(0,)):
    return (x * (1 if scale is None else scale) + (0 if shift is None else shift)).flip(axes) ** power


def joined(parts, **more):
    return torch.cat([*parts.values(), *more.values()])


# The function, the example, a call, the call that the model takes it for, and what the warning names.
DIFFERENCES = {
    "skipped parameter": (affine, ((X,), {"shift": Y}), ((X, Y), {}), "'shift'.*'scale'"),
    "keyword only": (affine, ((X,), {"power": 2}), ((X, 2), {}), "'power'.*'scale'"),
    "other default": (affine, ((X,), {"power": 2}), ((X,), {}), "'power'.*default 1"),
    "no default": (lambda x, n: x * n, ((X, 3), {}), ((X,), {}), "'n' is left out"),
    "float for int": (lambda x, n: x.long() * n, ((X, 2), {}), ((X, 2.0), {}), "'n' is 2.0"),
    "nested bool": (lambda x, n: x * n[0], ((X, [1]), {}), ((X, [True]), {}), r"'n\[0\]' is True"),
    "sign of zero": (lambda x, n: x / n, ((X, 0.0), {}), ((X, -0.0), {}), "'n' is -0.0"),
    "dict order": (joined, (({"a": X, "b": Y},), {}), (({"b": Y, "a": X},), {}), "'parts'.*order"),
    "keyword order": (joined, (({},), {"a": X, "b": Y}), (({},), {"b": Y, "a": X}), "kwargs.*order"),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_a_call_that_the_module_would_read_otherwise_keeps_its_result_and_warns_once(name, made):
    function, example, (args, kwargs), message = DIFFERENCES[name]
    model, expected = made(function, *example), function(*example[0], **example[1])
    assert_same(model(*example[0], **example[1]), expected)
    with pytest.warns(UserWarning, match=message) as seen:
        assert_same(model(*args, **kwargs), expected)
    assert [warning.filename for warning in seen] == [__file__]
    assert_same(model(*args, **kwargs), expected)


def test_calls_that_the_module_reads_alike_are_quiet(made):
    model = made(affine, (X,), {"shift": Y, "power": 1, "axes": (0,)})
    for args, kwargs in [
        ((X,), {"shift": Y}),
        ((X, None, Y), {}),
        ((X, None), {"shift": Y, "power": np.int64(1)}),
        ((), {"shift": Y, "scale": None, "x": X}),
    ]:
        assert_same(model(*args, **kwargs), affine(X, shift=Y))
    with pytest.raises(devfw.InputError, match="'scale' was fixed at None"):
        model(X, 2.0, Y)


def test_the_order_of_a_dict_is_free_where_the_module_goes_by_key(made):
    model = made(
        lambda parts, **more: parts["a"] - parts["b"] * more["c"] / more["d"], ({"a": X, "b": Y},), {"c": X, "d": 2}
    )
    assert_same(model({"b": Y, "a": X}, d=2, c=X), X - Y * X / 2)


def test_a_dynamic_integer_takes_its_default():
    model = devfw.compile(lambda x, n=3: x * n, (X, 5), dynamic_shapes=(None, Dim.DYNAMIC), device="reference")
    assert_same(model(X), X * 3)


def accumulate(total, x, counts):
    total[:, 1:] += x[:, 1:]
    counts["seen"].copy_(x.shape[0] + counts["seen"].float().sum())
    return total.sum(0)


@pytest.mark.parametrize("kind", [torch.clone, lambda x: x.t().contiguous().t(), lambda x: x.numpy().copy()])
def test_inputs_change_in_place(kind, device):
    example = (normal(2, 3), normal(2, 3), {"seen": torch.zeros(2, 1, dtype=torch.int64)})
    shapes = ({0: Dim.DYNAMIC}, {0: Dim.DYNAMIC}, None)
    theirs = (normal(4, 3), normal(4, 3), {"seen": T([[1], [2]])})
    ours = pytree.tree_map(kind, theirs)
    with devfw.compile(accumulate, example, dynamic_shapes=shapes, device=device, strict=True) as model:
        assert not example[2]["seen"].any()
        assert model.check(*ours).ok
        for call in (model, lambda *args: model.on_device(*args).numpy()):
            results = (call(*ours), ours)
            assert_same(pytree.tree_map(torch.as_tensor, results), (accumulate(*theirs), theirs))


def test_a_changed_input_travels_with_its_program(made):
    x = X.bfloat16()
    assert made(nn.ReLU(inplace=True), (x,))(x).tolist() == x.tolist() == [1, 0]


def test_only_a_file_that_changes_an_input_is_closed_to_readers_of_version_1(tmp_path, monkeypatch):
    monkeypatch.setattr("devfw.program.dfw.reader.VERSION", 1)
    for name, inplace in [("plain.dfw", False), ("in_place.dfw", True)]:
        devfw.export(nn.ReLU(inplace), (X,)).save(tmp_path / name)
    assert devfw.Program.read(tmp_path / "plain.dfw").methods["forward"].declaration.positional == ("input",)
    with pytest.raises(devfw.Unsupported, match="version 2"):
        devfw.Program.read(tmp_path / "in_place.dfw")


def test_an_input_that_cannot_be_changed_alone_is_refused_and_left_as_it_was():
    model, line = devfw.compile(lambda a, b: a.mul_(2) + b, (X, Y), device="reference"), torch.arange(4.0)
    frozen = np.frombuffer(bytes(8), np.float32)
    for a, b in [(line[:2], line[1:3]), (line.numpy()[:2], line[:2]), (line[:1].expand(2), Y), (frozen, Y)]:
        with pytest.raises(devfw.InputError, match="changes its input 'a' in place"):
            model(a, b)
    assert model(line[::2], line[1::2]).tolist() == [1, 7]
    assert line.tolist() == [0, 1, 4, 3]


def test_a_changed_container_gets_a_warning():
    with pytest.warns(UserWarning, match="changes a list, dict or dataclass"):
        devfw.export(lambda x, seen: seen.append(x) or x + 1, (X, [Y]))


@dataclasses.dataclass(frozen=True, slots=True)
class Inner:
    values: torch.Tensor
    name: str = "inner"


@dataclasses.dataclass
class Outer:
    inner: Inner
    scaled: torch.Tensor
    extra: torch.Tensor | None = None

    def __post_init__(self):
        self.scaled = self.scaled * 2


def swap(outer):
    return [Outer(Inner(outer.scaled + 1, outer.inner.name), outer.inner.values)]


@pytest.mark.parametrize(
    "shapes", ["auto", ({"inner": Inner({0: Dim.DYNAMIC}, None)},), ([[{0: Dim("n")}, None], None],)]
)
def test_dataclasses_go_in_and_come_out(shapes, device):
    program = pickle.loads(pickle.dumps(devfw.export(swap, (Outer(Inner(X), Y),), dynamic_shapes=shapes)))
    given = Outer(Inner(normal(5)), Y)
    with devfw.compile(program, device=device, strict=True) as model:
        (result,) = model(given)
        with pytest.raises(devfw.InputError, match=r"extra.*fixed at None"):
            model(Outer(Inner(X), Y, X))
    assert (type(result), type(result.inner), result.inner.name, result.extra) == (Outer, Inner, "inner", None)
    assert_same([result.inner.values, result.scaled], [Y * 2 + 1, given.inner.values * 2])
    assert Outer not in pytree.SUPPORTED_NODES


def test_a_file_takes_a_dataclass_and_gives_a_dict(tmp_path):
    devfw.export(lambda inner: Inner(-inner.values), (Inner(X),)).save(tmp_path / "model.dfw")
    result = devfw.load(tmp_path / "model.dfw", device="reference")(Inner(Y.numpy()))
    assert (result["values"].tolist(), result["name"]) == ([-5, -7], "inner")


def test_a_field_that_torch_drops_from_a_registered_dataclass_is_not_ignored():
    @dataclasses.dataclass
    class Registered:
        x: torch.Tensor
        mask: torch.Tensor | None = None

    torch.export.register_dataclass(Registered, serialized_type_name="tests.Registered")
    model = devfw.compile(lambda r: r.x + 1 if r.mask is None else r.mask, (Registered(X),), device="reference")
    assert_same(model(Registered(Y)), Y + 1)
    with pytest.raises(devfw.InputError, match="mask"):
        model(Registered(X, Y))
