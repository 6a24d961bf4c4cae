"""Views, and ops that copy elements. Indices arrive as int64 and in range: torch's own check would kill the context."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from devfw.ir import Node

_REDUCTIONS = {"add": "sum", "mul": "prod", "maximum": "amax", "minimum": "amin"}


def _slice(node: Node, x: Tensor) -> Tensor:
    axis, start, step = node.attrs["axis"], node.attrs["start"], node.attrs["step"]
    first, last = sorted((start, start + (node.shape[axis] - 1) * step))
    taken = x[(*[slice(None)] * axis, slice(first, last + 1, abs(step)))]
    return taken if step > 0 else taken.flip(axis)


def padded(x: Tensor, widths: Sequence[Sequence[int]], value: float) -> Tensor:
    """Unlike torch's `pad`, it keeps every bit of an int64 value."""
    if not any(map(any, widths)):
        return x
    shape = [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]
    order = sorted(range(x.ndim), key=lambda axis: -x.stride(axis))
    result = torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device).fill_(value)
    result[tuple(slice(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True))] = x
    return result


def _checked(node: Node, indices: Tensor, flag: Tensor) -> Tensor:
    safe = indices.clamp(0, node.attrs["size"] - 1)
    torch.any(safe != indices, out=flag)
    return safe


def _gather(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    return x.index_select(node.attrs["axis"], indices.reshape(-1)).reshape(node.shape)


def _scatter(node: Node, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis, combine = node.attrs["axis"], node.attrs["combine"]
    if combine != "replace":
        return x.clone().scatter_reduce_(axis, indices, updates, _REDUCTIONS[combine])
    if node.attrs["unique"]:
        return x.clone().scatter_(axis, indices, updates)
    # A GPU writes in any order, so find the last update of each element.
    turns = torch.arange(indices.shape[axis], device=x.device).view(-1, *[1] * (x.ndim - axis - 1))
    last = torch.full(x.shape, -1, device=x.device).scatter_reduce_(axis, indices, turns.expand_as(indices), "amax")
    return torch.where(last < 0, x, updates.gather(axis, last.clamp(min=0)))


def _overwrite(node: Node, x: Tensor, indices: Tensor, updates: Tensor, is_valid: Tensor) -> Tensor:
    """A scatter into `x` itself. An index that was out of range changes nothing."""
    axis = node.attrs["axis"]
    return x.scatter_(axis, indices, torch.where(is_valid, updates, x.gather(axis, indices)))


KERNELS: dict[str, Any] = {
    "reshape": lambda node, x: x.reshape(node.shape),
    "permute": lambda node, x: x.permute(node.attrs["axes"]),
    "expand": lambda node, x: x.expand(node.shape),
    "slice": _slice,
    "concat": lambda node, *parts: torch.cat(parts, node.attrs["axis"]),
    "pad": lambda node, x: padded(x, node.attrs["widths"], node.attrs["value"]),
    "checked": _checked,
    "gather": _gather,
    "gather_elements": lambda node, x, indices: x.gather(node.attrs["axis"], indices),
    "scatter": _scatter,
    "overwrite": _overwrite,
}
