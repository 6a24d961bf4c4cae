"""Models that torchao has quantized, and images of bytes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import devfw
from tests.pytorch.checks import eager
from tests.pytorch.op_cases import integers, normal

CONFIGS = {
    "int4": lambda q: q.IntxWeightOnlyConfig(torch.int4, q.PerGroup(32)),
    "asymmetric": lambda q: q.IntxWeightOnlyConfig(torch.int4, q.PerAxis(0), mapping_type=q.MappingType.ASYMMETRIC),
    "8da4w": lambda q: q.Int8DynamicActivationIntxWeightConfig(torch.int4, q.PerGroup(32)),
    "int8 products": lambda q: q.Int8DynamicActivationInt8WeightConfig(),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_torchaos_models_run_on_the_device(name, device):
    quantization = pytest.importorskip("torchao.quantization")
    torch.manual_seed(0)
    module, x = nn.Linear(64, 8).eval(), normal(5, 64)
    quantization.quantize_(module, CONFIGS[name](quantization))
    with devfw.compile(module, (normal(3, 64),), dynamic_shapes="auto", device=device, strict=True) as model:
        torch.testing.assert_close(model(x), eager(module, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resized_bytes_are_rounded_and_clipped_after_each_axis(mode, antialias, device):
    def function(x):
        return [F.interpolate(x, size, mode=mode, antialias=antialias) for size in [(11, 13), (5, 3), (8, 17)]]

    x = integers(0, 2, 1, 3, 8, 9, dtype=torch.uint8) * 255
    with devfw.compile(function, (x,), device=device, strict=True) as model:
        torch.testing.assert_close(model(x), function(x), rtol=0, atol=1)  # torch rounds its weights to 16 bits.
