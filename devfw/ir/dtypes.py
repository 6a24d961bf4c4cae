"""The scalar types.

Arithmetic happens in bool, int32, int64, float32 and float64 alone. The narrower *storage* types only move and cast,
which spares every backend a kernel for each of them.
"""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

Array: TypeAlias = npt.NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

INTEGERS = frozenset({UINT8, INT8, INT16, INT32, INT64})
HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
ALL = INTEGERS | FLOATS | {BOOL}
BY_NAME = {dtype.name: dtype for dtype in ALL}

_WIDER = {UINT8: INT32, INT8: INT32, INT16: INT32, FLOAT16: FLOAT32, BFLOAT16: FLOAT32}


def widened(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is done."""
    return _WIDER.get(dtype, dtype)


def convert(array: Array, dtype: DType) -> Array:
    """Cast as torch does: floats truncate towards zero, integers wrap, and too large a float becomes infinite."""
    if array.dtype == dtype:
        return array
    with np.errstate(all="ignore"):
        if array.dtype in FLOATS and dtype in INTEGERS:
            array = array.astype(widened(array.dtype)).astype(INT64)
        return array.astype(dtype)
