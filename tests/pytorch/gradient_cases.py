"""The table of gradient cases: for each name, a function and its inputs. Every float input takes a gradient."""

import functools

import torch
import torch.nn.functional as F

from tests.pytorch.op_cases import each, integers, normal

P = functools.partial
CASES = {}


def case(name, function, *inputs):
    assert name not in CASES
    CASES[name] = function, inputs


def gradients(function, inputs):
    """The results, and then the gradients of a weighted sum of them."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    results = function(*inputs)
    results = results if isinstance(results, list) else [results]
    weights = [torch.linspace(-1, 2, x.numel()).view(x.shape).to(x) for x in results]
    return [*results, *torch.autograd.grad(results, [x for x in inputs if x.requires_grad], weights)]


case("conv", P(F.conv2d, padding=1), normal(4, 4, 7, 6), normal(8, 4, 3, 3), normal(8))
case("conv strided", P(F.conv2d, stride=(2, 3), padding=(3, 0)), normal(3, 3, 10, 9), normal(5, 3, 7, 2))
case("conv of one pixel", P(F.conv2d, stride=2), normal(2, 4, 6, 7), normal(8, 4, 1, 1))
case("conv in groups", P(F.conv1d, stride=2, padding=7, dilation=3, groups=2), normal(2, 6, 12), normal(8, 3, 3))
case("conv depthwise", P(F.conv2d, stride=2, padding=1, groups=4), normal(2, 4, 8, 7), normal(8, 1, 3, 3))
case("conv depthwise 1d", P(F.conv1d, padding=3, groups=3), normal(2, 3, 9), normal(3, 1, 4))
case("conv 3d", P(F.conv3d, stride=(1, 2, 1), dilation=(2, 1, 1)), normal(1, 2, 5, 6, 4), normal(3, 2, 2, 3, 2))
case(
    "conv transposed",
    P(F.conv_transpose2d, stride=(2, 1), padding=1, output_padding=(1, 2), dilation=(1, 3), groups=2),
    *(normal(2, 8, 4, 5), normal(8, 3, 3, 2), normal(6)),
)
case(
    "pools",
    each(
        P(F.max_pool2d, kernel_size=3, stride=2, padding=1),
        P(F.max_pool2d, kernel_size=3, stride=1, dilation=(1, 2)),
        P(F.avg_pool2d, kernel_size=3, stride=2, padding=1, ceil_mode=True, count_include_pad=False),
        P(F.avg_pool2d, kernel_size=2, divisor_override=3),
        P(F.adaptive_avg_pool2d, output_size=(3, 11)),
        P(F.adaptive_max_pool2d, output_size=(3, 4)),
        lambda x: x.unfold(2, 3, 2),
    ),
    normal(2, 4, 8, 7),
)
case(
    "resizing",
    each(
        P(F.interpolate, scale_factor=2),
        P(F.interpolate, size=(3, 11), mode="bilinear"),
        P(F.interpolate, scale_factor=1.7, mode="bicubic", align_corners=True),
        P(F.interpolate, size=(2, 3), mode="bicubic", antialias=True),
        P(F.pad, pad=(2, 3, -1, 1), mode="reflect"),
        P(F.pad, pad=(6, 0, 1, 1), mode="replicate"),
    ),
    normal(2, 3, 5, 6),
)
case(
    "grid sample",
    each(
        P(F.grid_sample, align_corners=False),
        P(F.grid_sample, mode="bicubic", align_corners=False),
        P(F.grid_sample, padding_mode="reflection", align_corners=True),
    ),
    *(normal(2, 3, 4, 5), normal(2, 3, 2, 2)),
)
case(
    "norms",
    each(
        lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True),
        lambda x, w, b: F.batch_norm(x, b.detach(), w.detach().exp(), w, b),
        lambda x, w, b: F.group_norm(x, 2, w, b),
        lambda x, w, b: F.instance_norm(x, weight=w, bias=b),
        lambda x, w, b: F.layer_norm(x.mT, (6,), w, b),
        lambda x, w, b: torch._weight_norm(x.transpose(0, 1).contiguous(), w.view(6, 1, 1), 0),
    ),
    *(normal(3, 6, 5) + 3, normal(6), normal(6)),
)
case(
    "activations",
    each(
        *(F.relu, F.relu6, F.leaky_relu, F.elu, F.silu, F.gelu, P(F.gelu, approximate="tanh"), F.mish, F.softplus),
        *(F.hardswish, F.hardsigmoid, F.logsigmoid, F.softshrink, F.glu, torch.tanh, torch.sigmoid),
        *(P(F.softmax, dim=0), P(F.log_softmax, dim=1)),
    ),
    normal(5, 6) * 3,
)
case("slices", each(lambda x: x[1:3], lambda x: x[:, 1::2], lambda x: x[:, -2], torch.diagonal), normal(4, 5))
case(
    "embeddings",
    each(
        P(F.embedding, padding_idx=2),
        P(F.embedding, scale_grad_by_freq=True),
        *(P(F.embedding_bag, mode=mode, padding_idx=1) for mode in ("sum", "mean", "max")),
    ),
    *(integers(0, 7, 3, 5), normal(9, 4)),
)
case(
    "indexing", each(lambda x, i: x[i], lambda x, i: x[:, i], lambda x, i: x[i, i % 2]), normal(4, 5), integers(0, 4, 9)
)
case("embedding of many tokens", F.embedding, integers(0, 40, 700) ** 2 // 40, normal(41, 4))
case(
    "losses of classes",
    each(
        F.cross_entropy,
        P(F.cross_entropy, ignore_index=1, reduction="none"),
        lambda x, target: F.nll_loss(x, target, x.detach()[0].exp(), ignore_index=0),
        lambda x, target: F.nll_loss(x.T.contiguous()[None, :, :, None], target[None, :, None], reduction="sum"),
        F.multi_margin_loss,
    ),
    *(normal(7, 4), integers(0, 4, 7)),
)
case(
    "losses of numbers",
    each(
        *(F.mse_loss, P(F.huber_loss, delta=0.5), P(F.smooth_l1_loss, reduction="none")),
        lambda x, y: F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid(), reduction="sum"),
        lambda x, y: F.binary_cross_entropy_with_logits(x, y.sigmoid(), pos_weight=y.detach()[0].exp()),
    ),
    *(normal(3, 5), normal(3, 5)),
)
