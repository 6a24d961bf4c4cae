"""Weight-only int8 and int4."""

import numpy as np
import pytest
import torch
from transformers.pytorch_utils import Conv1D
from typer.testing import CliRunner

import devfw
from devfw.cli import app
from devfw.program.quantize import quantize

# The error of a weight of normal values, as a share of its size, with a little room.
ERRORS = {"int8": 0.006, "int4": 0.075}


class EveryKind(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = torch.nn.Embedding(200, 64), torch.nn.Linear(64, 200, bias=False)
        self.head.weight = self.table.weight
        self.columns, self.ragged = Conv1D(48, 64), torch.nn.Linear(48, 96)
        self.plain, self.turned = torch.nn.Parameter(torch.randn(96, 64)), torch.nn.Parameter(torch.randn(32, 64))
        self.filters = torch.nn.Conv1d(32, 64, 3, padding=1)

    def forward(self, ids):
        x = self.ragged(self.columns(self.table(ids))) @ self.plain @ self.turned.t()
        return self.head(self.filters(x.t()).t())


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return EveryKind().eval()


@pytest.fixture(scope="module")
def program(module):
    return devfw.export(module, (torch.arange(6),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])


def error_of(got, wanted):
    got, wanted = np.float64(got), np.float64(wanted)
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def round_trip(weight, weights):
    """The weight that a quantized linear layer multiplies by."""
    layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = torch.from_numpy(weight)
    program = devfw.export(layer, (torch.eye(weight.shape[1]),), weights=weights)
    if "weight" in program.weights:
        return program.weights["weight"]
    return devfw.compile(program, device="reference")(np.eye(weight.shape[1], dtype=np.float32)).T


@pytest.mark.parametrize("weights", ERRORS)
@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_the_error_of_a_weight(weights, size):
    weight = np.random.default_rng(0).standard_normal((64, 256), np.float32) * size
    weight[3] = 0
    unpacked = round_trip(weight, weights)
    assert 0 < error_of(unpacked, weight) < ERRORS[weights]
    assert not unpacked[3].any()


def test_values_on_a_4_bit_grid_are_kept_exactly():
    weight = np.float32(np.arange(4 * 64).reshape(4, 64) % 16 - 8) * np.float32([[1], [-1], [0.25], [3]])
    weight[0, :32] *= -1
    np.testing.assert_array_equal(round_trip(weight, "int4"), weight)


def test_int4_spends_no_codes_on_the_way_to_zero():
    noise = np.random.default_rng(0).standard_normal((16, 256), np.float32)
    assert error_of(round_trip(noise + 5, "int4") - 5, noise) < 1.1 * ERRORS["int4"]


def test_a_weight_that_is_not_finite_is_left_alone():
    weight = np.full((4, 32), 0.3, np.float32)
    weight[1, 1] = -np.inf
    np.testing.assert_array_equal(round_trip(weight, "int8"), weight)


def test_each_kind_of_weight_is_packed_along_the_axis_that_is_summed(program):
    packed = quantize(program, "int4").weights
    shapes = {
        name.split(":")[0].split(".")[0]: array.shape
        for name, array in packed.items()
        if name.split(":")[1:] == ["codes"]
    }
    tied = shapes.pop("table", None) or shapes.pop("head")
    assert tied == (200, 64)
    assert shapes == {
        "columns": (48, 32),
        "ragged": (96, 48),
        "plain": (64, 48),
        "turned": (32, 32),
        "filters": (64, 96),
    }
    assert quantize(quantize(program, "int4"), "int8").weights.keys() == packed.keys()


@pytest.mark.parametrize(("outputs", "last_bits"), [(96, 8), (128, 4)], ids=["vocabulary", "classes"])
def test_only_the_layer_that_scores_the_vocabulary_keeps_8_bits(outputs, last_bits):
    layers = [torch.nn.Embedding(96, 64), torch.nn.Linear(64, 96), torch.nn.Linear(96, outputs)]
    packed = devfw.export(torch.nn.Sequential(*layers), (torch.arange(3),), weights="int4").weights
    bits = [8 * packed[f"{index}.weight:codes"].nbytes / layer.weight.numel() for index, layer in enumerate(layers)]
    assert bits == [4, 4, last_bits]


@pytest.mark.parametrize("weights", ERRORS)
@pytest.mark.parametrize("length", [2, 20])
def test_a_quantized_model_on_every_device(module, program, device, weights, length):
    ids = np.arange(length) * 7
    with devfw.compile(program, device=device, weights=weights, strict=True) as model:
        got = model(ids)
    if device != "reference":
        assert error_of(got, devfw.compile(program, device="reference", weights=weights)(ids)) < 1e-5
    # The errors of seven weights add up like those of independent draws.
    assert 0 < error_of(got, module(torch.from_numpy(ids)).detach().numpy()) < ERRORS[weights] * 7**0.5


class Mixture(torch.nn.Module):
    """The two ways in which models pick experts, with matrices that lie either way round."""

    def __init__(self):
        super().__init__()
        self.router = torch.nn.Linear(64, 4, bias=False)
        self.up, self.down = (torch.nn.Parameter(torch.randn(4, 40, 64)) for _ in range(2))

    def forward(self, x):
        chosen = self.router(x).argmax(-1)
        hidden = torch.bmm(self.up[chosen], x.unsqueeze(-1))
        return (hidden.transpose(1, 2) @ self.down.index_select(0, chosen)).squeeze(1)


@pytest.mark.parametrize("weights", ERRORS)
def test_experts_get_8_bits_and_their_router_stays_exact(device, weights):
    torch.manual_seed(0)
    module, x = Mixture(), torch.randn(9, 64)
    program = devfw.export(module, (x,), weights=weights)
    assert {name: array.shape for name, array in program.weights.items() if "scales" not in name} == {
        "router.weight": (4, 64),
        "up:codes": (160, 64),
        "down:codes": (160, 64),
    }
    with devfw.compile(program, device=device, strict=True) as model:
        assert 0 < error_of(model(x), module(x).detach()) < ERRORS["int8"] * 2**0.5


def test_a_model_of_bfloat16_keeps_its_type():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 32).bfloat16(), torch.randn(3, 64).bfloat16()
    got = devfw.compile(layer, (x,), device="reference", weights="int8")(x)
    torch.testing.assert_close(got, layer(x).detach(), atol=0.02, rtol=0.02)


