"""What lowerings of every subject use."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from devfw.errors import ProgramError
from devfw.ir import Node, ops
from devfw.ir.dtypes import BOOL, INT32, Array, DType
from devfw.ir.node import Scalar, Shape
from devfw.lowering.table import Lowering, lowers

Operand: TypeAlias = Node | Scalar
Ints: TypeAlias = Sequence[int]

# Tables of positions and pieces are made at once, unlike tensors, so a damaged size must not reach them.
_LONGEST_TABLE = 2**28
_MOST_PIECES = 2**16


def full_name(name: str) -> str:
    """Here "add.Tensor" stands for "aten.add.Tensor", and "relu" for "aten.relu.default"."""
    return f"aten.{name}" if "." in name else f"aten.{name}.default"


def aten(*names: str) -> Callable[[Lowering], Lowering]:
    return lowers(*map(full_name, names))


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ProgramError(problem)


def axis_of(x: Node, dim: int, *, extra: int = 0) -> int:
    """`dim` counted from the front, among `extra` more axes than `x` has. As in torch, a scalar has an axis 0."""
    rank = max(x.ndim + extra, 1)
    if not -rank <= dim < rank:
        raise ProgramError(f"{x} has no axis {dim}")
    return int(dim) % rank  # A number that varies would not be found again in a set.


def replaced(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def at_least_1d(x: Node) -> Node:
    return x if x.ndim else ops.reshape(x, (1,))


def along(vector: Node, axis: int, rank: int) -> Node:
    """`vector` shaped to broadcast along one axis of a tensor of that rank."""
    return ops.reshape(vector, replaced((1,) * rank, axis % rank, vector.size))


def positions(count: int) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    require(0 <= count <= _LONGEST_TABLE, f"a range of {count} entries is impossible")
    return np.arange(count, dtype=np.int64)


def progression(start: Scalar, step: Scalar, count: int) -> Array:
    return start + step * positions(count)


def pieces(count: int) -> range:
    """The range of a loop that makes nodes in each turn."""
    require(count <= _MOST_PIECES, f"{count} pieces or steps are more than the limit of {_MOST_PIECES}")
    return range(count)


def iota(count: int, dtype: DType = INT32) -> Node:
    require(0 <= count <= _LONGEST_TABLE, "the range has an impossible number of entries")
    return ops.table((count,), dtype, positions, count)


def per_axis(values: Ints | int, rank: int) -> Shape:
    """torch lets one number stand for every spatial axis."""
    values = (values,) if isinstance(values, int) else tuple(values)
    require(len(values) in (1, rank), f"{list(values)} does not give one number for each of {rank} axes")
    return values * rank if len(values) == 1 else values


def equal(a: Operand, b: Operand) -> Node:
    return ops.pointwise("eq", a, b)


def truth(x: Node) -> Node:
    return ops.cast(x, BOOL)


def clip(x: Node, low: Operand, high: Operand) -> Node:
    return ops.minimum(ops.maximum(x, low), high)


def select(x: Node, axis: int, index: int) -> Node:
    return ops.reshape(ops.narrow(x, axis, index, 1), replaced(x.shape, axis % x.ndim))


def _unary(op: str) -> Callable[[Node], Node]:
    return lambda x: ops.pointwise(op, x)


absolute, floor, sqrt, isnan = map(_unary, ("abs", "floor", "sqrt", "isnan"))
exp, expm1, log, log1p = map(_unary, ("exp", "expm1", "log", "log1p"))
sin, cos, tanh, erf = map(_unary, ("sin", "cos", "tanh", "erf"))
