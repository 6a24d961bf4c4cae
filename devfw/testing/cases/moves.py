"""Cases of views, and of ops that copy elements."""

from collections.abc import Callable, Iterator

import numpy as np

from devfw.ir import Node, dtypes, ops
from devfw.ir.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, INT32, INT64, DType
from devfw.ir.node import Shape
from devfw.testing.cases.case import Case, Draw, by_name, family

_VIEWS: dict[str, tuple[Shape, Callable[[Node], Node]]] = {
    "reshape": ((3, 4, 5), lambda x: ops.reshape(x, (10, 6))),
    "reshape-to_scalar": ((1, 1), lambda x: ops.reshape(x, ())),
    "reshape-of_permute": ((6, 10), lambda x: ops.reshape(ops.permute(x, (1, 0)), (4, 15))),
    "reshape-of_expand": ((3, 1, 2), lambda x: ops.reshape(ops.expand(x, (3, 5, 2)), (5, 6))),
    "permute-matrix": ((67, 130), lambda x: ops.permute(x, (1, 0))),
    "permute-channels_last": ((2, 3, 9, 8), lambda x: ops.permute(x, (0, 2, 3, 1))),
    "permute-rank8": ((2, 3, 2, 3, 2, 2, 3, 2), lambda x: ops.permute(x, range(7, -1, -1))),
    "expand": ((3, 1, 5, 1), lambda x: ops.expand(x, (2, 3, 4, 5, 6))),
    "slice-offset": ((5, 19), lambda x: ops.narrow(x, 1, 3, 12)),
    "slice-step": ((11, 4), lambda x: ops.strided_slice(x, 0, 1, 4, 3)),
    "slice-backwards": ((4, 13), lambda x: ops.strided_slice(ops.flip(x, 0), 1, 11, 6, -2)),
}
_GATHERS = {
    "embedding": ((50, 24), (3, 7), 0, INT64),
    "middle": ((3, 9, 5), (2, 2), 1, INT32),
    "last": ((6, 33), (40,), 1, INT64),
    "scalar_index": ((4, 5), (), 0, INT64),
}


def _view(draw: Draw, shape: Shape, view: Callable[[Node], Node]) -> Node:
    return view(draw.input(shape))


def _views_of(draw: Draw, dtype: DType) -> Node:
    """Odd sizes, so that narrow types end in the middle of a word."""
    x = ops.strided_slice(ops.permute(draw.input((7, 3, 5), dtype), (2, 0, 1)), 1, 5, 3, -2)
    return ops.expand(ops.reshape(x, (9, 1, 5)), (9, 3, 5))


def _concat_of(draw: Draw, dtype: DType) -> Node:
    return ops.concat([draw.input((3, 1), dtype), draw.weight((3, 2), dtype), draw.input((3, 4), dtype)], 1)


def _concat(draw: Draw, shape: Shape, axis: int, count: int) -> Node:
    parts = [draw.input(shape) for _ in range(count)]
    return ops.concat([*parts, ops.flip(parts[0], 0), parts[0]], axis)


def _pad_of(draw: Draw, dtype: DType) -> Node:
    value = -np.inf if dtype in FLOATS else 2**40 + 1 if dtype == INT64 else 1
    return ops.pad(draw.input((2, 3, 5), dtype), [(0, 1), (2, 0), (1, 3)], value)


def _gather(draw: Draw, shape: Shape, picked: Shape, axis: int, index_type: DType, dtype: DType = FLOAT32) -> Node:
    return ops.gather(draw.input(shape, dtype), draw.indices(picked, shape[axis], index_type), axis)


def _gather_of(draw: Draw, dtype: DType) -> Node:
    return ops.gather(draw.weight((9, 3), dtype), draw.indices((5,), 9), 0)


def _gather_by_constant(draw: Draw) -> Node:
    return ops.gather(draw.input((4, 6)), ops.constant([5, 0, 0, 3], INT64), 1)


def _gather_elements(draw: Draw, dtype: DType, axis: int = 1, index_type: DType = INT64) -> Node:
    x = draw.input((3, 6, 5), dtype)
    return ops.gather_elements(
        x, draw.indices((*x.shape[:axis], 7, *x.shape[axis + 1 :]), x.shape[axis], index_type), axis
    )


def _scatter(draw: Draw, dtype: DType, combine: str = "replace", axis: int = 0) -> Node:
    """More updates than places, so some collide."""
    x = draw.input((5, 3), dtype)
    shape = (9, 3) if axis == 0 else (5, 9)
    return ops.scatter(
        x, draw.indices(shape, x.shape[axis], INT32 if axis else INT64), draw.input(shape, dtype), axis, combine
    )


def _scatter_long(draw: Draw, dtype: DType, combine: str, lines: int = 3) -> Node:
    """Enough updates for a backend to apply them at once. Wide sums carry between words, and NaN wins an extreme."""
    x, updates = draw.values((60, 3), dtype), draw.values((300, 3), dtype)
    if dtype == INT64:
        updates *= 2**31 - 1
    elif dtype in FLOATS and combine in ("maximum", "minimum"):
        x[0], updates[7], updates[8] = -np.nan, np.nan, -np.nan
    indices = ops.expand(draw.indices((300, lines), 50), updates.shape)
    return ops.scatter(draw.given(x, dtype), indices, draw.given(updates, dtype), 0, combine)


def _scatter_rows(draw: Draw, dtype: DType) -> list[Node]:
    """The operand is returned too, so it must not be overwritten."""
    x = draw.input((2, 12, 7), dtype)
    rows = ops.expand(draw.given(draw.random.permutation(12)[:3, None], INT64), (2, 3, 7))
    return [ops.scatter(x, rows, draw.input(rows.shape, dtype), 1, unique=True), ops.flip(x, 1)]


def cases() -> Iterator[Case]:
    every = by_name(dtypes.ALL)
    for name, args in _VIEWS.items():
        yield Case(name, _view, args, exact=True)
    yield from family("views", _views_of, every, exact=True)
    yield from family("concat", _concat_of, every, exact=True)
    concats = {"first_axis": ((3, 8), 0, 2), "middle_axis": ((2, 3, 4), 1, 2), "many_parts": ((2, 3), 1, 40)}
    yield from family("concat", _concat, concats, exact=True)
    yield from family("pad", _pad_of, every, exact=True)
    yield from family("gather", _gather, _GATHERS, exact=True)
    yield from family("gather", _gather_of, every, exact=True)
    yield Case("gather-constant_indices", _gather_by_constant, exact=True)
    axes = {"first_axis": (FLOAT32, 0, INT32), "last_axis": (FLOAT32, 2, INT64)}
    yield from family("gather_elements", _gather_elements, every | axes, exact=True)
    yield from family("scatter", _scatter, every | {"last_axis": (FLOAT32, "replace", 1)}, exact=True)
    yield from family("scatter-unique", _scatter_rows, by_name(frozenset({BOOL, dtypes.FLOAT16, FLOAT32})), exact=True)
    for combine in ("add", "mul", "maximum", "minimum"):
        variants = {dtype.name: (dtype, combine) for dtype in (INT32, INT64, FLOAT32, FLOAT64)}
        yield from family(f"scatter-{combine}", _scatter, variants)
    for combine in ("add", "maximum", "minimum"):
        variants = {dtype.name: (dtype, combine) for dtype in (INT32, INT64, FLOAT32)}
        yield from family(f"scatter-{combine}-long", _scatter_long, variants)
    replacing = {"elements": (FLOAT32, "replace"), "rows": (dtypes.FLOAT16, "replace", 1)}
    yield from family("scatter-long", _scatter_long, replacing, exact=True)
