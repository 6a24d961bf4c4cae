"""The ops that dominate a model's time, kept whole.

`matmul`, `conv` and `attention` take storage types as they are and give the *widened* type, so that a bias can be added
before the one rounding. Images are channels-last.
"""

import math
from collections.abc import Sequence

from devfw.ir import dtypes
from devfw.ir.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT64, UINT8
from devfw.ir.node import Node, Shape
from devfw.ir.ops.basic import full, integers, is_fixed, make, require
from devfw.ir.ops.elementwise import cast, widen
from devfw.ir.ops.views import broadcast_shapes, expand, reshape

Padding = Sequence[Sequence[int]]


def matmul(a: Node, b: Node) -> Node:
    """[..., M, K] times [..., K, N]. In the node, `b` has two axes or else the same leading axes as `a`."""
    fits = a.ndim >= 2 and b.ndim >= 2 and a.shape[-1] == b.shape[-2]
    require(fits and a.dtype == b.dtype != BOOL, "matmul", "the operands do not fit", a, b)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape, dtype = (*batch, a.shape[-2], b.shape[-1]), dtypes.widened(a.dtype)
    if a.shape[-1] == 0:
        return full(shape, 0, dtype)
    if a.shape[-1] == 1:  # An outer product, often of positions, which `precision="fp16"` must not round.
        return widen(a) * widen(b)
    if b.op == "expand" and b.inputs[0].shape[-2:] == b.shape[-2:]:
        b = b.inputs[0]
    b = reshape(b, b.shape[-2:]) if set(b.shape[:-2]) <= {1} else expand(b, batch + b.shape[-2:])
    return make("matmul", (expand(a, batch + a.shape[-2:]), b), shape, dtype)


def _slide(
    op: str, x: Node, window: Shape, stride: Sequence[int], padding: Padding, dilation: Sequence[int]
) -> tuple[Shape, dict[str, object]]:
    """The spatial sizes of a sliding window's result, and the attributes that describe the sliding."""
    steps, gaps, pairs = integers(stride), integers(dilation), tuple(integers(pair) for pair in padding)
    rank = x.ndim - 2
    require(1 <= rank <= 3 and {len(v) for v in (window, steps, gaps, pairs)} == {rank}, op, "ranks differ", x, window)
    valid = all(len(pair) == 2 and all(0 <= width < 2**24 for width in pair) for pair in pairs)
    small = valid and all(1 <= number < 2**24 for number in (*window, *steps, *gaps))
    require(small, op, "a window, stride, dilation or padding is out of range", window, steps, gaps, pairs)
    sizes = tuple(
        (size + sum(pair) - gap * (extent - 1) - 1) // step + 1
        for size, extent, step, gap, pair in zip(x.shape[1:-1], window, steps, gaps, pairs, strict=True)
    )
    require(all(size >= 1 for size in sizes), op, "the window is larger than the padded input", x, window)
    return sizes, {"stride": steps, "padding": pairs, "dilation": gaps}


def conv(
    x: Node, weight: Node, stride: Sequence[int], padding: Padding, dilation: Sequence[int], groups: int = 1
) -> Node:
    """Correlate [N, *spatial, C] with [O, *window, C / groups] in 1 to 3 dimensions, padding with zeros."""
    sizes, attrs = _slide("conv", x, weight.shape[1:-1], stride, padding, dilation)
    fits = groups >= 1 and weight.shape[0] % groups == 0 and weight.shape[-1] * groups == x.shape[-1]
    require(fits and x.dtype == weight.dtype != BOOL, "conv", "the weight does not fit", x, weight, groups)
    shape, dtype = (x.shape[0], *sizes, weight.shape[0]), dtypes.widened(x.dtype)
    return make("conv", (x, weight), shape, dtype, **attrs, groups=int(groups)) if x.size else full(shape, 0, dtype)


def pool(
    x: Node, kind: str, window: Sequence[int], stride: Sequence[int], padding: Padding, dilation: Sequence[int]
) -> Node:
    """The max, sum or argmax of each window of [N, *spatial, C], in the widened type. Padding takes no part.

    argmax is the int64 row-major position within the spatial axes of the first maximum, or of the last NaN.
    """
    require(kind in ("max", "sum", "argmax") and x.dtype != BOOL, "pool", "unknown kind or type", kind, x)
    sizes, attrs = _slide("pool", x, integers(window), stride, padding, dilation)
    require(0 not in x.shape[1:-1], "pool", "the image is empty", x)
    x = widen(x)
    shape, dtype = (x.shape[0], *sizes, x.shape[-1]), INT64 if kind == "argmax" else x.dtype
    return make("pool", (x,), shape, dtype, kind=kind, window=integers(window), **attrs)


