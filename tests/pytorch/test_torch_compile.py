"""`torch.compile(module, backend="devfw")`."""

import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import devfw
from devfw.pytorch import dynamo
from tests.pytorch.checks import assert_same, eager
from tests.runtime.helpers import InPlace

pytestmark = pytest.mark.filterwarnings("error::devfw.FallbackWarning")


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """Every model that the backend compiles."""
    made = []

    def record(*args, **kwargs):
        made.append(devfw.Model(*args, **kwargs))
        return made[-1]

    torch._dynamo.reset()
    torch.manual_seed(0)
    monkeypatch.setattr(dynamo, "Model", record)
    return made


def compiled(module, device="reference", dynamic=None, **options):
    return torch.compile(
        module, backend="devfw", dynamic=dynamic, options={"device": device, "strict": True, **options}
    )


def assert_agree(fast, module, *inputs):
    assert_same(eager(fast, *inputs), eager(module, *inputs))


def test_runs_on_the_chosen_device(device, models):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2)).eval()
    assert_agree(compiled(module, device), module, torch.randn(2, 3, 4, 4))
    assert [model.device for model in models] == [devfw.device(device)]


@pytest.mark.slow
def test_needs_no_import():
    script = (
        "import sys, torch; double = torch.compile(lambda x: x * 2, backend='devfw', options={'device': 'reference'});"
        "assert double(torch.ones(2)).tolist() == [2, 2] and 'devfw_reference' in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_graph_breaks_on_data(models):
    def branching(x):
        y = x.sin()
        return y * 2 if y.sum() > 0 else y - 1

    fast = compiled(branching)
    for value in (1.0, -1.0):
        assert_agree(fast, branching, torch.full((3,), value))
    assert len(models) == 3


def test_new_shapes_and_numbers_reuse_one_program(models):
    linear = nn.Linear(8, 8)

    def attend(x, shift, factor):
        heads = linear(x).view(x.shape[0], -1, 2, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads) * factor + shift, x.shape[1] * 2

    fast = compiled(attend, dynamic=True)
    for batch, length in [(3, 5), (4, 7), (2, 9)]:
        assert_agree(fast, attend, torch.randn(batch, length, 8), length + 10, 1 / length)
    assert len(models) == 1
    assert "1 attention" in models[0].explain()


@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_fused_transformer_layer(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first).eval()
    padding = torch.tensor([[False, False, True], [False, True, True]])
    assert_agree(compiled(layer), layer, torch.randn(2, 3, 8), None, padding)


CHANGES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "through data": lambda layer: layer.weight.data.mul_(2),
    "through numpy": lambda layer: layer.weight.detach().numpy().fill(3),
    "new data": lambda layer: setattr(layer.weight, "data", torch.randn(4, 4)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(4, 4))),
    "state dict": lambda layer: layer.load_state_dict(nn.Linear(4, 4).state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_are_never_stale(change):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    first, second = compiled(layer), compiled(lambda x: layer(x) + 1)
    for _ in range(2):
        assert_agree(first, layer, x)
        assert_same(eager(second, x), eager(layer, x) + 1)
        eager(CHANGES[change], layer)


@pytest.mark.parametrize("view_of", [torch.Tensor.numpy, np.from_dlpack])
def test_a_view_from_before_the_first_call_is_watched(view_of):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    view, fast = view_of(layer.weight.detach()), compiled(layer)
    assert_agree(fast, layer, x)
    view[0, 0] = 9
    assert_agree(fast, layer, x)


def test_the_modules_tensors_are_left_as_they_were():
    module = nn.BatchNorm1d(4).eval().requires_grad_(False)
    assert_agree(compiled(module), module, torch.randn(2, 4))
    for tensor in module.state_dict(keep_vars=True).values():
        assert tensor.resize_(64).fill_(1).sum() == 64


@pytest.mark.parametrize("change", ["in place", "new data", "new parameter", "state dict"])
def test_frozen_weights_are_read_only_after_a_change_that_torch_counts(change, monkeypatch):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = compiled(layer, frozen=True)
    for _ in range(2):
        assert_agree(fast, layer, x)
        with monkeypatch.context() as patch:
            patch.delattr("devfw.pytorch.weights.Snapshot.equals")
            assert_agree(fast, layer, x)
        eager(CHANGES[change], layer)


def test_weights_can_be_packed(device):
    layer, x = nn.Linear(64, 8), torch.randn(2, 64)
    packed = devfw.compile(layer, (x,), device=device, weights="int4")(x)
    assert_same(eager(compiled(layer, device, weights="int4"), x), packed)
    assert not torch.allclose(packed, layer(x), atol=1e-3)


@pytest.mark.parametrize("weights", [None, "int8"])
def test_recompilations_share_their_weights(weights, models, register):
    plugin, layer = register("mine", InPlace()), nn.Linear(32, 4, bias=False)
    fast = compiled(layer, "mine", dynamic=False, weights=weights)
    eager(fast, torch.randn(1, 32))
    packings = plugin.packings
    for rows in (2, 3):
        torch.testing.assert_close(eager(fast, x := torch.randn(rows, 32)), eager(layer, x), atol=0.02, rtol=0)
    arrays = [{id(array) for array in model._session.program.weights.values()} for model in models]
    assert arrays == arrays[:1] * 3
    assert plugin.packings == packings > 0


def test_graphs_that_share_a_store_keep_their_own_constants(device):
    for function in (lambda x: x @ torch.tensor([[1.0, 2], [3, 4]]), lambda x: x @ torch.tensor([[5.0, 6], [7, 8]])):
        assert_agree(compiled(function, device), function, torch.randn(3, 2))


def test_numbers_that_vary_are_scalar_inputs(models):
    def function(x, count, factor):
        return x * factor + count

    fast = compiled(function)
    for count in range(2, 7):
        assert_agree(fast, function, torch.randn(3), count, count / 7)
    assert len(models) == 2
    inputs = models[1]._session.program.methods["forward"].inputs
    assert sorted(str(spec.dtype) for spec in inputs if spec.scalar) == ["float64", "int64"]


def test_generate_with_a_growing_cache(models, device):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=50, initializer_range=1.0)
    module, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([[5, 9, 33]])
    settings = {"max_new_tokens": 200, "do_sample": False, "pad_token_id": 0}
    expected = module.generate(prompt, **settings)
    module.forward = compiled(module.forward, device)
    plans = []
    for _ in range(2):
        assert_same(module.generate(prompt, **settings), expected)
        plans.append(sum(model._session.plans_made for model in models))
    assert plans[0] == plans[1] <= 8 or device == "cuda:0"  # That backend takes fixed sizes only.
    assert len(set(expected[0, 3:].tolist())) > 2
    assert len(models) == 3  # The prompt, the first token, and every later one.


