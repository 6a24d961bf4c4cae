"""Small tensors whose values follow from constants and sizes alone.

ONNX computes shapes with the ops that it has for any tensor. They are lowered like any others, and an op that needs a
shape works it out here, from the nodes. A size that varies stays an expression, and the nodes are then never run.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devfw import sizes
from devfw.ir import Constant, Node, dtypes, meaning, ops, opset
from devfw.ir.dtypes import INT32, INT64, Array, DType
from devfw.ir.node import Shape, ancestors

_MOST_ELEMENTS = 64  # Of a tensor that is followed. The pads of the highest rank have 32.
_MOVES = opset.VIEWS | {"concat", "gather", "gather_elements"}
_FOLLOWED = _MOVES | opset.POINTWISE | {"size", "reduce"}

# On sizes these keep to polynomials and guards, which is what lets two ways to one size cancel.
_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "eq", "lt", "le")},
    "sum": operator.add,
    "prod": operator.mul,
    "maximum": max,
    "max": max,
    "minimum": min,
    "min": min,
}
_EXACT_IF_POSITIVE = {"div": operator.floordiv, "rem": operator.mod}


def numbers(x: Node) -> tuple[Any, ...] | None:
    """The elements of `x` in row-major order, or None if they depend on data."""
    if not x.size:
        return ()
    if isinstance(x, Constant) and x.size <= 2**16:
        return tuple(ops.widen(x).value.ravel().tolist())  # type: ignore[attr-defined]
    nodes = ancestors([x], lambda node: node.inputs if _is_followed(node) else ())
    if not all(map(_is_followed, nodes)):
        return None
    values: dict[Node, Array] = {}
    for node in nodes:
        values[node] = _value(node, [values[part] for part in node.inputs])
    return tuple(values[x].flat)


def tensor(values: Sequence[Any], shape: Shape, dtype: DType = INT64) -> Node:
    """The inverse of `numbers`."""
    if not sizes.varies(values):
        return ops.constant(np.reshape(values, shape), dtype)
    return ops.reshape(ops.concat([ops.full((1,), value, dtype) for value in values], 0), shape)


def settled(x: Node) -> Node:
    """`x`, as a constant if it is a fixed part of a shape whose other parts vary. Patterns look for constants."""
    values = numbers(x) if x.dtype in (INT32, INT64) and not isinstance(x, Constant) and _is_followed(x) else None
    return x if values is None or sizes.varies(values) else tensor(values, x.shape, x.dtype)


def _is_followed(node: Node) -> bool:
    if sizes.varies(node.shape) or node.size > _MOST_ELEMENTS:
        return False
    return isinstance(node, Constant) or (node.op in _FOLLOWED and node.attrs.get("kind", "sum") in _EXACT)


def _objects(values: Sequence[Any], shape: Shape) -> Array:
    return np.fromiter(values, object, len(values)).reshape(shape)


def _value(node: Node, operands: list[Array]) -> Array:
    if isinstance(node, Constant):
        return dtypes.convert(node.value, dtypes.widened(node.dtype)).astype(object)
    if node.op == "size":
        return _objects([node.attrs["value"]], ())
    if node.op in _MOVES:
        return _moved(node, operands)
    if node.op == "reduce":
        rows = operands[0].reshape(node.size, -1)
        return _objects([functools.reduce(_EXACT[node.attrs["kind"]], row) for row in rows], node.shape)
    columns = (np.broadcast_to(x, node.shape).flat for x in operands)
    return _objects([_pointwise(node, *elements) for elements in zip(*columns, strict=True)], node.shape)


def _moved(node: Node, operands: list[Array]) -> Array:
    """The op moves the positions of the elements, which are plain integers."""
    count = len(operands) if node.op == "concat" else 1
    pool = np.concatenate([x.ravel() for x in operands[:count]])
    places = iter(range(pool.size))
    sources = [np.fromiter(places, INT64, x.size).reshape(x.shape) for x in operands[:count]]
    indices = [x.astype(INT64) for x in operands[count:]]
    found = meaning.apply(Node(node.op, (), node.attrs, node.shape, INT64), *sources, *indices)
    return _objects(list(pool[found.ravel()]), node.shape)


def _pointwise(node: Node, *elements: Any) -> Any:
    op, source = node.op, node.inputs[-1].dtype
    if op == "where":
        return elements[1] if elements[0] else elements[2]
    if source in (INT32, INT64) and sizes.varies(elements):
        if op in _EXACT:
            return _EXACT[op](*elements)
        if op in _EXACT_IF_POSITIVE and elements[0] >= 0 and elements[1] > 0:
            return _EXACT_IF_POSITIVE[op](*elements)
        if op == "cast" and (node.dtype == INT64 or (node.dtype == INT32 and -(2**31) <= elements[0] < 2**31)):
            return elements[0]
    return sizes.apply(_in_numpy, op, source.name, node.dtype.name, *elements)


def _in_numpy(op: str, source: str, target: str, *elements: Any) -> Any:
    operands = [np.array(element, dtypes.BY_NAME[source]) for element in elements]
    result = meaning.apply(Node(op, (), {}, (), dtypes.BY_NAME[target]), *operands)
    return dtypes.convert(result, dtypes.widened(result.dtype)).item()
