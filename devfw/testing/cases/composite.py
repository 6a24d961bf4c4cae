"""Cases of several ops together, where fusion, layout and the reuse of memory go wrong."""

from collections.abc import Iterator

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT16, FLOAT32, DType
from devfw.testing.cases.case import Case, Draw, by_name, family


def _linear(draw: Draw, x: Node, columns: int) -> Node:
    product = ops.matmul(x, draw.weight((x.shape[-1], columns), x.dtype)) * x.shape[-1] ** -0.5
    return ops.cast(product + draw.weight((columns,)), x.dtype)


def _conv(draw: Draw, x: Node, filters: int, window: int) -> Node:
    weight = draw.weight((filters, window, window, x.shape[-1]), x.dtype)
    product = ops.conv(x, weight, (1, 1), [(window // 2, window // 2)] * 2, (1, 1)) * (weight.size / filters) ** -0.5
    return ops.cast(product + draw.weight((filters,)), x.dtype)


def _residual_block(draw: Draw, dtype: DType) -> Node:
    x = ops.permute(draw.input((2, 16, 9, 9), dtype), (0, 2, 3, 1))
    y = _conv(draw, ops.maximum(_conv(draw, x, 24, 3), 0), 16, 1)
    return ops.permute(ops.maximum(x + y, 0), (0, 3, 1, 2))


def _squeeze_and_excite(draw: Draw, dtype: DType) -> Node:
    x = _conv(draw, draw.input((2, 6, 6, 8), dtype), 16, 1)
    pooled = ops.reduce(x, "sum", [1, 2], keep=True) / 36
    return x / (1 + ops.pointwise("exp", -_conv(draw, pooled, 16, 1)))


def _transformer_layer(draw: Draw, dtype: DType) -> Node:
    x = draw.input((2, 19, 32), dtype)
    normal = ops.norm(x, 1e-5, center=True) * draw.weight((32,), dtype)
    q, k, v = (ops.permute(ops.reshape(_linear(draw, normal, 32), (2, 19, 2, 16)), (0, 2, 1, 3)) for _ in range(3))
    mixed = ops.cast(ops.attention(q, k, v, 0.25), dtype)
    x = x + _linear(draw, ops.reshape(ops.permute(mixed, (0, 2, 1, 3)), x.shape), 32)
    hidden = _linear(draw, x, 48)
    return x + _linear(draw, hidden * 0.5 * (1 + ops.pointwise("erf", hidden * 0.5**0.5)), 32)


def _shared_result(draw: Draw) -> list[Node]:
    """A product that is an output and also has readers, one of them transposed."""
    y = ops.matmul(draw.input((12, 7)), draw.weight((7, 12)))
    return [ops.maximum(y, 0), y, y + ops.permute(y, (1, 0)), ops.narrow(y, 1, 3, 5)]


def _long_chain(draw: Draw) -> Node:
    """More operands and steps than one fused kernel is likely to hold."""
    x = draw.input((5, 13))
    for _ in range(24):
        x = ops.pointwise("tanh", x * 0.5 + draw.input((13,)))
    return x


def _long_lived_values(draw: Draw) -> Node:
    values = [draw.input((10, 16))]
    for _ in range(6):
        values.append(ops.softmax(_linear(draw, values[-1], 16), -1))
    return ops.concat([early * late for early, late in zip(values, reversed(values), strict=True)], 1)


def _computed_indices(draw: Draw) -> Node:
    scores = draw.input((6, 20))
    best = ops.narrow(ops.argsort(scores, -1, descending=True), 1, 0, 3)
    return ops.gather(draw.weight((20, 4)), best, 0) * ops.reshape(ops.gather_elements(scores, best, 1), (6, 3, 1))


def cases() -> Iterator[Case]:
    for build in (_residual_block, _squeeze_and_excite, _transformer_layer):
        yield from family(f"graph-{build.__name__[1:]}", build, by_name(frozenset({FLOAT16, FLOAT32})))
    for plain in (_shared_result, _long_chain, _long_lived_values, _computed_indices):
        yield Case(f"graph-{plain.__name__[1:]}", plain)