def test_only_changes_compile_again_and_not_for_ever(models):
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    fast = compiled(layer)
    for _ in range(3):
        assert_agree(fast, layer, x)
    assert len(models) == 1
    for _ in range(8):
        layer.bias.data += 1
        assert_agree(fast, layer, x)
    assert len(models) == 4


def test_modules_that_share_a_graph_keep_their_own_weights(models):
    fast, x = compiled(lambda layer, x: layer(x)), torch.randn(2, 4)
    layers = [nn.Linear(4, 4) for _ in range(3)]
    for layer in layers * 2:
        assert_same(eager(fast, layer, x), eager(layer, x))
    assert len(models) == 3


def test_a_dead_module_frees_its_model(models):
    fast, x = compiled(lambda layer, x: layer(x)), torch.randn(2, 4)
    traced, later = nn.Linear(4, 4), nn.Linear(4, 4)
    eager(fast, traced, x)
    eager(fast, later, x)
    model = weakref.ref(models.pop())
    del later
    gc.collect()
    assert model() is None


def test_mutations_aliases_and_strides_are_as_in_eager():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(()))

        def forward(self, x):
            self.count += 1
            x.add_(self.count * torch.tensor([1.0, 2.0, 3.0]))
            return x[0], (x * 2).t().sin()

    module, x = Counter(), torch.zeros(2, 3)
    fast = compiled(module)
    eager(fast, x)
    row, transposed = eager(fast, x)
    assert module.count == 2
    assert x.tolist() == [[3, 6, 9]] * 2
    assert row.data_ptr() == x.data_ptr()
    assert transposed.stride() == (1, 3)


VIEWS = {
    "strides from its start": lambda x: x.as_strided((2, 2), (1, 1)) + 1,
    "strides from the storage's start": lambda x: x[1:].as_strided((2,), (1,), 1) + 1,
    "strides beyond its end": lambda x: x.as_strided((14,), (1,)) + 1,
    "views by size": lambda x: (x[x.shape[0] // 2 :, 1], x.view(x.shape[0], 2, -1)[:, 1], x + 1, x),
    "last row": lambda x: x[x.shape[0] - 1],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", VIEWS)
def test_views_of_an_input_that_is_a_slice(name, dynamic):
    fast, table = compiled(VIEWS[name], dynamic=dynamic), torch.arange(40.0).view(10, 4)
    for start in (0, 2, 5):
        assert_agree(fast, VIEWS[name], table[start : start + 3])


def test_a_view_of_an_input_at_a_place_that_data_gives():
    def function(x, index):
        row = index[0].item()
        torch._check(row >= 0)
        torch._check(row < 4)
        return x[row]

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        fast = compiled(function)
        for row in (2, 3):
            assert_agree(fast, function, torch.randn(4, 3), torch.tensor([row]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_share_memory_as_in_eager(dynamic):
    def function(x):
        y = x.t() * 2
        return y[:, 1], *y.split(x.shape[1] - 1)

    x = torch.randn(3, 4)
    ours, theirs = eager(compiled(function, dynamic=dynamic), x), function(x)
    for column, *_ in (ours, theirs):
        column.zero_()
    assert_same(ours, theirs)


def test_gradients_come_from_torch_with_a_warning(models):
    layer, x = nn.Linear(4, 1), torch.randn(2, 4)
    with pytest.warns(devfw.FallbackWarning, match="gradients are needed"):
        compiled(layer, strict=False)(x).sum().backward()
    assert_same(layer.weight.grad, x.sum(0, keepdim=True))
    assert not models
    torch._dynamo.reset()
    with pytest.raises(devfw.Unsupported, match=r"torch\.no_grad"):
        compiled(layer)(x)


def test_training_mode_is_reported_and_still_right():
    module, twin, x = nn.BatchNorm1d(3), nn.BatchNorm1d(3), torch.randn(5, 3)
    with pytest.warns(UserWarning, match="batch norm in training mode"):
        assert_same(eager(compiled(module), x), eager(twin, x))
    assert_same(module.state_dict(), twin.state_dict())


def test_a_wrong_option_is_a_devfw_error():
    with pytest.raises(devfw.DeviceError, match="vulkan"):
        eager(compiled(lambda x: x + 1, "vulcan"), torch.ones(1))
