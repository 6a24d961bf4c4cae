"""Each quantization scheme. The answers come from the quantized module, run eagerly."""

import executorch.extension.pybindings.portable_lib  # isort: skip  (the next import needs it)
import executorch.kernels.quantized  # noqa: F401  (defines the out-variants of the quantized operators)
import torch
import torch.nn.functional as F
from executorch.backends.vulkan.quantizer import vulkan_quantizer
from executorch.extension.llm.custom_ops import custom_ops  # noqa: F401  (defines torch.ops.llama)
from exporter import Case, ids, one, pt2e, torchao, xnnpack_pt2e
from format_cases import MLP, Mobile
from torch import nn
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, IntxWeightOnlyConfig, PerAxis, PerGroup

# devfw leaves dynamically quantized activations in float, so it differs from eager by their rounding noise.
DYNAMIC_TOLERANCE = 3e-2
# One step of an int8 activation, which a sum in another order may cross.
STATIC_TOLERANCE = 4e-2


class Linears(nn.Module):
    """two linear layers"""

    def __init__(self, width=64, outputs=7):
        super().__init__()
        self.first, self.second = nn.Linear(width, 32), nn.Linear(32, outputs, bias=False)

    def forward(self, x):
        return self.second(self.first(x).relu())


class Tokens(nn.Sequential):
    """an embedding and a linear layer"""

    def __init__(self):
        super().__init__(nn.Embedding(24, 64), nn.Linear(64, 8))


class Convolutions(nn.Module):
    """plain, depthwise, pointwise and transposed convolutions, a residual sum and a linear layer"""

    def __init__(self):
        super().__init__()
        self.plain, self.depthwise = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.pointwise, self.up, self.linear = nn.Conv2d(8, 8, 1), nn.ConvTranspose2d(8, 4, 2, 2), nn.Linear(12, 6)

    def forward(self, x):
        x = F.relu(self.plain(x))
        return self.linear(self.up(x + self.pointwise(self.depthwise(x)))) * 0.25


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randint(-127, 128, (8, 16), dtype=torch.int8))
        self.register_buffer("codes", torch.randint(0, 256, (8, 4), dtype=torch.uint8))
        self.register_buffer("scales", torch.rand(8) * 0.01 + 0.01)
        self.register_buffer("group_scales", torch.rand(8, 2) + 0.1)
        self.register_buffer("zeros", torch.randint(-5, 5, (8,)))
        self.register_buffer("sums", self.weight.sum(1).int())


class PortableOperators(Packed):
    """the portable quantized kernels that no quantizer here gives"""

    def forward(self, x, tokens):
        ops, int8 = torch.ops.quantized_decomposed, (-128, 127, torch.int8)
        by_token, by_channel = ops.choose_qparams_per_token_asymmetric(x, torch.int8), (self.scales, self.zeros, 0)
        tokens_rounded = ops.dequantize_per_token(
            ops.quantize_per_token(x, *by_token, *int8), *by_token, *int8, x.dtype
        )
        channels = ops.quantize_per_channel(x, *by_channel, *int8)
        parts = (
            ops.dequantize_per_tensor(channels, 0.1, 3, *int8),
            ops.dequantize_per_tensor(channels.flip(0), 0.037, -2, *int8),
        )
        total = ops.quantize_per_tensor(parts[0] + parts[1], 0.173, 1, *int8)  # The exporter fuses this.
        embedded = (
            ops.embedding_2bit(self.codes, self.group_scales, None, -2, 1, tokens),
            ops.embedding_4bit.dtype(self.codes, self.group_scales, None, -8, 7, tokens, dtype=torch.float32),
            ops.embedding_byte(self.weight, self.scales, self.zeros.float(), -128, 127, tokens),
        )
        return tokens_rounded, ops.dequantize_per_channel(channels, *by_channel, *int8), total, *embedded


class VulkanOperators(Packed):
    """the quantized et_vk operators that the other models do not give"""

    def __init__(self):
        super().__init__()
        self.register_buffer("other", self.weight.flip(0))
        self.register_buffer("other_scales", self.scales / 2)
        self.register_buffer("other_zeros", torch.zeros(8, dtype=torch.int64))

    def forward(self, x):
        vk, ops, int8 = torch.ops.et_vk, torch.ops.quantized_decomposed, (-128, 127, torch.int8)
        integers, weights = ops.quantize_per_tensor(x, 0.03, 2, *int8), (self.weight, self.sums, self.scales)
        rounded = ops.dequantize_per_tensor(ops.quantize_per_tensor(x.view(4, 16), 0.02, 1, *int8), 0.02, 1, *int8)
        results = (
            vk.q8ta_linear_gemv(integers, 0.03, 2, *weights, 0.11, -3),
            vk.q8ta_relu(integers, 0.03, 2, 0.0171, -100),
            vk.q8ta_pixel_shuffle(integers, 0.03, 2, 23.0, 5, 2),
        )
        floats = [ops.dequantize_per_tensor(result, 0.01, 0, *int8) for result in results]
        weight = ops.dequantize_per_channel(self.other, self.other_scales, self.other_zeros, 0, -127, 127, torch.int8)
        return *floats, F.linear(rounded, weight)  # The exporter makes this linear_q8ta_q8csw.


