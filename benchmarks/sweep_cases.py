"""The cases of the sweep. Each takes the factor by which its job grows, and gives a function with its arguments."""

import torch
from torch import nn, randint, randn
from torch.nn import functional as F


def distinct(*shape: int) -> torch.Tensor:
    """No two values along the last axis are equal, so there is one right order."""
    return (
        torch.randperm(shape[-1]).float().expand(shape).clone()
        if len(shape) == 1
        else torch.rand(shape).argsort().float()
    )


def spectra(rows: int, length: int) -> torch.Tensor:
    """Of real signals. What cuFFT makes of any other is undefined."""
    return torch.view_as_real(torch.fft.rfft(randn(rows, length)))


def sequence(layer: nn.RNNBase, steps: int, batch: int) -> tuple:
    return layer, randn(steps, batch, layer.input_size)


MAPS = {
    "add": lambda n: (torch.add, randn(n * 2048, 1024), randn(n * 2048, 1024)),
    "gelu, odd": lambda n: (F.gelu, randn(n * 2047 + n % 2 - 1, 1021)),
    "compare, odd": lambda n: (torch.gt, randn(n * 2_000_000 + 1), randn(n * 2_000_000 + 1)),
    "add, broadcast to 3": lambda n: (torch.add, randn(n * 500_000, 3), randn(3)),
    "sin and pow": lambda n: (lambda x, y: x.sin().abs() ** y.abs(), randn(n * 1_000_000), randn(n * 1_000_000)),
    "int64 remainder": lambda n: (torch.remainder, randint(2**40, (n * 1_000_000,)), randint(1, 999, (n * 1_000_000,))),
    "transpose": lambda n: (lambda x: x.T.contiguous(), randn(n * 1024, 2048)),
    "cat, last axis": lambda n: (lambda *parts: torch.cat(parts, 1), *(randn(n * 200_000, size) for size in (3, 1, 5))),
    "reflection pad": lambda n: (lambda x: F.pad(x, (3, 3, 3, 3), "reflect"), randn(n, 32, 250, 250)),
    "pixel shuffle": lambda n: (nn.PixelShuffle(2), randn(n, 64, 180, 180)),
}
REDUCTIONS = {
    "sum of all, odd": lambda n: (torch.sum, torch.rand(n * 3_000_000 + 17)),
    "sum, rows of 3": lambda n: (lambda x: x.sum(1), randn(n * 1_000_000, 3)),
    "sum, 16 columns": lambda n: (lambda x: x.sum(0), torch.rand(n * 200_003, 16)),
    "sum, 1000 columns": lambda n: (lambda x: x.sum(0), randn(n * 3000, 1000)),
    "variance of channels": lambda n: (lambda x: x.var((0, 2, 3)), randn(n * 16, 64, 56, 56)),
    "argmax of all": lambda n: (torch.argmax, randn(n * 3_000_000 + 17)),
    "argmax of channels": lambda n: (lambda x: x.argmax(1), randn(n, 21, 400, 400)),
    "any": lambda n: (torch.any, torch.rand(n * 4_000_000) > 1),
    "softmax, vocabulary": lambda n: (nn.Softmax(-1), randn(n * 32, 50_257)),
    "softmax, channels": lambda n: (nn.Softmax(1), randn(n, 21, 400, 400)),
    "softmax, rows of 5": lambda n: (nn.Softmax(-1), randn(n * 400_000, 5)),
    "cross entropy": lambda n: (F.cross_entropy, randn(n * 64, 32_000), randint(32_000, (n * 64,))),
    "layer norm, odd": lambda n: (nn.LayerNorm(771), randn(n * 3000, 771)),
    "group norm": lambda n: (nn.GroupNorm(32, 128), randn(n, 128, 128, 128)),
}
ORDERS = {
    "cumsum, one row": lambda n: (lambda x: x.cumsum(0), torch.rand(n * 2_000_000 + 3)),
    "cumsum, rows": lambda n: (lambda x: x.cumsum(1), torch.rand(n * 2000, 1000)),
    "cumsum, columns": lambda n: (lambda x: x.cumsum(0), torch.rand(500, n * 4000)),
    "cummax": lambda n: (lambda x: x.cummax(1), randn(n * 256, 4096)),
    "logcumsumexp": lambda n: (lambda x: x.logcumsumexp(1), randn(n * 256, 2000)),
    "sort, one row": lambda n: (torch.sort, distinct(n * 500_000)),
    "sort, int64": lambda n: (torch.sort, distinct(n * 500_000).long()),
    "sort, vocabulary": lambda n: (torch.sort, distinct(n * 8, 50_257)),
    "sort, rows of 20": lambda n: (torch.sort, distinct(n * 20_000, 20)),
    "top 5, one row": lambda n: (lambda x: x.topk(5), distinct(n * 1_000_000)),
    "top 50, vocabulary": lambda n: (lambda x: x.topk(50), distinct(n * 8, 50_257)),
    "top 8 of 64": lambda n: (lambda x: x.topk(8), distinct(n * 8192, 64)),
    "top 1000": lambda n: (lambda x: x.topk(1000), distinct(n * 200_000)),
    "least 16, rows": lambda n: (lambda x: x.topk(16, largest=False), distinct(n * 512, 2048)),
    "median": lambda n: (lambda x: x.median(1), distinct(n * 64, 10_001)),
    "searchsorted": lambda n: (torch.searchsorted, randn(100_000).sort().values, randn(n * 200_000)),
    "unique": lambda n: (lambda x: x.unique(return_counts=True), randint(50_000, (n * 300_000,))),
    "nonzero": lambda n: (torch.nonzero, torch.rand(n * 1000, 1000) < 0.1),
}
INDICES = {
    "embedding": lambda n: (nn.Embedding(30_000, 256), randint(30_000, (n * 8192,))),
    "embedding bag": lambda n: (nn.EmbeddingBag(100_000, 64), randint(100_000, (n * 1024, 40))),
    "gather": lambda n: (lambda x, at: x.gather(1, at), randn(n * 1000, 1000), randint(1000, (n * 1000, 1000))),
    "masked select": lambda n: (lambda x: x[x > 1], randn(n * 1_000_000)),
    "index_add, rows of 16": lambda n: (
        lambda x, at, rows: x.index_add(0, at, rows),
        *(randn(50_000, 16), randint(50_000, (n * 100_000,)), randn(n * 100_000, 16)),
    ),
    "scatter_add, 10 bins": lambda n: (
        lambda x, at, values: x.scatter_add(0, at, values),
        *(randn(10), randint(10, (n * 500_000,)), torch.rand(n * 500_000)),
    ),
    "scatter, maximum": lambda n: (
        lambda x, at, values: x.scatter_reduce(0, at, values, "amax"),
        *(randn(10_000, 8), randint(10_000, (n * 100_000, 8)), randn(n * 100_000, 8)),
    ),
    "index_put": lambda n: (
        lambda x, at, values: x.index_put((at,), values),
        *(randn(n * 1_000_000), torch.randperm(n * 1_000_000)[::2].clone(), randn(n * 500_000)),
    ),
    "bincount": lambda n: (torch.bincount, randint(256, (n * 1_000_000,))),
}
WINDOWS = {
    "max pool": lambda n: (nn.MaxPool2d(3, 2, 1), randn(n * 2, 64, 112, 112)),
    "average pool, 3 channels": lambda n: (nn.AvgPool2d(8), randn(n * 2, 3, 512, 512)),
    "adaptive pool": lambda n: (nn.AdaptiveAvgPool2d(6), randn(n, 512, 65, 65)),
    "bilinear resize": lambda n: (nn.Upsample((333, 333), mode="bilinear"), randn(n, 21, 65, 65)),
    "antialiased resize": lambda n: (
        lambda x: F.interpolate(x, (224, 224), mode="bicubic", antialias=True),
        randn(n, 3, 720, 1280),
    ),
    "grid_sample": lambda n: (
        lambda x, grid: F.grid_sample(x, grid, align_corners=False),
        *(randn(n, 32, 128, 128), torch.rand(n, 128, 128, 2) * 2 - 1),
    ),
    "fold": lambda n: (nn.Fold(64, 3, padding=1), randn(n, 32 * 9, 64 * 64)),
    "depthwise 31 taps": lambda n: (nn.Conv1d(256, 256, 31, padding=15, groups=256), randn(n, 256, 1500)),
    "conv, 1 channel out": lambda n: (nn.Conv2d(32, 1, 3, padding=1), randn(n, 32, 256, 256)),
    "conv, groups of 4": lambda n: (nn.Conv2d(128, 128, 3, padding=1, groups=32), randn(n * 2, 128, 56, 56)),
    "conv3d": lambda n: (nn.Conv3d(16, 16, 3, padding=1), randn(n, 16, 16, 40, 40)),
    "transposed conv": lambda n: (nn.ConvTranspose2d(64, 32, 4, 2, 1), randn(n, 64, 64, 64)),
}
PRODUCTS = {
    "matmul, odd": lambda n: (torch.matmul, randn(n * 333, 1001), randn(1001, 777)),
    "matmul, deep": lambda n: (torch.matmul, randn(16, n * 50_000), randn(n * 50_000, 16)),
    "matmul, 4 by 4 batches": lambda n: (torch.matmul, randn(n * 50_000, 4, 4), randn(n * 50_000, 4, 4)),
    "matmul, depth 3": lambda n: (torch.matmul, randn(n * 500_000, 3), randn(3, 3)),
    "attention, odd": lambda n: (F.scaled_dot_product_attention, *(randn(n, 6, 577, 40) for _ in range(3))),
    "cdist": lambda n: (torch.cdist, randn(n * 300, 128), randn(1000, 128)),
    "rfft": lambda n: (lambda x: torch.view_as_real(torch.fft.rfft(x)), randn(n * 500, 1024)),
    "rfft, one row": lambda n: (lambda x: torch.view_as_real(torch.fft.rfft(x)), randn(n * 48_000)),
    "irfft": lambda n: (lambda x: torch.fft.irfft(torch.view_as_complex(x)), spectra(n * 500, 1024)),
    "fft2": lambda n: (
        lambda x: torch.view_as_real(torch.fft.fft2(torch.view_as_complex(x))),
        randn(n * 4, 256, 256, 2),
    ),
    "LSTM, 2 x 512": lambda n: sequence(nn.LSTM(512, 512, 2), n * 20, 1),
    "GRU, both ways, batch 16": lambda n: sequence(nn.GRU(128, 128, bidirectional=True), n * 20, 16),
}
CASES = MAPS | REDUCTIONS | ORDERS | INDICES | WINDOWS | PRODUCTS
