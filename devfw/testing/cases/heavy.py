"""Cases of matmul, conv, pool and attention. Sizes fall on both sides of the usual tiles."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from devfw.ir import Node, dtypes, ops
from devfw.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT32, INT64, UINT8, DType
from devfw.ir.node import Shape
from devfw.testing.cases.case import Case, Draw, by_name, family

_LINEARS = {"one": (1, 1, 1), "row": (1, 300, 70), "few_rows": (5, 64, 33), "column": (37, 20, 1), "odd": (67, 45, 131)}
_LINEARS |= {"tiles": (128, 96, 256), "deep": (16, 3000, 24), "tall": (1100, 8, 16)}
_PRODUCTS = {
    "matrices": ((33, 17), (17, 29)),
    "batched": ((2, 3, 19, 16), (2, 3, 16, 21)),
    "shared_right": ((4, 9, 12), (12, 7)),
    "broadcast": ((2, 1, 5, 8), (1, 3, 8, 6)),
}


@dataclass(frozen=True)
class Window:
    """A convolution or a pooling. One stride, dilation and pair of paddings serves every axis."""

    image: Shape
    window: Shape
    filters: int = 0
    stride: int = 1
    padding: tuple[int, int] = (0, 0)
    dilation: int = 1
    groups: int = 1

    def sliding(self) -> tuple[list[int], list[tuple[int, int]], list[int]]:
        rank = len(self.window)
        return [self.stride] * rank, [self.padding] * rank, [self.dilation] * rank


_CONVS = {
    "1x1": Window((2, 7, 7, 32), (1, 1), 48),
    "1x1_strided": Window((1, 9, 9, 16), (1, 1), 20, stride=2),
    "3x3": Window((2, 14, 13, 32), (3, 3), 32, padding=(1, 1)),
    "3x3_odd": Window((1, 9, 11, 5), (3, 3), 7),
    "3x3_strided": Window((1, 15, 14, 16), (3, 3), 24, stride=2, padding=(0, 1)),
    "stem": Window((1, 33, 32, 3), (7, 7), 16, stride=2, padding=(3, 3)),
    "patches": Window((1, 16, 24, 3), (8, 8), 40, stride=8),
    "dilated": Window((1, 12, 12, 8), (3, 2), 8, padding=(4, 5), dilation=3),
    "grouped": Window((2, 6, 6, 24), (3, 3), 18, padding=(1, 1), groups=3),
    "depthwise": Window((2, 11, 10, 24), (3, 3), 24, padding=(1, 1), groups=24),
    "depthwise_odd": Window((1, 13, 13, 7), (5, 5), 7, stride=2, padding=(2, 2), groups=7),
    "depthwise_multiplied": Window((1, 6, 6, 4), (3, 3), 12, groups=4),
    "1d": Window((2, 50, 6), (5,), 10, stride=3, padding=(2, 1)),
    "3d": Window((1, 5, 6, 7, 4), (2, 3, 3), 6, padding=(1, 1)),
}
_POOLS = {
    "2d": Window((2, 11, 12, 8), (3, 3), stride=2, padding=(1, 1)),
    "1d_dilated": Window((2, 19, 3), (3,), padding=(1, 2), dilation=2),
    "3d": Window((1, 4, 5, 6, 5), (2, 2, 3), stride=2),
    "whole_image": Window((1, 7, 7, 33), (7, 7)),
}


@dataclass(frozen=True)
class Heads:
    queries: int = 37
    keys: int = 53
    depth: int = 32
    value_depth: int = 32
    heads: int = 2
    key_heads: int = 2
    mask: Shape | None = None
    limited: bool = False
    softcap: float = 0.0
    dtype: DType = FLOAT32


_ATTENTIONS = {
    "tiles": Heads(128, 128, 64, 64),
    "odd_depths": Heads(depth=5, value_depth=9),
    "deep": Heads(9, 20, 256, 256),
    "grouped": Heads(heads=6),
    "one_query": Heads(1, 700, 64, 64, heads=4, limited=True),
    "one_key": Heads(keys=1),
    "padding_mask": Heads(mask=(2, 1, 1, 53)),
    "full_mask": Heads(mask=(2, 2, 37, 53)),
    "limit": Heads(limited=True),
    "mask_and_limit": Heads(mask=(37, 53), limited=True),
    "softcap": Heads(softcap=1.5),
    "softcap_one_query": Heads(1, 700, mask=(2, 2, 1, 700), limited=True, softcap=1.5),
}


def _linear(draw: Draw, rows: int, depth: int, columns: int, dtype: DType = FLOAT32) -> Node:
    return ops.matmul(draw.input((rows, depth), dtype), ops.permute(draw.weight((columns, depth), dtype), (1, 0)))


def _product(draw: Draw, left: Shape, right: Shape, dtype: DType = FLOAT32) -> Node:
    return ops.matmul(draw.input(left, dtype), draw.input(right, dtype))


def _transposed(draw: Draw) -> Node:
    return ops.matmul(*(ops.permute(draw.input(shape), (0, 2, 1)) for shape in ((2, 20, 35), (2, 18, 20))))


def _weight_first(draw: Draw) -> Node:
    return ops.matmul(draw.weight((10, 24)), draw.input((3, 24, 9)))


def _long_half_sum(draw: Draw) -> Node:
    """A sum kept in float16 would stop at 2048."""
    return ops.matmul(draw.given(np.ones((16, 4112)), FLOAT16), ops.constant(np.ones((4112, 16)), FLOAT16))


def _packed(draw: Draw, rows: int, bits: int, group: int) -> Node:
    weight = ops.dequantize(draw.weight((40, 128 * bits // 8), UINT8), draw.weight((40, 128 // group)), bits=bits)
    return ops.matmul(draw.input((rows, 128)), ops.permute(weight, (1, 0)))


def _widened_weight(draw: Draw, rows: int, dtype: DType) -> Node:
    """The weight may stay in halves, but the other operand is too large for them."""
    parts = [ops.widen(draw.weight((count, 64), dtype)) for count in (24, 16)]
    return ops.matmul(draw.input((rows, 64)) * 1e6, ops.permute(ops.concat(parts, 0), (1, 0)))


def _subnormal_scales(draw: Draw, rows: int, bits: int) -> Node:
    """The weights are large enough for halves, but their scales lie below 2 ** -14."""
    scales = ops.constant(np.arange(-80, 80).reshape(40, 4) * 12 * 2.0**-24, FLOAT16)
    weight = ops.dequantize(draw.weight((40, 128 * bits // 8), UINT8), scales, bits=bits)
    return ops.matmul(draw.input((rows, 128)), ops.permute(weight, (1, 0)))


def _conv(draw: Draw, size: Window, dtype: DType = FLOAT32, constant: bool = True) -> Node:
    make_weight = draw.weight if constant else draw.input
    weight = make_weight((size.filters, *size.window, size.image[-1] // size.groups), dtype)
    return ops.conv(draw.input(size.image, dtype), weight, *size.sliding(), size.groups)


def _pool(draw: Draw, kind: str, size: Window, dtype: DType = FLOAT32) -> Node:
    return ops.pool(draw.input(size.image, dtype), kind, size.window, *size.sliding())


def _pool_special(draw: Draw, kind: str) -> Node:
    size = _POOLS["2d"]
    x = draw.random.choice([-np.inf, -3, -3, -1, np.nan], size.image, p=[0.6, 0.15, 0.15, 0.05, 0.05])
    return ops.pool(draw.given(x), kind, size.window, *size.sliding())


def _attention(draw: Draw, size: Heads) -> Node:
    q = draw.input((2, size.heads, size.queries, size.depth), size.dtype)
    k, v = (draw.input((2, size.key_heads, size.keys, depth), size.dtype) for depth in (size.depth, size.value_depth))
    mask = limit = None
    if size.mask is not None:
        values = np.where(draw.random.random(size.mask) < 0.3, -np.inf, draw.values(size.mask))
        values.reshape(-1, size.keys)[-1] = -np.inf  # A row that sees no key.
        mask = draw.given(values, size.dtype)
    if size.limited:
        limit = draw.indices((2, size.queries), size.keys + 2, INT32)
    return ops.attention(q, k, v, size.depth**-0.5, mask=mask, limit=limit, softcap=size.softcap)


def _stale_cache(draw: Draw, queries: int, filled: tuple[int, int], dtype: DType = FLOAT32, depth: int = 32) -> Node:
    """Each of two texts has filled a part of its cache. The rest holds what an overflow left there."""
    shape, ends = (2, 2, max(filled) + 70, depth), np.reshape(filled, (2, 1))
    is_stale = (np.arange(shape[2]) >= ends)[:, None, :, None]
    k, v = (np.where(is_stale, draw.random.choice([np.nan, np.inf, -np.inf], shape), draw.values(shape)) for _ in "kv")
    limit = draw.given(ends - np.arange(queries)[::-1], INT32)
    q = draw.input((2, 4, queries, depth), dtype)
    return ops.attention(q, draw.given(k, dtype), draw.given(v, dtype), depth**-0.5, limit=limit)


def _causal(draw: Draw, dtype: DType) -> Node:
    q, k, v = (draw.input((1, 2, 70, 16), dtype) for _ in range(3))
    return ops.attention(q, k, v, 0.25, limit=ops.constant(np.arange(1, 71), INT64))


def cases() -> Iterator[Case]:
    numbers = [dtype for (dtype,) in by_name(dtypes.ALL - {BOOL}).values()]
    yield from family("matmul-weight", _linear, _LINEARS)
    yield from family("matmul-weight-float16", _linear, {name: (*size, FLOAT16) for name, size in _LINEARS.items()})
    yield from family("matmul", _product, _PRODUCTS)
    yield from family("matmul", _product, {dtype.name: ((2, 18, 32), (2, 32, 19), dtype) for dtype in numbers})
    yield Case("matmul-transposed", _transposed)
    yield Case("matmul-weight_first", _weight_first)
    yield Case("matmul-long_half_sum", _long_half_sum, exact=True)
    packings = {"int8_row": (1, 8, 128), "int8": (35, 8, 128), "int4_row": (1, 4, 32), "int4": (35, 4, 32)}
    yield from family("matmul-packed", _packed, packings)
    yield from family("matmul-widened_weight", _widened_weight, {"row": (1, dtypes.BFLOAT16), "rows": (35, FLOAT16)})
    yield from family("matmul-subnormal_scales", _subnormal_scales, {"int8_row": (1, 8), "int4": (35, 4)})

    yield from family("conv", _conv, {name: (size,) for name, size in _CONVS.items()})
    halves = ("1x1", "3x3", "stem", "grouped", "depthwise")
    yield from family("conv-float16", _conv, {name: (_CONVS[name], FLOAT16) for name in halves})
    yield from family("conv", _conv, {dtype.name: (_CONVS["3x3_odd"], dtype) for dtype in numbers})
    yield from family("conv-input_weight", _conv, {name: (_CONVS[name], FLOAT32, False) for name in halves[1::3]})

    for kind in ("max", "sum", "argmax"):
        yield from family(f"pool-{kind}", _pool, {name: (kind, size) for name, size in _POOLS.items()})
        types = (INT32, INT64, FLOAT16, FLOAT64)
        yield from family(f"pool-{kind}", _pool, {dtype.name: (kind, _POOLS["2d"], dtype) for dtype in types})
        yield Case(f"pool-{kind}-special", _pool_special, (kind,))

    yield from family(
        "attention", _attention, {name: (Heads(dtype=dtype),) for name, (dtype,) in by_name(FLOATS).items()}
    )
    yield from family("attention", _attention, {name: (size,) for name, size in _ATTENTIONS.items()})
    in_halves = {
        name: (replace(_ATTENTIONS[name], dtype=FLOAT16),) for name in ("tiles", "one_query", "mask_and_limit")
    }
    yield from family("attention-float16", _attention, in_halves)
    yield from family("attention-causal", _causal, by_name(frozenset({FLOAT16, FLOAT32})))
    stale = {"one_query": (1, (5, 601)), "prompt": (37, (37, 90)), "odd_depth": (3, (0, 9), FLOAT32, 5)}
    stale |= {f"float16-{name}": (*stale[name], FLOAT16) for name in ("one_query", "prompt")}
    yield from family("attention-stale_cache", _stale_cache, stale, optional=True)