def attention(
    q: Node,
    k: Node,
    v: Node,
    scale: float,
    *,
    mask: Node | None = None,
    limit: Node | None = None,
    softcap: float = 0.0,
) -> Node:
    """`softmax(scale * q @ k.T + mask) @ v` for q [B, H, L, D], k [B, G, S, D] and v [B, G, S, E].

    Each of the G key heads serves H / G neighbouring query heads. `mask` is a float that broadcasts to [B, H, L, S].
    `limit`, an integer that broadcasts to [B, L], hides the keys from that position on: causal attention counts up from
    1. A row that sees no key gives zeros. The node has both expanded, in the order that `attrs["extras"]` names them.
    Keys and values beyond the largest limit of their batch entry take no part, even if they are not finite.
    A `softcap` other than 0 turns each scaled product `s` into `softcap * tanh(s / softcap)`, before the mask.
    """
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3] and q.shape[::3] == k.shape[::3]
    fits = fits and q.shape[1] % max(k.shape[1], 1) == 0 and q.dtype == k.dtype == v.dtype and q.dtype in FLOATS
    require(fits and (q.shape[3] > 0 or v.size == 0), "attention", "the operands do not fit", q, k, v)
    require(0 <= softcap < math.inf, "attention", f"the softcap must be positive or 0, not {softcap}", q)
    shape, dtype = (*q.shape[:3], v.shape[3]), dtypes.widened(q.dtype)
    if k.size == 0:
        return full(shape, 0, dtype)
    extras = {}
    if mask is not None:
        require(mask.dtype in FLOATS, "attention", "the mask must be float", mask)
        extras["mask"] = expand(cast(mask, dtype), (*q.shape[:3], k.shape[2]))
    if limit is not None:
        require(limit.dtype in dtypes.INTEGERS, "attention", "the limit must be an integer", limit)
        extras["limit"] = expand(cast(limit, INT32), (q.shape[0], q.shape[2]))
    attrs = {"scale": float(scale), "softcap": float(softcap), "extras": tuple(extras)}
    return make("attention", (q, k, v, *extras.values()), shape, dtype, **attrs)


def dequantize(codes: Node, scales: Node, *, bits: int, offsets: Node | None = None, high: Node | None = None) -> Node:
    """The float32 [N, K] weight that constants hold packed. It is a constant, so no backend meets this op.

    A value is `(code - 2 ** (bits - 1)) * scale`, or with `offsets` it is `code * scale + offset`. Scales and offsets
    are floats [N, K / group], and may be packed weights themselves. `codes` is uint8, with a byte for each code of 8
    bits. Of a code of 4, 5 or 6 bits it has the low four, with the even k in the low half of a byte.

    `high` is uint8 [N, K * (bits - 4) / 8], and has the rest of 5 or 6 bits. Four bytes of it go with a run of 32 or 16
    values. Byte `b` has, from its lowest bit up, the fields of the values 2b, 2b + 1, 2b + 8, 2b + 9 and so on. So a
    shift and a mask line it up with four bytes of `codes`. A group is then whole runs, and K a multiple of 32.
    """
    extras = {name: x for name, x in (("offsets", offsets), ("high", high)) if x is not None}
    operands = (codes, scales, *extras.values())
    valid = bits in (4, 5, 6, 8) and codes.dtype == UINT8 and scales.dtype in FLOATS
    require(
        valid and all(x.ndim == 2 and is_fixed(x) for x in operands), "dequantize", "the operands do not fit", *operands
    )
    rows, depth = shape = (codes.shape[0], codes.shape[1] * (1 if bits == 8 else 2))
    fits = scales.shape[0] == rows and scales.shape[1] > 0 and depth % scales.shape[1] == 0
    require(fits, "dequantize", "the scales do not divide the weight into groups", codes, scales)
    fits = offsets is None or (offsets.shape == scales.shape and offsets.dtype in FLOATS)
    require(fits, "dequantize", "the offsets do not match the scales", scales, offsets)
    if bits in (5, 6) or high is not None:
        fits = high is not None and bits < 8 and (high.dtype, high.shape) == (UINT8, (rows, depth * (bits - 4) // 8))
        fits = fits and bits > 4 and depth % 32 == 0 and depth // scales.shape[1] * (bits - 4) % 32 == 0
        require(fits, "dequantize", f"the high bits do not fit codes of {bits}", codes, scales, high)
    return make("dequantize", operands, shape, FLOAT32, bits=bits, extras=tuple(extras))