class QuantizedCache(nn.Module):
    """custom_quantized_sdpa over int8 caches, with a scale and a zero point for each vector"""

    def __init__(self):
        super().__init__()
        for name in "kv":
            self.register_buffer(f"{name}0", torch.zeros(1, 12, 2, 8, dtype=torch.int8))
            self.register_buffer(f"{name}1", torch.zeros(1, 12, 2, 1, dtype=torch.int8))
            self.register_buffer(f"{name}2", torch.zeros(1, 12, 2, 1))

    @staticmethod
    def quantized(x):
        ops = torch.ops.quantized_decomposed
        scales, zeros = ops.choose_qparams_per_token_asymmetric(x, torch.int8)
        return ops.quantize_per_token(x, scales, zeros, -128, 127, torch.int8), zeros.to(torch.int8), scales.float()

    def forward(self, q, k, v, position):
        start = position[0].item()
        torch._check(start >= 0)
        caches = self.k0, self.k1, self.k2, self.v0, self.v1, self.v2
        for part, cache in zip((*self.quantized(k), *self.quantized(v)), caches, strict=True):
            torch.ops.llama.update_cache(part, cache, start)
        q, *of_q = self.quantized(q)
        settings = start, None, 0.0, True, None, *of_q, self.k1, self.k2, self.v1, self.v2
        return torch.ops.llama.custom_quantized_sdpa(q, self.k0, self.v0, *settings)


def attention_steps():
    return [(*(torch.randn(1, 3, heads, 8) for heads in (4, 2, 2)), torch.tensor([start])) for start in (0, 3, 6)]


def vulkan_weights(bits):
    config = vulkan_quantizer.get_symmetric_quantization_config(is_dynamic=False, weight_bits=bits)
    return pt2e(lambda: vulkan_quantizer.VulkanQuantizer().set_global(config))


def cases():
    rows, image = one((2, 3, 64)), one((1, 3, 5, 6))
    static = {"tolerance": STATIC_TOLERANCE}
    dynamic = {"tolerance": DYNAMIC_TOLERANCE}
    per_channel = xnnpack_pt2e(is_per_channel=True)
    yield Case("pertensor_xnnpack", MLP, one((2, 16)), "xnnpack", quantize=xnnpack_pt2e(is_per_channel=False), **static)
    yield Case("mobile_int8", Mobile, one((1, 8, 6, 6)), "xnnpack", quantize=per_channel, **static)
    for lowering in ("xnnpack", "vulkan", "portable"):
        yield Case(f"static_{lowering}", Convolutions, image, lowering, quantize=per_channel, **static)

    dynamic_int8 = xnnpack_pt2e(is_per_channel=True, is_dynamic=True)
    dynamic_int4 = xnnpack_pt2e(is_per_channel=True, is_dynamic=True, weight_qmin=-8, weight_qmax=7)
    yield Case("dynamic8_xnnpack", Linears, rows, "xnnpack", quantize=dynamic_int8, **dynamic)
    yield Case("dynamic8_portable", Linears, rows, "portable", quantize=dynamic_int8, **dynamic)
    yield Case("dynamic4_xnnpack", lambda: Linears(33), one((2, 33)), "xnnpack", quantize=dynamic_int4, **dynamic)
    yield Case("dynamicconv_xnnpack", lambda: nn.Conv2d(3, 4, 3), image, "xnnpack", quantize=dynamic_int8, **dynamic)

    groups = Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerGroup(32))
    grouped = {"quantize": torchao((groups, nn.Linear)), **dynamic}
    yield Case("groups_xnnpack", Linears, rows, "xnnpack", **grouped)
    yield Case("groups_vulkan", lambda: Linears(outputs=8), rows, "vulkan", **grouped)

    int4 = IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(32))
    int8 = IntxWeightOnlyConfig(weight_dtype=torch.int8, granularity=PerAxis(0))
    yield Case("weights4_vulkan", Tokens, ids(24, 5), "vulkan", quantize=torchao((int4, nn.Linear | nn.Embedding)))
    fusing = {"do_quant_fusion_and_const_prop": True}
    for bits, config in ((4, int4), (8, int8)):
        embedding = torchao((config, nn.Embedding))
        yield Case(f"embedding{bits}_xnnpack", Tokens, ids(24, 5), "xnnpack", quantize=embedding, backend_config=fusing)
        yield Case(f"channels{bits}_vulkan", Linears, one((3, 64)), "vulkan", quantize=vulkan_weights(bits))

    yield Case(
        "operators_portable",
        PortableOperators,
        lambda: [(torch.randn(8, 16), torch.tensor([7, 0, 3]))],
        "portable",
        backend_config=fusing,
    )
    yield Case("quantizedcache_portable", QuantizedCache, attention_steps, "portable")
    yield Case("operators_vulkan", VulkanOperators, one((1, 4, 1, 16)), "vulkan", **static)
