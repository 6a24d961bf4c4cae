"""Whether a backend's result agrees with the reference's."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from devfw.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, Array, DType

# For halves, a few roundings. For float32, room for another order of summation and for a GPU's exp and log.
_TOLERANCE = {FLOAT64: 1e-9, FLOAT32: 1e-4, FLOAT16: 4e-3, BFLOAT16: 3e-2}


def tolerance_of(types: Iterable[DType]) -> float:
    """The relative error to allow in a result that passed through these types."""
    return max((_TOLERANCE.get(dtype, 0.0) for dtype in types), default=0.0)


def mismatch(actual: Array, expected: Array, tolerance: float, floor: float | None = None) -> str | None:
    """How `actual` differs, or None if it agrees. Integers, NaN and infinities must match exactly.

    A float may be off by `tolerance * (abs(expected) + floor)`. The floor allows for cancellation, and is by default
    the root mean square of the expected values.
    """
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"it is {actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    if expected.dtype in FLOATS:
        with np.errstate(all="ignore"):
            actual, expected = actual.astype(FLOAT64), expected.astype(FLOAT64)
            if floor is None:
                finite = expected[np.isfinite(expected)]
                floor = float(np.sqrt(np.mean(finite * finite))) if finite.size and tolerance else 0.0
            wrong = ~np.isclose(actual, expected, rtol=tolerance, atol=tolerance * floor, equal_nan=True)
    else:
        wrong = actual != expected
    if not np.any(wrong):
        return None
    first = tuple(map(int, np.unravel_index(np.argmax(wrong), expected.shape)))
    return (
        f"{np.count_nonzero(wrong)} of {expected.size} elements differ; "
        f"the first, at {list(first)}, is {actual[first]} and should be {expected[first]}"
    )


def relative_error(actual: Array, expected: Array) -> float:
    """The L2 norm of the difference over that of `expected`. It is infinite if a NaN or an infinity differs."""
    with np.errstate(all="ignore"):
        actual, expected = np.asarray(actual, FLOAT64), np.asarray(expected, FLOAT64)
        finite = np.isfinite(actual) & np.isfinite(expected)
        if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
            return np.inf
        difference = np.linalg.norm(actual[finite] - expected[finite])
        return float(difference and difference / np.linalg.norm(expected[finite]))
