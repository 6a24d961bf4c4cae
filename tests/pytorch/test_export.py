"""What `devfw.export` makes of a module: signatures, weights, state, dynamic shapes and fallbacks."""

import collections

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import devfw
from devfw.pytorch.host import run_call
from tests.pytorch.checks import assert_same, eager
from tests.pytorch.op_cases import T, normal

Pair = collections.namedtuple("Pair", "low high")


def on_reference(*args, **kwargs):
    return devfw.compile(*args, **{"device": "reference", "strict": True, **kwargs})


def test_inputs_and_outputs_keep_their_structure():
    def function(x, extras, *, scale, mask=None):
        return {"pair": Pair(x.amin(), x.amax()), "rest": [extras["a"][1] * scale + mask, None, 3]}

    args, kwargs = (normal(3), {"a": [normal(1), normal(2)]}), {"mask": normal(2), "scale": 2.0}
    program = devfw.export(function, args, kwargs)
    assert [spec.name for spec in program.methods["forward"].inputs] == ["x", "extras.a.0", "extras.a.1", "mask"]
    result = on_reference(program)(*args, **kwargs)
    assert_same(result, function(*args, **kwargs))
    assert type(result["pair"]) is Pair


def test_one_tensor_given_twice_makes_two_inputs():
    x, y = normal(3), normal(3)
    assert_same(on_reference(torch.sub, (x, x))(x, y), x - y)


def test_weights_are_a_snapshot_and_tied_ones_are_stored_once():
    module, x = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)), T([1, 4])
    module[1].weight = module[0].weight
    expected, program = eager(module, x), devfw.export(module, (x,))
    module[0].weight.data.zero_()
    assert len(program.weights) == 1
    assert_same(on_reference(program)(x), expected)


@pytest.mark.parametrize(("layer", "named"), [(nn.Dropout(0.5), "dropout"), (nn.BatchNorm1d(3), "batch norm")])
def test_training_mode_warns(layer, named, recwarn):
    devfw.export(layer.eval(), (normal(2, 3),))
    assert not recwarn
    with pytest.warns(UserWarning, match=f"{named} in training mode"):
        devfw.export(layer.train(), (normal(2, 3),))


def test_a_change_in_place_reaches_earlier_views():
    def function(x):
        y = x + 1
        row = y[0]
        y.mul_(2)
        return row, x.half().add_(x)

    assert_same(on_reference(function, (x := normal(2, 3),))(x), function(x))


def test_a_strided_view_sees_a_change_in_place():
    def function(x):
        return (x * 2).relu_()[1:].as_strided((2, 2), (1, 1))

    x = T([1.0, -2, 3, -4])
    assert_same(on_reference(function, (x,))(x), function(x))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((nn.ReLU(), (T([1.0]), T([1.0]))), devfw.InputError, "do not fit"),
        ((nn.ReLU(), {"input": T([1.0])}), devfw.InputError, "no method 'input'"),
        ((nn.Linear(3, 3), (T([1.0]),)), devfw.Unsupported, "cannot trace"),
        ((lambda x: x if x.sum() > 0 else -x, (T([1.0]),)), devfw.Unsupported, "torch.compile"),
    ],
)
def test_a_failed_export_says_why(arguments, error, message):
    with pytest.raises(error, match=message):
        devfw.export(*arguments)


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(3, 3)
        self.register_buffer("rows", torch.ones(4, 3), persistent=False)
        self.register_buffer("count", torch.zeros(1, dtype=torch.int64))

    def write(self, x):
        self.rows.index_copy_(0, self.count, self.mix(x))
        self.count += 1
        return self.count * 1

    def read(self):
        return self.mix(self.rows).sum(0)


def test_methods_share_weights_and_state(device):
    module = Memory()
    program = devfw.export(module, {"write": (normal(1, 3),), "read": ()})
    assert (set(program.weights), set(program.state)) == ({"mix.weight", "mix.bias"}, {"rows", "count"})
    assert module.count == 0
    first = eager(module.read)
    with devfw.compile(program, device=device, strict=True) as model:
        for x in normal(3, 1, 3):
            assert_same(model.method("write")(x), eager(module.write, x))
            assert_same(T(model.method("read")()), eager(module.read))
        model.reset()
        assert_same(T(model.method("read")()), first)


def test_an_assigned_buffer_is_state_too():
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(2))

        def forward(self, x):
            previous, self.last = self.last, x
            return previous

    module = nn.Sequential(Delay(), Delay())
    model = on_reference(module, (normal(2),))
    for x in normal(4, 2):
        assert_same(model(x), module(x))


