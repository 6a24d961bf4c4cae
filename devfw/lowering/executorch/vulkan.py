"""The float operators of ExecuTorch's Vulkan delegate."""

import functools
from typing import Any

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32
from devfw.lowering.aten.common import Operand, iota, select
from devfw.lowering.aten.products import attention
from devfw.lowering.executorch.language import positions_from
from devfw.lowering.table import TABLE, lowers

_LARGEST_FLOAT32 = 3.4028234663852886e38


def _clamped(x: Node, low: float | None, high: float | None) -> Node:
    """A bound beyond float32 is none."""
    if low is not None and low > -_LARGEST_FLOAT32:
        x = ops.maximum(x, low)
    return ops.minimum(x, high) if high is not None and high < _LARGEST_FLOAT32 else x


@lowers("et_vk.conv_with_clamp.default")
def clamped_convolution(*args: Any) -> Node:
    """ATen's convolution, and then two bounds."""
    *settings, low, high = args
    return _clamped(TABLE["aten.convolution.default"](*settings), low, high)


def _arithmetic(name: str, a: Node, b: Operand) -> Node:
    result: Node = TABLE[f"aten.{name}.Tensor"](a, b, *[1] * (name in ("add", "sub")))
    return result


def _clamp_after(name: str, a: Node, b: Operand, low: float | None, high: float | None) -> Node:
    return _clamped(_arithmetic(name, a, b), low, high)


def _clamp_before(name: str, a: Node, low: float | None, high: float | None, b: Operand) -> Node:
    return _arithmetic(name, _clamped(a, low, high), b)


for _name in ("add", "sub", "mul", "div"):  # Only release 1.0 has these.
    lowers(f"et_vk.binary_{_name}_with_clamp.default")(functools.partial(_clamp_after, _name))
    lowers(f"et_vk.clamp_with_binary_{_name}.default")(functools.partial(_clamp_before, _name))


@lowers("et_vk.rms_norm.default")
def rms_norm(x: Node, weight: Node, eps: float) -> Node:
    normalized = ops.norm(ops.widen(x), eps, center=False)
    return ops.cast(normalized * ops.cast(weight, normalized.dtype), x.dtype)


@lowers("et_vk.sdpa.default")
def plain_attention(q: Node, k: Node, v: Node, mask: Node | None = None, scale: float | None = None) -> Node:
    return attention(q, k, v, mask, scale=scale)


@lowers("et_vk.grid_priors.default")
def grid_priors(x: Node, stride: int, offset: float) -> Node:
    """The (x, y) of the centre of each cell of a feature map, row by row."""
    height, width = x.shape[-2:]
    across, down = ((iota(size, FLOAT32) + offset) * stride for size in (width, height))
    planes = [ops.reshape(across, (1, width, 1)), ops.reshape(down, (height, 1, 1))]
    return ops.reshape(ops.concat([ops.expand(plane, (height, width, 1)) for plane in planes], 2), (-1, 2))


def _rotate_pairs(x: Node, cos: Node, sin: Node) -> Node:
    """Turn each two neighbouring elements of the last axis by an angle."""
    pairs = ops.reshape(ops.widen(x), (*x.shape[:-1], x.shape[-1] // 2, 2))
    first, second = select(pairs, -1, 0), select(pairs, -1, 1)
    cos, sin = ops.cast(cos, pairs.dtype), ops.cast(sin, pairs.dtype)
    turned = (first * cos - second * sin, first * sin + second * cos)
    return ops.cast(ops.reshape(ops.concat([ops.reshape(y, (*y.shape, 1)) for y in turned], -1), x.shape), x.dtype)


def _for_each_head(table: Node) -> Node:
    return ops.reshape(table, (table.shape[0], 1, table.shape[1])) if table.ndim == 2 else table


@lowers("et_vk.apply_rotary_emb.default")
def rotary(q: Node, k: Node, cos: Node, sin: Node) -> list[Node]:
    return [_rotate_pairs(x, _for_each_head(cos), _for_each_head(sin)) for x in (q, k)]


@lowers("et_vk.apply_rotary_emb_interleaved.default")
def rotary_interleaved(x: Node, angles: Node) -> Node:
    table = ops.reshape(angles, (x.shape[1], x.shape[2] // 2, 2))
    return _rotate_pairs(x, select(table, -1, 0), select(table, -1, 1))


@lowers("et_vk.apply_rotary_emb_hf.default")
def rotary_halves(q: Node, k: Node, cos: Node, sin: Node, start: Operand) -> list[Node]:
    """Hugging Face pairs each element with the one half the rotated width away. The rest of the axis stays."""
    rows, width = positions_from(start, q.shape[1]), cos.shape[-1]

    def rotate(x: Node) -> Node:
        wide = ops.widen(ops.narrow(x, -1, 0, width))
        cosines, sines = (ops.cast(_for_each_head(ops.gather(table, rows, 0)), wide.dtype) for table in (cos, sin))
        swapped = ops.concat([-ops.narrow(wide, -1, width // 2, width // 2), ops.narrow(wide, -1, 0, width // 2)], -1)
        turned = ops.cast(wide * cosines + swapped * sines, x.dtype)
        return ops.concat([turned, ops.narrow(x, -1, width, x.shape[-1] - width)], -1)

    return [rotate(q), rotate(k)]
