"""The table of op cases: for each name, a function and its inputs. Eager PyTorch gives the right result.

Sizes are odd, so that kernels meet partial tiles and vectors.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

T = torch.tensor
CASES = {}
_generator = torch.Generator().manual_seed(0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=_generator).to(dtype)


def integers(low, high, *shape, dtype=torch.int64):
    return torch.randint(low, high, shape, generator=_generator).to(dtype)


def case(name, function, *inputs):
    assert name not in CASES
    CASES[name] = function, inputs


def each(*functions):
    return lambda *inputs: [function(*inputs) for function in functions]


def seeded(module):
    for parameter in module.parameters():
        parameter.data = normal(*parameter.shape) / 2
    return module.eval()


SPECIAL = T([0.0, -0.0, 1e-20, 0.3, -0.5, 1, -1, 1.5, 2.5, -7.25, 30, -89, 1e10, math.inf, -math.inf, math.nan])
IMAGE, VOLUME, SIGNAL = normal(2, 3, 7, 9), normal(1, 2, 5, 4, 7), normal(2, 4, 11)
MATRIX, TIES = normal(5, 7), integers(0, 4, 5, 7).float()

# Pointwise.
case("exponentials", each(torch.exp, torch.expm1, torch.log, torch.log1p, torch.log2, torch.log10), SPECIAL)
case("roots", each(torch.sqrt, torch.rsqrt, torch.reciprocal, lambda x: x**-2, lambda x: x**1.5), SPECIAL)
case("circular", each(torch.sin, torch.cos, torch.tan, torch.asin, torch.acos, torch.atan), SPECIAL[SPECIAL != 1e10])
case("hyperbolic", each(torch.tanh, torch.asinh, torch.acosh, torch.atanh), SPECIAL)
case("sinh_and_cosh", each(torch.sinh, torch.cosh), SPECIAL[SPECIAL != -89])
case("rounding", each(torch.floor, torch.ceil, torch.round, torch.trunc, torch.frac, torch.sign), SPECIAL)
case("classes_of_floats", each(torch.isnan, torch.isinf, torch.isfinite, torch.nan_to_num), SPECIAL)
case("whole_logarithms", lambda x, y: (x.log2().floor(), y.log10().floor()), 2.0 ** torch.arange(30), T([1e3, 1e5]))
case("error_functions", each(torch.erf, torch.erfc, torch.erfinv, torch.special.ndtri), SPECIAL)
case("gamma_functions", each(torch.lgamma, torch.digamma), SPECIAL)
case("polygamma", lambda x: [torch.polygamma(n, x) for n in range(4)], T([-7.25, -0.4, 0, 0.01, 1, 2.5, 30]))
case("embedding_renorm", lambda w, i: torch.embedding_renorm_(w + 0, i, 2.0, 1.5), MATRIX, T([[0, 3], [3, -1]]))
case("bessel_functions", each(torch.special.i0e, torch.special.i1e), SPECIAL)
case("smooth_activations", each(F.gelu, F.silu, F.mish, F.softplus, F.elu, F.logsigmoid, torch.sigmoid), MATRIX * 9)
case("piecewise_activations", each(F.relu, F.relu6, F.leaky_relu, F.hardswish, F.hardsigmoid), SPECIAL[:13])
case("prelu_and_glu", lambda x, w: (F.prelu(x, w), F.glu(x, 1)), SIGNAL, normal(4))
case("broadcast_arithmetic", lambda a, b, c: (a + b) * c - a.sub(c, alpha=2) / 3, IMAGE, normal(3, 1, 1), normal(9))
case("extremes_keep_nan", each(torch.maximum, torch.minimum, torch.fmax, torch.clamp), SPECIAL, SPECIAL[:, None])
case("comparisons", each(torch.eq, torch.ne, torch.lt, torch.ge, torch.logical_xor), SPECIAL, SPECIAL[:, None])
case("atan2", torch.atan2, SPECIAL, SPECIAL[:, None])
_DIVISIONS = each(torch.div, torch.floor_divide, torch.remainder, torch.fmod)
case("float_division", _DIVISIONS, T([-7.5, -1, 0, 1, 6]), T([[2.0], [-0.25], [0]]))
case("integer_division", _DIVISIONS, T([-7, -1, 0, 1, 6]), T([[2], [-3]]))
case("bits", lambda a, b: ((a & b) | ~a ^ 5, a << b, a >> b), integers(-99, 99, 9), integers(0, 9, 9))
case("where_and_masked_fill", lambda x, m: (torch.where(m, x, 2), x.masked_fill(m, -math.inf)), MATRIX, TIES[0] > 1)

# Types.
_BYTES, _HALVES = integers(0, 256, 7, dtype=torch.uint8), normal(7, dtype=torch.float16)
case("bytes_wrap", lambda a, b: (a + a, a * 3, -a, a + b, a.sum(), a / 2), _BYTES, _BYTES.to(torch.int8))
case("scalars_promote_by_category", lambda h, i, s: (h * s, i * s, i + 1.5, i > 2.5), _HALVES, _BYTES, T(3.0))
case("halves_meet", lambda a, b: (a + b, a * 1e-3, b.sigmoid()), _HALVES, _HALVES.bfloat16())
case("bool_arithmetic", lambda a, b: (a + b, a * b, a < b, a.sum(), a.cumsum(0)), TIES[0] > 1, TIES[1] > 1)
case("casts", lambda x: [x.to(t) for t in (torch.int16, torch.int64, torch.bool, torch.bfloat16)], MATRIX * 50)

# Views, joins and padding.
case("views", lambda x: x.permute(3, 1, 0, 2)[1::2, :, -1].reshape(2, -1).flip(1).t() + 1, IMAGE)
case("rank_8", lambda x: (x.permute(7, 5, 3, 1, 0, 2, 4, 6) * x).sum((1, 6)), normal(*[2] * 8))
case("rank_0", each(torch.sum, torch.argmax, lambda x: x.softmax(0), lambda x: x.sort(), lambda x: x.t()), T(2.5))
case("splits", lambda x: [*x.split(4, 3), *x.chunk(2, 1), *x.unbind(0)], IMAGE)
case("repeats", lambda x: (x.repeat(2, 1, 3), x.repeat_interleave(2, 0), x.roll((1, -2), (0, 1))), MATRIX)
case("diagonals", lambda x: (x.diagonal(1), x.tril(-1), x.triu(2), x[0].diag_embed()), MATRIX)
case("windows", lambda x: (x.unfold(1, 3, 2), x[1:].t().as_strided((2, 3), (1, 2))), MATRIX)
case("pixel_shuffles", lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2)), normal(1, 4, 2, 6))
case("joins", lambda a, b: (torch.cat([a, b, a], 1), torch.stack([a, a * 2], -1)), MATRIX, integers(0, 9, 5, 2))
case("constant_padding", lambda x: F.pad(x, (2, -1, 0, 3), value=-1.5), IMAGE)
for _mode in ("reflect", "replicate", "circular"):
    case(f"{_mode}_padding", lambda x, mode=_mode: F.pad(x, (2, 3, -1, 4), mode), IMAGE)
case("large_eye", lambda x: torch.eye(300)[:5, :7] * x, MATRIX)
case("checks_of_data", lambda x: ((x > -9)._is_all_true(), (x > 0)._is_all_true(), (x > 0)._is_any_true()), MATRIX)
case("factories", lambda x: (x + torch.arange(1, 15, 2), torch.eye(2, 3), torch.linspace(0, 1, 7) * x), MATRIX)

# Indexing and scattering.
_ROWS, _COLUMNS = T([4, -1, 0, 2]), integers(0, 7, 4, 9)
case("embedding", F.embedding, integers(0, 5, 2, 3, dtype=torch.int32), MATRIX)
case("advanced_indexing", lambda x, i, j: (x[:, :, i], x[:, j, i], x[j, :, i], x.take(i)), IMAGE, _ROWS, T([[-2], [1]]))
case("gather_and_one_hot", lambda x, i: (x.gather(1, i), F.one_hot(i, 7)), MATRIX, _COLUMNS)
case("scatter", lambda x, i, y: (x.scatter(1, i, y), x.scatter_add(1, i, y)), MATRIX, _COLUMNS, normal(5, 9))
case(
    "scatter_reduce",
    lambda x, i, y: [x.scatter_reduce(1, i, y, kind, include_self=False) for kind in ("mean", "prod", "amax")],
    *(MATRIX, _COLUMNS, normal(4, 9)),
)
case(
    "index_put", lambda x, i, y: (x.index_put((i[1:],), y), x.index_put((i, i), y[:4], True)), MATRIX, _ROWS, normal(7)
)
case("index_copy", lambda x, i, y: (x.index_copy(1, i, y), x.index_add(1, i, y)), MATRIX, T([6, 1]), normal(5, 2))
case("writes_by_mask", lambda x, m: (x.masked_scatter(m, x * 2), x.index_put((m,), T(7.0))), MATRIX, TIES > 1)
case("embedding_bag", lambda i, w, o: F.embedding_bag(i, w, o, padding_idx=1), T([1, 0, 4, 4, 2]), MATRIX, T([0, 2, 2]))
case(
    "bags_of_one_size",
    each(*(lambda i, w, mode=mode: F.embedding_bag(i, w, mode=mode) for mode in ("sum", "mean", "max"))),
    T([[1, 0, 4], [4, 4, 2]]),
    MATRIX,
)


def _assign_slices(x):
    y = x.clone()
    y[1:4, ::2] = x[:3, :4]
    y[0] += 1
    y.diagonal().zero_()
    return y


case("assignment_through_views", _assign_slices, MATRIX)

# Rows.
case("sums", lambda x: (x.sum(), x.mean((0, 2)), x.prod(1, keepdim=True), x.logsumexp(-1)), IMAGE)
case("long_rows", lambda x: (x.mean(1), x.amax(), x.argmin(1), x.softmax(1), (x > 0).cumsum(1)), normal(3, 5001))
case("extremes_with_ties", lambda x: (*x.max(0), *x.min(1), x.argmax(), (x > 2).any(0), x.all(1)), TIES)
case("spreads", lambda x: (x.var(0), x.std((0, 1), correction=0), x.norm(dim=1), x.norm(3)), MATRIX + 100)
case("scans", lambda x: (x.cumsum(0), x.cumprod(1), *x.cummax(1)), TIES)
case("stable_sort", lambda x: (*x.sort(dim=0, stable=True), *x.sort(stable=True, descending=True)), TIES)
case("nan_sorts_last", lambda x: (x.sort().values, x.max(), x.argmax(), x.median(), x.nanmedian()), SPECIAL)
case("top_k", lambda x: (*x.topk(3), *x.topk(1, 0), *x.kthvalue(2), *x.median(1)), normal(3, 301))
case("search", lambda e, x: (torch.bucketize(x, e), torch.searchsorted(e, x, right=True)), T([0.0, 1, 1, 3]), TIES)
case("softmax", lambda x: (x.softmax(1), x.log_softmax(-1)), IMAGE * 20)
case("layer_norm", lambda x, w: (F.layer_norm(x, (7, 9), w, w), F.rms_norm(x, (9,), w[0])), IMAGE, normal(7, 9))
case("group_norm", lambda x, w: (F.group_norm(x, 2, w, w), F.instance_norm(x, weight=w)), SIGNAL, normal(4))
case("batch_norm", lambda x, w: F.batch_norm(x, w, w.abs(), w, w), IMAGE, normal(3))
case("distances", lambda a, b: (torch.cdist(a, b), F.pdist(a, 1), F.cosine_similarity(a, b)), MATRIX, TIES)

# Products.
case("linear", seeded(nn.Sequential(nn.Linear(11, 37), nn.GELU(), nn.Linear(37, 3))), SIGNAL)
case("matmul", lambda a, b: (a @ b, a @ b[0, :, 0], a[0, 0, 0] @ b), IMAGE, normal(3, 9, 5))
case("matmul_of_many_tiles", lambda a, b: a @ b.t(), normal(67, 131) / 4, normal(70, 131) / 4)
case("addmm", lambda c, a: torch.addmm(c, a, a.t(), beta=0.5, alpha=2), normal(5), MATRIX)
case("half_matmul", F.linear, *(normal(*shape, dtype=torch.float16) for shape in [(19, 40), (33, 40), (33,)]))
case("byte_matmul", torch._int_mm, *(integers(-128, 128, *shape, dtype=torch.int8) for shape in [(17, 40), (40, 8)]))
case("integer_matmul", torch.mm, integers(-9, 9, 3, 5), integers(-9, 9, 5, 4))
case("einsum", lambda a, b: torch.einsum("bchw,bcwk->hkc", a, b), IMAGE, normal(2, 3, 9, 2))
_QKV = normal(2, 4, 5, 8), normal(2, 2, 37, 8), normal(2, 2, 37, 6)
_attend = F.scaled_dot_product_attention
case("causal_grouped_attention", lambda *qkv: _attend(*qkv, is_causal=True, enable_gqa=True), *_QKV)
case("masked_attention", lambda *args: _attend(*args, scale=0.2, enable_gqa=True), *_QKV, normal(2, 1, 1, 37) > 0)
case("attention_of_rank_3", lambda q, bias: _attend(q, q, q, bias), SIGNAL, normal(4, 4))
case("transformer_layer", seeded(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)), normal(2, 5, 8))
case("lstm", seeded(nn.LSTM(11, 5, bidirectional=True, batch_first=True)), SIGNAL[:, :3])
case("gru", seeded(nn.GRU(11, 3, 2, bias=False)), SIGNAL)

# Images.
case("conv1d", seeded(nn.Conv1d(4, 6, 4, stride=3, padding=2, groups=2)), SIGNAL)
case("conv2d", seeded(nn.Conv2d(3, 5, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2))), IMAGE)
case("conv2d_of_many_channels", seeded(nn.Conv2d(17, 19, 3, padding="same")), normal(1, 17, 9, 10) / 8)
case("pointwise_conv", seeded(nn.Conv2d(3, 5, 1, stride=2)), IMAGE[0])
case("depthwise_conv", seeded(nn.Sequential(nn.Conv2d(3, 3, 3, 2, 1, groups=3), nn.Conv2d(3, 6, 2, groups=3))), IMAGE)
case("conv3d", seeded(nn.Conv3d(2, 3, (2, 3, 3), padding=1)), VOLUME)
case("transposed_conv1d", seeded(nn.ConvTranspose1d(4, 6, 3, 4, 1, 2, groups=2, dilation=2)), SIGNAL)
case("transposed_conv2d", seeded(nn.ConvTranspose2d(3, 2, (4, 3), (2, 1), (1, 5), dilation=(1, 2))), IMAGE)
case("transposed_conv3d", seeded(nn.ConvTranspose3d(2, 1, 2, 2)), VOLUME)
case("unfold_and_fold", lambda x: F.fold(F.unfold(x, 3, 1, 1, 2), (7, 9), 3, 1, 1, 2), IMAGE)
case("max_pool", lambda x: F.max_pool2d(x - 9, 3, 2, 1, ceil_mode=True, return_indices=True), IMAGE)
case("max_pool_1d_and_3d", lambda x, v: (F.max_pool1d(x, 2, dilation=2), F.max_pool3d(v, 2)), SIGNAL, VOLUME)
case("average_pool", lambda x: [F.avg_pool2d(x, 4, 3, 1, True, counted) for counted in (True, False)], IMAGE)
case("adaptive_average_pool", lambda x: [F.adaptive_avg_pool2d(x, size) for size in (1, (7, 3), (4, 11))], IMAGE)
case("adaptive_max_pool", lambda x: F.adaptive_max_pool3d(x, (2, 3, 4), return_indices=True), VOLUME)
for _mode in ("nearest", "nearest-exact", "bilinear", "bicubic"):
    case(f"{_mode}_resize", lambda x, mode=_mode: F.interpolate(x, scale_factor=(2, 0.7), mode=mode), IMAGE)
case("aligned_resize", lambda x: F.interpolate(x, (3, 9, 7), mode="trilinear", align_corners=True), VOLUME)
case("antialiased_resize", lambda x: F.interpolate(x, (3, 12), mode="bicubic", antialias=True), IMAGE)
_GRID = normal(2, 3, 5, 2)
for _modes in (("bilinear", "zeros", False), ("nearest", "border", True), ("bicubic", "reflection", False)):
    case(f"{_modes[0]}_grid_sample", lambda x, grid, modes=_modes: F.grid_sample(x, grid, *modes), IMAGE, _GRID)
case("grid_sample_3d", lambda x, grid: F.grid_sample(x, grid, align_corners=True), VOLUME, normal(1, 2, 2, 3, 3) / 2)
