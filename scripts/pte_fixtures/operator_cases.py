"""Models that between them use every operator that the exporter writes for a delegate, and most portable ones."""

import torch
import torch.nn.functional as F
from executorch.backends.vulkan import custom_ops_lib  # noqa: F401  (defines torch.ops.et_vk)
from executorch.backends.vulkan.patterns import HfRotaryEmbeddingPattern, RotaryEmbeddingPattern
from exporter import Case, one
from torch import nn
from torch.export import Dim


class Pointwise(nn.Module):
    """every pointwise XNNPACK node, and a rank-0 input"""

    def forward(self, x, y, gain):
        positive = x.abs() + 0.5
        rounded = (x * 3).floor(), (y * 3).ceil(), -x, torch.minimum(x, y), torch.maximum(x, y), x.clamp(-0.3, 0.0)
        curved = positive.sqrt(), positive.rsqrt(), positive.log(), x.exp(), x.sin(), y.cos(), x**2
        activated = F.elu(x, 0.7), F.leaky_relu(y, 0.2), F.hardtanh(x, -0.5, 0.25), x.clamp(max=0.1)
        return *rounded, *curved, *activated, x * gain, gain + gain


class Moves(nn.Module):
    """concatenation of 2 to 7 parts, slices, padding, permutes, mm and bmm"""

    def __init__(self):
        super().__init__()
        self.right = nn.Parameter(torch.randn(5, 3))

    def forward(self, x, y):
        parts = [x, y, x + y, x - y, x * y, x.sigmoid(), y.tanh()]
        joined = [torch.cat(parts[:count], dim=count % 3) for count in (2, 3, 4, 5, 7)]
        moved = x[:, 1:3, -3:], F.pad(y, (1, 2, 0, 3), value=-1.5), x.permute(2, 0, 1) + 1, x.unsqueeze(-1) * 2
        return *joined, *moved, x[0] @ self.right, x @ y.transpose(1, 2)


class Images(nn.Module):
    """grouped, dilated, depthwise, 1-D and transposed convolutions, PReLU, pools and resizes"""

    def __init__(self):
        super().__init__()
        self.grouped = nn.Conv2d(4, 6, (3, 2), (2, 1), (2, 1), (2, 1), groups=2)
        self.multiplied = nn.Conv2d(4, 8, 3, groups=4, bias=False)
        self.single = nn.Conv2d(1, 3, 3)
        self.up = nn.ConvTranspose2d(4, 6, (3, 4), (2, 3), (1, 0), groups=2)
        self.line = nn.Conv1d(4, 3, 3, 2, 1)
        self.prelu, self.norm = nn.PReLU(6), nn.BatchNorm2d(4)

    def forward(self, x):
        y = self.prelu(self.grouped(x))
        convolved = self.multiplied(x), self.single(x[:, :1]), self.up(x).relu(), self.line(x.flatten(2)), self.norm(x)
        pooled = (
            F.max_pool2d(x, (3, 2), (2, 2), (1, 0), (1, 1), ceil_mode=True),
            F.avg_pool2d(x, (3, 2), (2, 1), (1, 1), count_include_pad=False),
            y.amax(2, keepdim=True),
        )
        resized = [F.interpolate(y, (5, 11), mode="bilinear", align_corners=corners) for corners in (False, True)]
        return *convolved, *pooled, *resized, torch.cat([y, y * 2], 1), F.pad(y, (1, 0, 2, 1))[:, 1:4]


class Kernels(nn.Module):
    """portable kernels with lists, several results, dtype arguments and optional tensors"""

    def forward(self, x, index):
        first, second = x.split([2, 4], -1)
        lists = *x.unbind(0), *x.split(4, 2), torch.stack([first, second[..., :2]], 1), x[:, index], x[index, :, index]
        several = *x.topk(2), *x.max(1), *x.min(-1, keepdim=True), *torch.var_mean(x, 1), x.max(), x.min()
        summed = x.sum(), x.mean(), x.prod(1), x.var(2), (x > 0).sum(1), x.cumsum(1, dtype=torch.float32), (x > 2).any()
        made = torch.arange(6) * x, torch.full((6,), 3, dtype=torch.int32) + x.int(), torch.ones(4, 1) - x.half()
        moved = x.flip(1), x.roll(2, 2), x.repeat(1, 2, 1), x.tril(), x.diagonal(0, 1, 2), x.unfold(2, 3, 2)
        placed = x.index_select(2, index), x.masked_fill(x < 0, 2.0), x.index_put((index,), x[:2] * 2, accumulate=True)
        numbers = x % 0.7, x.div(0.3, rounding_mode="floor"), 2**x, 1 - x, x.atan2(x + 1), F.glu(x), x.log_softmax(1)
        padded = F.pad(x, (2, 1), mode="reflect"), F.pad(x, (1, 2), mode="replicate")
        return *lists, *several, *summed, *made, *moved, *placed, *numbers, *padded


