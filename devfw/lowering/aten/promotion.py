"""torch's rules for the type of a result."""

import functools
from collections.abc import Callable
from typing import Any

from devfw.ir import Node, dtypes, ops
from devfw.ir.dtypes import BOOL, FLOAT32, FLOATS, INT8, INT16, INT32, INT64, UINT8, DType
from devfw.lowering.aten.common import Operand, aten
from devfw.lowering.table import Lowering

_NUMBER_TYPES = {bool: BOOL, int: INT64, float: FLOAT32}


def _category(dtype: DType) -> int:
    return 2 if dtype in FLOATS else int(dtype != BOOL)


def promote_types(a: DType, b: DType) -> DType:
    if {a, b} == {UINT8, INT8}:
        return INT16
    if {a, b} == dtypes.HALVES:
        return FLOAT32
    return max(a, b, key=lambda dtype: (_category(dtype), dtype.itemsize))


def result_type(*operands: Operand) -> DType:
    """Tensors with axes decide. Tensors without, then numbers, count only where they are of a higher category."""
    ranked = [
        (_category(x.dtype), 2 if x.ndim else 1, x.dtype)
        if isinstance(x, Node)
        else (_category(_NUMBER_TYPES[x.__class__]), 0, _NUMBER_TYPES[x.__class__])
        for x in operands
    ]
    top = max(entry[:2] for entry in ranked)
    return functools.reduce(promote_types, {entry[2] for entry in ranked if entry[:2] == top})


def floating(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else FLOAT32


def as_tensor(x: Operand, dtype: DType) -> Node:
    return ops.cast(x, dtype) if isinstance(x, Node) else ops.constant(x, dtype)


def for_arithmetic(x: Operand, dtype: DType) -> Node:
    """`x` ready for arithmetic whose result is rounded to `dtype`. A lone number skips the rounding to a half."""
    wide = INT32 if dtype == BOOL else dtypes.widened(dtype)
    if dtype in FLOATS and not (isinstance(x, Node) and x.ndim):
        return as_tensor(x, wide)
    return ops.cast(as_tensor(x, dtype), wide)


def elementwise(*names: str, operands: int = 1, to_float: bool = False) -> Callable[[Lowering], Lowering]:
    """Enter a formula in the table. Its first `operands` arguments arrive as nodes of one arithmetic type, or None.

    The result is rounded to the promoted type, which `to_float` makes a float. The formula itself stays as it is, so
    that others can build on it with no rounding in between.
    """

    def enter(formula: Lowering) -> Lowering:
        @aten(*names)
        def lower(*args: Any) -> Node:
            dtype = result_type(*(x for x in args[:operands] if x is not None))
            dtype = floating(dtype) if to_float else dtype
            nodes = [None if x is None else for_arithmetic(x, dtype) for x in args[:operands]]
            return ops.cast(formula(*nodes, *args[operands:]), dtype)

        return formula

    return enter
