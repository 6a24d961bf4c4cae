"""Complex tensors and Fourier transforms."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fft, nn

import devfw
from devfw.ir import Graph, ops
from devfw.ir.dtypes import FLOAT32
from devfw.lowering.pairs import ON_COMPLEX
from devfw.lowering.table import TABLE

GENERATOR = torch.Generator().manual_seed(0)


def real(*shape):
    return torch.randn(shape, generator=GENERATOR)


def complex_(*shape):
    return torch.complex(real(*shape), real(*shape))


def assert_near(actual, expected, tolerance=3e-6):
    """Relative to the largest element, as the error of a transform is."""
    if isinstance(expected, tuple | list):
        for got, wanted in zip(actual, expected, strict=True):
            assert_near(got, wanted, tolerance)
    else:
        largest = float(expected.to(torch.complex128).abs().nan_to_num(0, 0).max()) if expected.numel() else 0
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * largest, equal_nan=True)


def compiled(function, *examples, device="reference", **options):
    return devfw.compile(function, examples, device=device, strict=True, **options)


def written(z, x):
    y = z.clone()
    y[1:3, ::2] = z[:2, :3] * 2
    y[0] = 1 - 2j
    y.real.mul_(x)
    y.imag[2] = 7
    return y.add_(x)


def written_through_views(z, x):
    y, w = x.clone(), z.t().clone()
    torch.view_as_complex(y.view(4, 3, 2))[1:].mul_(1j)
    w.imag.zero_()
    w.conj()[1] += z[:, 0]
    return y, w


def zeroed(z):
    return z * torch.tensor([0, 1, 1, 0, 1, 1], device=z.device)


# Each takes a complex and a real tensor of the shape (4, 6).
CASES = {
    "parts": lambda z, x: (z.real, z.imag, z.conj().imag, z.conj() + 0, z.conj_physical(), x.conj()),
    "views": lambda z, x: (torch.view_as_real(z * 2), torch.view_as_complex(x.view(4, 3, 2))),
    "making": lambda z, x: (torch.complex(x, x[0]), torch.polar(x.abs(), x * 3), x * 1j, x.long() + 2j),
    "factories": lambda z, x: (z.new_ones(2), torch.full((2,), 1j), torch.eye(2, dtype=z.dtype), torch.ones_like(z)),
    "casts": lambda z, x: (
        x.to(z.dtype),
        zeroed(z * x.sign()).bool(),
        x.type_as(z),
        torch.zeros_like(z, dtype=x.dtype),
    ),
    "sums": lambda z, x: (z + x, x - z, 1j - z, -z, torch.add(z, z[0], alpha=2j), z.sum(1), z.mean(), z.cumsum(0)),
    "products": lambda z, x: (z * z[0], x * z, z * 2.5, z * (1 - 2j), z**2),
    "quotients": lambda z, x: (z / z[0], x / z, z / x, z / 3, (z * 1e30) / (z[1] * 1e30), z.reciprocal()),
    "polar form": lambda z, x: (z.abs(), (z * 1e30).abs(), z.angle(), zeroed(z).sgn(), torch.linalg.norm(z, dim=1)),
    "functions": lambda z, x: (z.exp(), z.log(), zeroed(z).sqrt(), z.rsqrt(), z.sin(), z.cos(), z.sinh(), z.cosh()),
    "powers": lambda z, x: (zeroed(z) ** 0.3, z ** z[0], 2**z, zeroed(z) ** 0, z**-1),
    "tests": lambda z, x: (z == z[0], zeroed(z) != 0, (z / zeroed(x)).isinf(), (zeroed(z) / zeroed(x)).isnan()),
    "moves": lambda z, x: (z.t().flatten()[3::2], z.flip(0).roll(1, 1), z[None].expand(2, 4, 6), *z.chunk(2), z.mH + 0),
    "joins": lambda z, x: (torch.cat([z, x]), torch.stack([z, z], -1), F.pad(z, (1, 2), value=3), z.repeat(2, 1)),
    "indexing": lambda z, x: (z[[0, 3], 1:], z.gather(1, x.argsort()), z.where(x > 0, x), z.masked_fill(x > 0, 2)),
    "writes": written,
    "writes through views": written_through_views,
    "rotary": lambda z, x: torch.view_as_real(torch.view_as_complex(x.reshape(4, 3, 2)) * z[:, :3]).flatten(1),
    "matrices": lambda z, x: (z @ z.mH, torch.einsum("ab,cb->ca", z, z[:2]), torch.vdot(z[0], z[1]), z @ z[0]),
    "layers": lambda z, x: (F.linear(z, z[:3], z[3, :3]), F.conv1d(z, z[:, :3].t()[..., None], z[0, :3], stride=2)),
    "fft": lambda z, x: (fft.fft(z), fft.ifft(z, 9, 0, "ortho"), fft.fft(x, 5), fft.ifft(x, norm="forward") + 0),
    "rfft": lambda z, x: (fft.rfft(x), fft.rfft(x.long(), 7, 0), fft.irfft(z), fft.irfft(z, 5, 0), fft.irfft(z, 15)),
    "hfft": lambda z, x: (fft.hfft(z), fft.ihfft(x) + 0, fft.hfft2(z), fft.rfft(x[:, :1]), fft.irfft(z[:, :1], 1)),
    "fftn": lambda z, x: (fft.fft2(z), fft.ifftn(z, (3, 8)), fft.rfft2(x, norm="ortho"), fft.irfftn(z), fft.fftn(x)),
    "helpers": lambda z, x: (fft.fftshift(z), fft.ifftshift(x, 1), fft.fftfreq(5), fft.rfftfreq(6, 0.1)),
    "windows": lambda z, x: (
        *(torch.hann_window(8), torch.hann_window(1), torch.hamming_window(7, False), torch.blackman_window(6)),
        *(torch.bartlett_window(5), torch.kaiser_window(9, False, 5.0), torch.hamming_window(4, True, 0.6, 0.4)),
    ),
    "stft": lambda z, x: (
        torch.stft(x.view(2, 12), 8, 3, window=x[0, :4].repeat(2), return_complex=True),
        torch.stft(x.flatten(), 9, 2, 6, x[1], False, normalized=True, onesided=False, return_complex=True),
        torch.stft(z.flatten(), 6, 6, window=z[0], pad_mode="constant"),
        torch.stft(x.flatten(), 8, 2, 6, x[1], False, return_complex=True, align_to_window=True),
    ),
    "istft": lambda z, x: (
        torch.istft(z, 6, 2, window=torch.hann_window(6, device=z.device)),
        torch.istft(z[None], 6, 4, 5, x[0, 1:].abs() + 1, normalized=True, length=14),
        torch.istft(z, 4, 4, window=x.new_ones(4), center=False, onesided=False, return_complex=True),
    ),
}
Z, X = complex_(4, 6), real(4, 6)


@functools.cache
def program_of(name):
    return devfw.export(CASES[name], (Z, X))


def quick_or_slow(values, quick):
    return [pytest.param(value, marks=() if value in quick else pytest.mark.slow) for value in values]


@pytest.mark.parametrize(
    "name", quick_or_slow(CASES, {"parts", "sums", "quotients", "writes", "fftn", "stft", "istft"})
)
def test_matches_eager(name, device):
    with devfw.compile(program_of(name), device=device, strict=True) as model:
        assert_near(model(Z, X), CASES[name](Z, X))


def test_every_op_on_complex_numbers_is_in_the_table():
    assert ON_COMPLEX.keys() <= TABLE.keys()


# One matrix, a prime's matrix, two odd steps, two even, three, a large prime, and one among the factors.
@pytest.mark.parametrize("length", quick_or_slow([400, 509, 945, 1024, 30_030, 1031, 2 * 521], {1031}))
def test_any_length_is_accurate(length, device):
    def function(z, x):
        return fft.ifft(z), fft.rfft(x), fft.irfft(z, x.shape[-1]), fft.fft(x)

    z, x = complex_(2, length), real(2, length)
    results = compiled(function, z, x, device=device)(z, x)
    exact = function(z.to(torch.complex128), x.double())
    assert_near(results, [wanted.to(got.dtype) for got, wanted in zip(results, exact, strict=True)])
    assert not results[1].imag[:, [0, 0 if length % 2 else -1]].any()


def test_a_long_axis_before_wide_ones(device):
    def function(z):
        return fft.ifft(z, dim=1), fft.irfft2(z, dim=(1, 3))

    z = complex_(2, 135, 3, 11)
    assert_near(compiled(function, z, device=device)(z), function(z))


@pytest.mark.parametrize("length", [2**20, 10**6, 100_003])
def test_the_work_is_near_n_log_n(length):
    bins = TABLE["aten._fft_r2c.default"](x := ops.placeholder((length,), FLOAT32), [0], 0, True)
    products = [node for node in Graph([x], [bins.real, bins.imag]).nodes if node.op == "matmul"]
    assert 0 < sum(node.size * node.inputs[0].shape[-1] for node in products) < 250 * length * np.log2(length)


def test_an_empty_batch_has_an_empty_transform():
    assert compiled(lambda z: fft.fft(z), Z[:0])(Z[:0]).shape == (0, 6)


def test_double_precision():
    z = complex_(600).to(torch.complex128)
    assert_near(compiled(lambda z: fft.fft(z * Z[0, 0]), z)(z), fft.fft(z * Z[0, 0]), 1e-14)


@pytest.mark.parametrize("shape", [(3, 400), (3, 1024), (1, 1, 1024), (1024,)], ids=str)
def test_half_precision_leaves_a_transform_alone(shape):
    x = real(*shape)
    assert_near(compiled(lambda x: fft.rfft(x), x, precision="fp16")(x), fft.rfft(x))
    assert_near(compiled(lambda x: fft.rfft(x), x, precision="fp16")(x * 1e5), fft.rfft(x * 1e5))


class Vocoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(20))
        self.gains = nn.Parameter(complex_(11, 1), requires_grad=False)

    def forward(self, audio):
        bins = torch.stft(audio, 20, 5, window=self.window, return_complex=True) * self.gains
        return bins, torch.istft(bins.abs() * torch.exp(1j * bins.angle()), 20, 5, window=self.window)


def test_the_number_of_frames_varies_without_new_plans():
    module = Vocoder()
    model = compiled(module, real(2, 400), device="cpu", dynamic_shapes=({1: torch.export.Dim.DYNAMIC},))
    plans = []
    for length in (603, 711, 820, 777, 901):
        assert_near(model(audio := real(2, length)), module(audio))
        plans.append(model.explain().partition("made:")[2])
    assert plans[1] == plans[-1]


@pytest.mark.slow
def test_a_file_runs_without_torch(tmp_path, python):
    module, audio = Vocoder(), real(2, 100)
    devfw.export(module, (audio,)).save(path := tmp_path / "vocoder.dfw")
    np.savez(arrays := tmp_path / "arrays.npz", audio, *module(audio))
    python(f"""
        import sys, numpy as np, devfw
        audio, *expected = np.load({str(arrays)!r}).values()
        results = devfw.load({str(path)!r}, device="reference", strict=True, trusted=False)(audio)
        assert all(np.allclose(got, wanted, atol=1e-4) for got, wanted in zip(results, expected, strict=True))
        assert "torch" not in sys.modules
    """)


def test_complex_tensors_stay_on_the_device_and_cross_stages(device):
    def function(z):
        y = z * 2
        return torch.cond(z.real.sum() > 0, lambda y: y * 1j, lambda y: y + 1, (y,)), y[y.real > 0], z

    model = compiled(function, Z, device=device)
    first, *_ = model.on_device(Z)
    assert (first.shape, first.dtype) == ((4, 6), np.complex64)
    assert_near([torch.as_tensor(y) for y in model(first)], function(function(Z)[0]))


@pytest.mark.slow
def test_torch_compile():
    module, audio = Vocoder(), real(2, 100)
    fast = torch.compile(module, backend="devfw", fullgraph=True, options={"device": "reference", "strict": True})
    assert_near(fast(audio), module(audio))


@pytest.mark.slow
def test_complex_tensors_stay_on_a_torch_device(vulkan, python):
    """In a process of its own, since torch has one slot for a device."""
    python(f"""
        import warnings, torch, devfw
        from torch.utils._pytree import tree_map
        from tests.pytorch.test_complex import CASES, X, Z, assert_near

        def gradient(z, x):
            x = x.clone().requires_grad_()
            torch.stft(x.view(2, 12), 8, 3, window=x[0, :4].repeat(2), return_complex=True).abs().sum().backward()
            return x.grad

        def large(z, x):
            return torch.ones(300, 500, dtype=z.dtype).to(z.device)[3] + z.new_zeros(300, 500)

        device = devfw.torch_device({vulkan!r})
        warnings.simplefilter("error", devfw.FallbackWarning)
        for function in (*CASES.values(), gradient, large):
            assert_near(tree_map(torch.Tensor.cpu, function(Z.to(device), X.to(device))), function(Z, X))
    """)


def test_windows_that_leave_a_gap_are_refused():
    with pytest.raises(devfw.Error, match="gap"):
        compiled(lambda z: torch.istft(z, 6, 6, window=torch.hann_window(6)), Z)
