"""Ops along the last axis."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from devfw.ir import Node
from devfw_cuda.kernels.products import VECTOR
from devfw_cuda.tensors import TYPES


def _reduce(node: Node, x: Tensor) -> Tensor:
    kind = node.attrs["kind"]
    if kind in ("sum", "prod"):
        return getattr(torch, kind)(x, -1, keepdim=True, dtype=TYPES[node.dtype])
    return getattr(torch, kind if kind.startswith("arg") else f"a{kind}")(x, -1, keepdim=True)


def _scan(node: Node, x: Tensor) -> Tensor:
    kind = node.attrs["kind"]
    scan = getattr(torch, f"cum{kind}")
    return scan(x, -1, dtype=x.dtype) if kind in ("sum", "prod") else scan(x, -1).values


def _argsort(node: Node, x: Tensor) -> Tensor:
    if x.is_floating_point():  # A radix sort goes by the bits, and would tell the signs of NaN and of zero apart.
        x = (x + 0.0).masked_fill_(x.isnan(), math.nan)
    return x.argsort(dim=-1, descending=node.attrs["descending"], stable=True)


def _norm(node: Node, x: Tensor, *affine: Tensor) -> Tensor:
    norm: Callable[..., Tensor] = functional.layer_norm if node.attrs["center"] else functional.rms_norm
    return norm(x.clone() if x.storage_offset() % VECTOR else x, x.shape[-1:], *affine, eps=node.attrs["eps"])


KERNELS: dict[str, Callable[..., Tensor]] = {
    "reduce": _reduce,
    "scan": _scan,
    "argsort": _argsort,
    "softmax": lambda node, x: x.log_softmax(-1) if node.attrs["log"] else x.softmax(-1),
    "norm": _norm,
}
