"""Comparisons, bit operations and selection."""

import functools
import math
import operator
from collections.abc import Callable

from devfw.ir import Node, ops
from devfw.ir.dtypes import BOOL, FLOATS, INT32
from devfw.lowering.aten.common import Operand, absolute, aten, equal, isnan, truth
from devfw.lowering.aten.promotion import as_tensor, elementwise, result_type

Binary = Callable[[Node, Node], Node]


def _compare(relation: Binary, a: Operand, b: Operand) -> Node:
    dtype = result_type(a, b)
    a, b = as_tensor(a, dtype), as_tensor(b, dtype)
    return relation(ops.cast(a, INT32), ops.cast(b, INT32)) if dtype == BOOL else relation(a, b)


def _bitwise(op: str, a: Operand, b: Operand) -> Node:
    dtype = result_type(a, b)
    return ops.pointwise(op, as_tensor(a, dtype), as_tensor(b, dtype))


def _logical(op: str, a: Node, b: Node) -> Node:
    return ops.pointwise(op, truth(a), truth(b))


_RELATIONS: dict[str, Binary] = {
    "eq": equal,
    "ne": lambda a, b: ~equal(a, b),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
}
for _name, _relation in _RELATIONS.items():
    aten(f"{_name}.Tensor", f"{_name}.Scalar")(functools.partial(_compare, _relation))

for _op in ("and", "or", "xor"):
    _names = [f"bitwise_{_op}.{overload}" for overload in ("Tensor", "Scalar", "Scalar_Tensor")]
    aten(*_names, f"__{_op}__.Tensor", f"__{_op}__.Scalar")(functools.partial(_bitwise, _op))
    aten(f"logical_{_op}")(functools.partial(_logical, _op))

for _op, _side in (("shl", "left"), ("shr", "right")):
    _names = [f"bitwise_{_side}_shift.{overload}" for overload in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")]
    _names += [f"__{_side[0]}shift__.{overload}" for overload in ("Tensor", "Scalar")]
    elementwise(*_names, operands=2)(functools.partial(ops.pointwise, _op))


@aten("bitwise_not")
def bitwise_not(x: Node) -> Node:
    return ~x


@aten("logical_not")
def logical_not(x: Node) -> Node:
    return ~truth(x)


@aten("isnan")
def is_nan(x: Node) -> Node:
    return isnan(x) if x.dtype in FLOATS else ops.full(x.shape, False, BOOL)


@aten("isinf")
def is_infinite(x: Node) -> Node:
    return equal(absolute(x), math.inf) if x.dtype in FLOATS else ops.full(x.shape, False, BOOL)


@aten("where.self", "where.ScalarSelf", "where.ScalarOther", "where.Scalar")
def where(condition: Node, a: Operand, b: Operand) -> Node:
    dtype = result_type(a, b)
    return ops.where(truth(condition), as_tensor(a, dtype), as_tensor(b, dtype))


@aten("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(x: Node, mask: Node, value: Operand) -> Node:
    return ops.where(truth(mask), as_tensor(value, x.dtype), x)
