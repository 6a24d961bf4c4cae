"""Cases of pointwise ops and casts."""

from collections.abc import Iterator

import numpy as np

from devfw.ir import Node, dtypes, ops, opset
from devfw.ir.dtypes import BOOL, FLOAT32, FLOATS, INT64, INTEGERS, Array, DType
from devfw.ir.node import Shape
from devfw.testing.cases.case import Case, Draw, by_name, family

_EXACT = {"neg", "abs", "floor", "round", "trunc", "maximum", "minimum"}
_FLOOR = 0.01  # With float32's tolerance, an absolute error of 1e-6.
_AWKWARD_FLOATS = [0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 14.0, 100.0, 1e4, np.inf]
_BROADCASTS = {
    "scalars": ((), ()),
    "scalar": ((5, 7), ()),
    "row": ((33, 20), (20,)),
    "column": ((33, 20), (33, 1)),
    "outer": ((17, 1), (1, 13)),
    "middle": ((2, 3, 4, 8), (2, 1, 4, 1)),
    "rank8": ((2, 1, 3, 1, 2, 1, 3, 2), (1, 2, 1, 2, 1, 3, 1, 2)),
    "large": ((257, 1031), (1031,)),
}


def _awkward(dtype: DType) -> Array:
    """The values at which implementations go wrong."""
    if dtype == BOOL:
        return np.array([False, True])
    if dtype in FLOATS:
        return dtypes.convert(np.array([*_AWKWARD_FLOATS, *np.negative(_AWKWARD_FLOATS), np.nan]), dtype)
    limits = np.iinfo(dtype)
    small = [0, 1, -1, 2, -2, 3, -7, 31, 32, 33, 63, 64, 2**24 + 1, 2**40 + 1, -(2**40) - 3]
    return np.array([*(n for n in small if limits.min <= n <= limits.max), limits.min, limits.max], dtype)


def _operand(draw: Draw, awkward: Array) -> Node:
    return draw.given(np.concatenate([awkward.ravel(), draw.values((203,), awkward.dtype)]), awkward.dtype)


def _unary(draw: Draw, op: str, dtype: DType) -> Node:
    return ops.pointwise(op, _operand(draw, _awkward(dtype)))


def _binary(draw: Draw, op: str, dtype: DType) -> Node:
    return ops.pointwise(op, *(_operand(draw, side) for side in np.meshgrid(_awkward(dtype), _awkward(dtype))))


def _near_zero(draw: Draw, op: str) -> Node:
    return ops.pointwise(op, draw.given([1e-10, -1e-7, 1e-5, -1e-3, 0.02, -0.1]))


def _where(draw: Draw, dtype: DType) -> Node:
    a = _operand(draw, _awkward(dtype))
    return ops.where(draw.input((3, *a.shape), BOOL), a, draw.input((3, 1), dtype))


def _cast(draw: Draw, dtype: DType) -> list[Node]:
    """A float that no integer holds has no defined cast, so those go to the other types alone."""
    every = _operand(draw, _awkward(dtype))
    modest = draw.given(draw.random.uniform(-120, 120, 67), dtype) if dtype in FLOATS else every
    others = [other for (other,) in by_name(dtypes.ALL - {dtype}).values()]
    return [ops.cast(modest if other in INTEGERS else every, other) for other in others]


def _rounding(draw: Draw, dtype: DType) -> Node:
    ties = [1 + 2.0**-11, 1 + 3 * 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-8]
    x = draw.given([*ties, 1.0009, 65504, 65519, 65520, -70000, 3.4e38, 1e-5, 6e-8, 2e-8])
    return ops.cast(x, dtype)


def _storage_arithmetic(draw: Draw, dtype: DType) -> Node:
    a, b = draw.input((9, 11), dtype), draw.input((11,), dtype)
    return a * b + a


def _broadcast(draw: Draw, left: Shape, right: Shape) -> Node:
    return draw.input(left) - draw.input(right)


def _with_constants(draw: Draw, dtype: DType) -> Node:
    return (draw.input((6, 10), dtype) * 3 + draw.weight((10,), dtype)) - (2**40 if dtype == INT64 else 7)


def cases() -> Iterator[Case]:
    for table, build in ((opset.UNARY, _unary), (opset.BINARY, _binary)):
        for op, types in table.items():
            variants = {name: (op, dtype) for name, (dtype,) in by_name(types).items()}
            yield from family(op, build, variants, exact=op in _EXACT, floor=_FLOOR)
    for op in ("expm1", "log1p", "tanh", "erf", "sin"):
        yield Case(f"{op}-near_zero", _near_zero, (op,), floor=0.0)
    yield from family("where", _where, by_name(dtypes.ALL), exact=True)
    yield from family("cast", _cast, by_name(dtypes.ALL), exact=True)
    yield from family("cast-rounding_to", _rounding, by_name(dtypes.HALVES), exact=True)
    storage = frozenset(dtype for dtype in dtypes.ALL if dtypes.widened(dtype) != dtype)
    yield from family("arithmetic", _storage_arithmetic, by_name(storage))
    yield from family("broadcast", _broadcast, _BROADCASTS, floor=_FLOOR)
    yield from family("constants", _with_constants, by_name(frozenset({FLOAT32, dtypes.INT32, INT64})))