def test_convert_stores_the_weights_packed(program, tmp_path):
    program.save(tmp_path / "whole.dfw")
    result = CliRunner().invoke(
        app, ["convert", *(str(tmp_path / f) for f in ("whole.dfw", "4.dfw")), "--weights", "int4"]
    )
    assert result.exit_code == 0, result.output
    assert (tmp_path / "4.dfw").stat().st_size < (tmp_path / "whole.dfw").stat().st_size / 3
    models = [devfw.load(tmp_path / "4.dfw", device="reference")]
    models += [devfw.load(tmp_path / "whole.dfw", device="reference", weights="int4")]
    np.testing.assert_array_equal(*(model(np.arange(5)) for model in models))


def test_the_weights_of_a_pte_file_are_packed(pytestconfig):
    examples = pytestconfig.rootpath / "examples"
    whole, digits = devfw.Program.read(examples / "sort.pte"), np.load(examples / "digits.npy")
    packed = quantize(whole, "int8")
    sizes = [sum(array.nbytes for array in each.weights.values()) for each in (packed, whole)]
    assert sizes[0] < sizes[1] / 2
    np.testing.assert_array_equal(devfw.compile(packed, device="reference")(digits), np.sort(digits))


def test_an_unknown_width_is_refused(program):
    with pytest.raises(devfw.ConfigError, match="Did you mean 'int4'"):
        devfw.compile(program, weights="INT4 ")