class Assorted(nn.Module):
    """Vulkan operators whose arguments lose their type in the file, and group norm, pixel shuffle and nearest resize"""

    def __init__(self):
        super().__init__()
        self.norm = nn.GroupNorm(2, 4)

    def forward(self, x, index):
        whole = x.clamp(0.0, 1.0).softmax(1), x.sum(0), F.leaky_relu(x, 2.0).flip(2)
        made = torch.arange(0, 6) + x, torch.full((6,), 2.0) * x, torch.where(x > 0, x, torch.zeros_like(x))
        image = self.norm(x), F.pixel_shuffle(x, 2), F.interpolate(x, scale_factor=2.0), F.max_pool2d(x, 2)
        return *whole, *made, *image, *x.split([1, 3], 1), x.index_select(1, index), index + index, x.argmin(-1)


class Fused(nn.Module):
    """the float et_vk operators"""

    def __init__(self):
        super().__init__()
        self.pairs, self.halves = RotaryEmbeddingPattern(), HfRotaryEmbeddingPattern()
        self.gain = nn.Parameter(torch.rand(8) + 0.5)
        for name, width in {"cos": 4, "sin": 4, "wide_cos": 8, "wide_sin": 8}.items():
            self.register_buffer(name, torch.randn(3, width))

    def forward(self, q, k, mask, angles):
        vk = torch.ops.et_vk
        rotated = *self.pairs(q, k, self.cos, self.sin), *self.halves(q, k, self.wide_cos, self.wide_sin)
        attended = vk.sdpa(q, q * 2, q + 1, mask, 0.3), vk.sdpa(k, k, k)
        interleaved = vk.apply_rotary_emb_interleaved(k.flatten(2), angles)
        return *rotated, *attended, interleaved, vk.rms_norm(q, self.gain, 1e-5), vk.grid_priors(q, 8, 0.5)


class Window(nn.Module):
    """a slice that starts at a position read from a tensor, as language models take their rotary tables"""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(16, 4))

    def forward(self, x, position):
        start = position[0].item()
        torch._check(start >= 0)
        torch._check(start + x.shape[0] <= 16)
        return x * self.table.narrow(0, start, x.shape[0])


class Spectrum(nn.Module):
    """complex tensors, Fourier transforms, and random numbers that all round down to zero"""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(8))

    def forward(self, x):
        bins = torch.stft(x + torch.rand(x.shape).floor(), 8, 2, window=self.window, return_complex=True)
        return bins.abs() ** 2, torch.fft.irfft(bins * bins, dim=1), torch.view_as_real(torch.fft.rfft(x))


def cases():
    yield Case("pointwise_xnnpack", Pointwise, one((3, 5), (3, 5), ()), "xnnpack")
    for lowering in ("xnnpack", "vulkan"):
        yield Case(f"moves_{lowering}", Moves, one((2, 4, 5), (2, 4, 5)), lowering)
    for lowering in ("xnnpack", "portable"):
        yield Case(f"images_{lowering}", Images, one((2, 4, 6, 7)), lowering)
    yield Case("kernels_portable", Kernels, lambda: [(torch.randn(3, 4, 6), torch.tensor([2, 0]))], "portable")
    yield Case("spectrum_portable", Spectrum, one((2, 16)), "portable")
    yield Case("assorted_vulkan", Assorted, lambda: [(torch.randn(1, 4, 4, 6), torch.tensor([3, 1]))], "vulkan")
    yield Case("fused_vulkan", Fused, one((1, 3, 4, 8), (1, 3, 2, 8), (4, 4), (3, 16)), "vulkan")
    for lowering in ("portable", "vulkan"):
        yield Case(
            f"window_{lowering}",
            Window,
            lambda: [(torch.randn(length, 4), torch.tensor([start])) for length, start in ((3, 2), (5, 11), (1, 0))],
            lowering,
            dynamic=({0: Dim("length", min=1, max=8)}, None),
        )
