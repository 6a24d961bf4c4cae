"""Operators of other releases, or forms of them that no fixture has, against their meaning in torch."""

import operator
import sys

import numpy as np
import pytest

import devfw
from devfw.program import Call, Method, Program, Ref, Spec, Tree, WeightRef

torch = pytest.importorskip("torch")
F = torch.nn.functional
ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def run(device, op, x, *rest):
    """One call, whose first tensor is an input and whose others are weights."""
    weights = {str(at): arg.numpy() for at, arg in enumerate(rest) if isinstance(arg, torch.Tensor)}
    args = (Ref(0), *(WeightRef(str(at)) if str(at) in weights else arg for at, arg in enumerate(rest)))
    spec, leaf = Spec("x", x.numpy().dtype, tuple(x.shape)), Tree("leaf")
    calls = (Call(f"{op}.default", args, (1,)),)
    method = Method("forward", (spec,), (spec,), Tree("dict", (leaf,), ("x",)), leaf, calls, (Ref(1),))
    with devfw.compile(Program({"forward": method}, weights), device=device, strict=True) as model:
        return model(x)


def int8(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def padded(x):
    return F.pad(x, (0, -x.shape[-1] % 4))


def quantized(x, scale, zero):
    return (torch.round(x / scale) + zero).clamp(-128, 127).to(torch.int8)


def assert_same_integers(got, want):
    """A value on the edge of two steps may go either way."""
    assert got.dtype == want.dtype and got.shape == want.shape and len(want.unique()) > 20
    assert (got.int() - want).abs().max() <= 1 and (got != want).float().mean() < 0.02


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_with_a_clamp(device, name):
    a, b, function = torch.randn(3, 4), torch.randn(4), ARITHMETIC[name]
    after = run(device, f"et_vk.binary_{name}_with_clamp", a, b, -0.5, 0.75)
    torch.testing.assert_close(after, function(a, b).clamp(-0.5, 0.75))
    before = run(device, f"et_vk.clamp_with_binary_{name}", a, -0.5, 0.75, b)
    torch.testing.assert_close(before, function(a.clamp(-0.5, 0.75), b))


@pytest.mark.parametrize(("low", "high"), [(0, sys.float_info.max), (None, 1), (0, None)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int32])
def test_a_clamp_may_lack_a_bound(low, high, dtype):
    a, b = (torch.randn(2, 9) * 3).to(dtype)
    want = (a + b).clamp(low, high if high == 1 else None)
    torch.testing.assert_close(run("reference", "et_vk.binary_add_with_clamp", a, b, low, high), want)


def test_int4_groups_with_offsets(device):
    x, codes, parameters = torch.randn(2, 3, 64), torch.randint(0, 16, (8, 64)), torch.rand(2, 8, 2) * 0.1
    scales, offsets = parameters.repeat_interleave(32, 0).permute(2, 1, 0)
    packed = (codes[:, ::2] * 16 + codes[:, 1::2]).to(torch.uint8)
    got = run(device, "et_vk.linear_weight_int4", x, packed, 32, parameters, 2)
    torch.testing.assert_close(got, F.linear(x, (codes - 8) * scales + offsets), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("op", "outputs", "groups"),
    [("", 5, 1), ("_q8to", 5, 1), ("_q8to", 8, 2), ("_q8to_dw", 4, 4)],
)
def test_int8_convolutions(device, op, outputs, groups):
    x, weight = torch.randn(2, 4 if groups > 1 else 3, 7, 6), int8(outputs, {1: 3, 2: 2, 4: 1}[groups], 3, 2)
    scales, bias, settings = torch.rand(outputs) * 0.002 + 0.002, torch.randn(outputs), ((2, 1), (1, 0), (1, 2), groups)
    integers = quantized(x, 0.03, 5)
    want = F.conv2d((integers.float() - 5) * 0.03, weight * scales.view(-1, 1, 1, 1), bias, *settings)
    stored = weight[:, 0].permute(1, 2, 0) if op.endswith("dw") else weight.permute(0, 2, 3, 1).flatten(1)
    first = 0.03, 5, padded(stored).contiguous(), weight.sum((1, 2, 3)).int(), padded(scales)
    last = padded(bias), (3, 2), *settings
    if op:
        got = run(device, f"et_vk.conv2d_q8ta_q8csw{op}", integers, *first, 0.04, -7, *last)
        assert_same_integers(got, quantized(want, 0.04, -7))
    else:
        torch.testing.assert_close(run(device, "et_vk.conv2d_q8ta_q8csw", x, *first, *last), want, rtol=1e-4, atol=1e-4)


def test_int8_sum(device):
    """Each sum is a whole number of 37ths of a step, so none is on an edge, and every device must round it alike."""
    a, b = int8(32, 64), int8(32, 64)
    want = quantized((a.float() - 3) * 0.021 + 1.5 * (b.float() + 9) * 0.012, 0.037, 4)
    got = run(device, "et_vk.add_q8ta_q8ta_q8to", a, b, 0.021, 3, 0.012, -9, 0.037, 4, 1.5)
    assert_same_integers(got, want)
    assert torch.equal(got, want)


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("masked", [False, True])
def test_quantized_attention(device, heads_first, masked):
    shapes = (2, 4, 3), (2, 2, 9), (2, 2, 9)
    parts = [(int8(*shape, 8), int8(*shape, 1) // 8, torch.rand(*shape, 1) * 0.02) for shape in shapes]
    mask = torch.randn(3, 9) if masked else torch.ones(3, 9, dtype=torch.bool).tril(4)
    floats = [(x.float() - zeros) * scales for x, zeros, scales in parts]
    want = F.scaled_dot_product_attention(*floats, mask, scale=0.3, enable_gqa=True)
    if not heads_first:
        want, parts = want.transpose(1, 2), [[x.transpose(1, 2).contiguous() for x in part] for part in parts]
    settings = (0, mask, 0.0, False) if masked else (4, None, 0.0, True)
    args = *(part[0] for part in parts), *settings, 0.3, *(x for part in parts for x in part[1:]), heads_first
    torch.testing.assert_close(run(device, "llama.custom_quantized_sdpa", *args), want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [2, 16, 32])
def test_hadamard_transform(device, size):
    x = torch.randn(2, 3, size)
    signs = np.array([[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)])
    want = x @ torch.tensor(signs).float() / size**0.5
    torch.testing.assert_close(run(device, "llama.fast_hadamard_transform", x), want)


def test_hadamard_transform_of_another_size_is_refused():
    with pytest.raises(devfw.Unsupported, match="powers of two"):
        run("reference", "llama.fast_hadamard_transform", torch.randn(1, 28))
