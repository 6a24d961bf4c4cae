"""Cases of the ops that work along rows."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT32, INT64, DType
from devfw.ir.node import Shape
from devfw.testing.cases.case import Case, Draw, family

RowOp = Callable[[Node], Node]

_NUMBERS = (INT32, INT64, FLOAT32, FLOAT64)
# More rows than a GPU's 65,535 workgroups an axis, and a row longer than a software driver's 65,535 loop turns.
_EXTREMES = {"short": (3, 2), "long": (2, 70_001), "many": (70_000, 2)}
_NAN, _INF = np.nan, np.inf
_SPECIAL_ROWS = [
    [-200, -200, -200, -200, -200],
    [1, _NAN, 3, _NAN, -2],
    [-_INF, 0, 1, -_INF, 1],
    [-_INF, -_INF, -_INF, -_INF, -_INF],
    [2, _INF, -1, _INF, 0],
    [500, -500, 499, 0, 500],
]


def _on(draw: Draw, op: RowOp, shape: Shape, dtype: DType = FLOAT32) -> Node:
    return op(draw.input(shape, dtype))


def _on_factors(draw: Draw, op: RowOp, shape: Shape, dtype: DType = FLOAT32) -> Node:
    """Values whose product neither overflows nor vanishes."""
    values = 1 + draw.values(shape) / 20 if dtype in FLOATS else draw.random.choice([1, 1, 1, 1, -1, -1, 2], shape)
    return op(draw.given(values, dtype))


def _on_columns(draw: Draw, op: RowOp) -> Node:
    return op(ops.permute(draw.input((2, 49, 24)), (0, 2, 1)))


def _on_long_columns(draw: Draw, op: RowOp) -> Node:
    return op(ops.permute(draw.input((70_001, 5), INT32), (1, 0)))


def _on_special(draw: Draw, op: RowOp) -> Node:
    return op(draw.given(_SPECIAL_ROWS))


def _on_wide_integers(draw: Draw, op: RowOp, length: int = 41) -> Node:
    return op(draw.given(draw.random.integers(-(2**45), 2**45, (3, length)), INT64))


def _on_offset(draw: Draw, op: RowOp) -> Node:
    """A variance taken as the difference of two sums would cancel here."""
    return op(draw.given(100 + draw.values((3, 64))))


def _on_large_halves(draw: Draw, op: RowOp) -> Node:
    return op(draw.given(np.full((1, 2048), 2e4), FLOAT16))


def _row_cases(name: str, op: RowOp, types: tuple[DType, ...], *, extremes: bool) -> Iterator[Case]:
    build = _on_factors if name.endswith("prod") else _on
    yield from family(name, build, {dtype.name: (op, (2, 3, 133), dtype) for dtype in types})
    yield Case(f"{name}-special", _on_special, (op,), floor=0.01)
    if extremes:
        yield from family(name, build, {variant: (op, shape) for variant, shape in _EXTREMES.items()})
        yield Case(f"{name}-columns", _on_columns, (op,))
    if extremes and INT64 in types:
        yield Case(f"{name}-wide_integers", _on_wide_integers, (op,))
        yield Case(f"{name}-long_columns", _on_long_columns, (op,))


def cases() -> Iterator[Case]:
    for kind in ("sum", "prod", "max", "min", "argmax", "argmin"):
        op: RowOp = partial(ops.reduce, kind=kind, axes=[-1])
        yield from _row_cases(f"reduce-{kind}", op, _NUMBERS, extremes=kind in ("sum", "max", "argmax"))
    yield Case("reduce-sum-everything", _on, (lambda x: ops.reduce(x * x, "sum", [0, 1]), (384, 33)))
    yield Case("reduce-sum-two_axes", _on, (partial(ops.reduce, kind="sum", axes=[0, 2], keep=True), (5, 6, 7, 3)))
    for kind in ("sum", "prod", "max", "min"):
        yield from _row_cases(f"scan-{kind}", partial(ops.scan, kind=kind, axis=-1), _NUMBERS, extremes=kind == "sum")
    for order in ("ascending", "descending"):
        op = partial(ops.argsort, axis=-1, descending=order == "descending")
        yield from _row_cases(f"argsort-{order}", op, _NUMBERS, extremes=order == "descending")
    yield Case("argsort-ascending-long_wide_integers", _on_wide_integers, (partial(ops.argsort, axis=-1), 4500))
    floats = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
    yield from _row_cases("softmax", partial(ops.softmax, axis=-1), floats, extremes=True)
    yield from _row_cases("softmax-log", partial(ops.softmax, axis=-1, log=True), floats[2:], extremes=False)
    layer_norm, rms_norm = (partial(ops.norm, eps=1e-2, center=center) for center in (True, False))
    yield from _row_cases("norm-centered", layer_norm, floats, extremes=True)
    yield from _row_cases("norm-rms", rms_norm, floats[2:], extremes=False)
    yield Case("norm-centered-offset", _on_offset, (layer_norm,))
    yield Case("norm-rms-large_halves", _on_large_halves, (rms_norm,))