@pytest.mark.parametrize(
    "layer",
    [nn.LSTM(4, 3, batch_first=True), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()],
    ids=["lstm", "transformer"],
)
def test_torchs_layers_take_a_dynamic_batch_and_length(layer):
    model = on_reference(layer, (normal(1, 3, 4),), dynamic_shapes=({0: Dim("batch"), 1: Dim("length")},))
    for x in (normal(1, 1, 4), normal(3, 5, 4)):
        assert_same(model(x), eager(layer, x))


def test_a_branch_for_size_one_is_not_traced_away():
    with pytest.raises(devfw.Unsupported, match="batch"):
        devfw.export(lambda x: x + 1 if x.shape[0] == 1 else x, (normal(1),), dynamic_shapes=({0: Dim("batch")},))


def test_dynamic_sizes_from_an_example_of_one(device):
    conv = nn.Conv1d(2, 3, 3, stride=2)

    def function(x):
        y = conv(x)
        return y.flatten(1) / x.shape[2] + torch.arange(3 * y.shape[2]), y.shape[2] // 2

    shapes = ({0: Dim("batch", max=8), 2: Dim.DYNAMIC},)
    with devfw.compile(function, (normal(1, 2, 9),), dynamic_shapes=shapes, device=device, strict=True) as model:
        for x in (normal(1, 2, 9), normal(3, 2, 14), normal(8, 2, 5)):
            assert_same(model(x), eager(function, x))
        with pytest.raises(devfw.InputError, match="at most 8"):
            model(normal(9, 2, 9))


@pytest.mark.parametrize(
    ("function", "size", "good", "bad"),
    [
        (lambda x: x + 1, Dim("n", min=2), 2, 1),
        (lambda x: x + 1, 2 * Dim("n"), 10, 7),
        (lambda x: x + 1 if x.shape[0] % 3 == 0 else x - 1, Dim.AUTO, 9, 10),
        (lambda x: x + 1 if x.shape[0] > 4 else x - 1, Dim.AUTO, 5, 4),
    ],
)
def test_a_size_that_export_did_not_cover_is_refused(function, size, good, bad):
    model = on_reference(function, (normal(6),), dynamic_shapes=({0: size},))
    with pytest.raises(devfw.InputError):
        model(normal(bad))
    assert_same(model(x := normal(good)), function(x))


def test_an_integer_input_may_be_dynamic():
    model = on_reference(lambda x, n: x[:n] * n, (x := normal(9), 4), dynamic_shapes=(None, Dim.DYNAMIC))
    assert_same(model(x, 6), x[:6] * 6)


@pytest.mark.slow
def test_a_hugging_face_model_needs_no_wrapper():
    import transformers

    module = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1)).eval()
    result = on_reference(module, (ids := T([[5, 7, 9]]),))(ids)
    expected = eager(module, ids)
    assert type(result) is type(expected)
    assert result.past_key_values is None
    assert_same(result.logits, expected.logits)


@torch.library.custom_op("devfw_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


@torch.library.custom_op("devfw_tests::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


halve.register_fake(torch.empty_like)


def doubled_in_place(x):
    y = x + 1
    double_(y)
    return y


FALLBACKS = {
    "custom op": (lambda x: halve(x + 1).relu(), "custom op"),
    "custom op in place": (doubled_in_place, "custom op"),
    "random": (lambda x: x + torch.poisson(x.abs()), "random numbers"),
    "complex": (lambda x: (torch.fft.rfft(x + 1)[..., 1:] * 2j).atan().abs().sum(0), "complex numbers"),
    "matrix inverse": (lambda x: torch.linalg.inv(x @ x.t() + torch.eye(3)) * 2, "no lowering"),
}


@pytest.mark.parametrize("name", FALLBACKS)
def test_what_cannot_be_lowered_runs_in_torch_and_says_so(name):
    function, reason = FALLBACKS[name]
    program = devfw.export(function, (normal(3, 4),))
    with pytest.raises(devfw.Unsupported, match=reason):
        on_reference(program)
    with pytest.warns(devfw.FallbackWarning, match=reason):
        model = on_reference(program, strict=False)
    for x in normal(2, 3, 4):
        torch.manual_seed(0)
        expected = function(x)
        torch.manual_seed(0)
        assert_same(model(x), expected)


def test_a_program_cannot_read_files_through_torch(tmp_path):
    (path := tmp_path / "private").write_bytes(bytes(4))
    with pytest.raises(devfw.Unsupported, match="outside the model"):
        run_call("aten.from_file.default", (str(path), False, 1, np.dtype("float32"), None, None, None))
