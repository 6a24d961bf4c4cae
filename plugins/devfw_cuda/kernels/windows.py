"""Convolution and pooling. The IR's images are channels-last, and so is the memory of torch's views of them."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from devfw.ir import Node
from devfw_cuda.kernels.moves import padded
from devfw_cuda.kernels.products import integer_product
from devfw_cuda.tensors import TYPES


def _windows(node: Node, x: Tensor, window: Sequence[int], fill: float) -> Tensor:
    """A view of [N, *spatial, C, *window]."""
    x = padded(x, [(0, 0), *node.attrs["padding"], (0, 0)], fill)
    for axis, (size, step, gap) in enumerate(zip(window, node.attrs["stride"], node.attrs["dilation"], strict=True), 1):
        x = x.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    return x


def _integer_conv(node: Node, x: Tensor, weight: Tensor) -> Tensor:
    groups, depth = node.attrs["groups"], weight[0].numel()
    rows = _windows(node, x, weight.shape[1:-1], 0).reshape(-1, groups, depth).transpose(0, 1)
    columns = weight.movedim(-1, 1).reshape(groups, -1, depth).mT
    return integer_product(rows, columns, TYPES[node.dtype]).transpose(0, 1).reshape(node.shape)


def _conv(node: Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not x.is_floating_point():
        return _integer_conv(node, x, weight)
    dtype, stride, dilation = TYPES[node.dtype], node.attrs["stride"], node.attrs["dilation"]
    use_tf32 = dtype != x.dtype  # It holds a half exactly, and cuDNN gives no float32 result from halves.
    padding = [min(pair) for pair in node.attrs["padding"]]
    uneven = [(before - min(before, after), after - min(before, after)) for before, after in node.attrs["padding"]]
    x, weight = padded(x.to(dtype), [(0, 0), *uneven, (0, 0)], 0).contiguous(), weight.to(dtype).contiguous()
    if x.ndim == 3:
        x, weight, padding, stride, dilation = x[:, None], weight[:, None], [0, *padding], [1, *stride], [1, *dilation]
    settings = {"benchmark": False, "deterministic": False, "allow_tf32": use_tf32}
    # Unlike `conv2d`, this takes its settings as arguments and ignores the user's.
    y = torch.cudnn_convolution(
        x.movedim(-1, 1), weight.movedim(-1, 1), padding, stride, dilation, node.attrs["groups"], **settings
    )
    y = y.movedim(1, -1).reshape(node.shape)
    return y if bias is None else y.add_(bias)


def _fits_torch(node: Node) -> bool:
    pairs = zip(node.attrs["padding"], node.attrs["window"], strict=True)
    is_centred = all(before == after <= size // 2 for (before, after), size in pairs)
    return is_centred and node.attrs["dilation"] == (1, 1) and TYPES[node.dtype].is_floating_point


def _pool(node: Node, x: Tensor) -> Tensor:
    kind, window = node.attrs["kind"], node.attrs["window"]
    if _fits_torch(node):
        arguments = x.movedim(-1, 1), window, node.attrs["stride"], [before for before, _ in node.attrs["padding"]]
        y = (
            functional.max_pool2d(*arguments)
            if kind == "max"
            else functional.avg_pool2d(*arguments, divisor_override=1)
        )
        return y.movedim(1, -1)
    taps = tuple(range(-len(window), 0))
    if kind == "sum":
        return _windows(node, x, window, 0).sum(taps, dtype=x.dtype)
    values = _windows(node, x, window, -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min)
    if kind == "max":
        return values.amax(taps)
    count = math.prod(x.shape[1:-1])
    places = _windows(node, torch.arange(count, device=x.device).view(1, *x.shape[1:-1], 1), window, -1)
    first = torch.where((values == values.amax(taps, keepdim=True)) & (places >= 0), places, count).amin(taps)
    last_nan = torch.where(values.isnan(), places, -1).amax(taps)
    return torch.where(first < count, first, last_nan)


KERNELS: dict[str, Callable[..., Tensor]] = {"conv": _conv, "pool": _pool}
