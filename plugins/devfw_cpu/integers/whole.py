"""Proving that a node holds only whole numbers, and between which bounds."""

import math
from typing import NamedTuple

import numpy as np

from devfw.ir import Constant, Node, ops, opset
from devfw.ir.dtypes import FLOAT32, FLOAT64, INTEGERS, Array, DType

_REACH = 12  # Ops to look back through. The longest way to write a quantization has fewer.
_LARGEST_READ = 1 << 19  # Elements of a constant whose values are looked at.


class Bounds(NamedTuple):
    low: float
    high: float

    @staticmethod
    def of(dtype: DType) -> "Bounds":
        return Bounds(np.iinfo(dtype).min, np.iinfo(dtype).max)

    def within(self, other: "Bounds") -> bool:
        return other.low <= self.low and self.high <= other.high


_EXACT_IN_FLOAT = Bounds(-(2**24), 2**24)


def whole_bounds(node: Node, reach: int = _REACH) -> Bounds | None:
    """None if the node may hold a fraction. A NaN is not counted."""
    if node.dtype not in (FLOAT32, FLOAT64, *INTEGERS):
        return None
    found = _by_op(node, reach - 1) if reach else None
    if node.dtype in INTEGERS:
        return found if found and found.within(Bounds.of(node.dtype)) else Bounds.of(node.dtype)
    return found and (found if found.within(_EXACT_IN_FLOAT) else _outside_exact(found))


def _outside_exact(bounds: Bounds) -> Bounds:
    """A float may round a large bound, but not across a smaller one."""
    low, high = _EXACT_IN_FLOAT
    return Bounds(
        -math.inf if bounds.low < low else min(bounds.low, high),
        math.inf if bounds.high > high else max(bounds.high, low),
    )


def _by_op(node: Node, reach: int) -> Bounds | None:
    if isinstance(node, Constant):
        return _value_bounds(node.value) if 0 < node.size <= _LARGEST_READ else None
    if node.op == "cast" or node.op in opset.VIEWS:
        return whole_bounds(node.inputs[0], reach)
    if node.op == "round":
        return _clip_bounds(node.inputs[0])
    if node.op not in ("add", "sub", "maximum", "minimum", "where"):
        return None
    if not (a := whole_bounds(node.inputs[-2], reach)) or not (b := whole_bounds(node.inputs[-1], reach)):
        return None
    if node.op == "add":
        return Bounds(a.low + b.low, a.high + b.high)
    if node.op == "sub":
        return Bounds(a.low - b.high, a.high - b.low)
    if node.op == "where":
        return Bounds(b.low if _is_floor(node) else min(a.low, b.low), max(a.high, b.high))
    pick = max if node.op == "maximum" else min
    return Bounds(pick(a.low, b.low), pick(a.high, b.high))


def _value_bounds(values: Array) -> Bounds | None:
    is_whole = (np.isfinite(values) & (values == np.round(values))).all()
    return Bounds(values.min().item(), values.max().item()) if is_whole else None


def _clip_bounds(x: Node) -> Bounds:
    """Of `x` once it is rounded."""
    if x.op == "minimum" and x.inputs[0].op == "maximum":
        low, high = ops.scalar_value(x.inputs[0].inputs[1]), ops.scalar_value(x.inputs[1])
        if low is not None and high is not None and -math.inf < low <= high < math.inf:
            return Bounds(round(low), round(high))
    return Bounds(-math.inf, math.inf)


def _is_floor(where: Node) -> bool:
    """Whether this is `where(low < x, minimum(x, high), low)`: a clip that takes NaN to `low`."""
    condition, chosen, other = where.inputs
    if condition.op != "lt" or chosen.op != "minimum" or chosen.inputs[0] is not condition.inputs[1]:
        return False
    low = ops.scalar_value(other)
    high = ops.scalar_value(chosen.inputs[1])
    return low is not None and high is not None and low == ops.scalar_value(condition.inputs[0]) and low <= high
