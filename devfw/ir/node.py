"""The nodes of a static graph. A node is one op and its one result."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from devfw import sizes
from devfw.errors import ProgramError, Unsupported
from devfw.ir import dtypes
from devfw.ir.dtypes import Array, DType

Shape: TypeAlias = tuple[int, ...]
Scalar: TypeAlias = bool | int | float

MAX_RANK = 32  # Models have at most 8 axes, but lowering may split each of them.
MAX_ELEMENTS = 2**40
_KEPT_BYTES = 1 << 16  # Larger derived constants are recomputed, so the host holds no second copy of the weights.

_serials = itertools.count()


def _operator(op: str, *, swap: bool = False) -> Callable[[Node, Node | Scalar], Node]:
    def apply(self: Node, other: Node | Scalar) -> Node:
        from devfw.ir.ops import pointwise

        return pointwise(op, other, self) if swap else pointwise(op, self, other)

    return apply


def _settled(shape: Shape) -> Shape:
    """`shape` with the sizes pinned that may not vary. An axis of 0 or 1 changes what ops mean, so those are."""
    return tuple(size if sizes.now(size) > 1 and sizes.may_shape(size) else int(size) for size in shape)


class Node:
    """One op applied to `inputs`. Nodes are made by `devfw.ir.ops`, never change, and compare by identity.

    `source` names the op of the user's model that this node came from.
    """

    __slots__ = ("attrs", "dtype", "inputs", "op", "serial", "shape", "size", "source")

    def __init__(self, op: str, inputs: tuple[Node, ...], attrs: Mapping[str, Any], shape: Shape, dtype: DType) -> None:
        if sizes.is_recording():
            shape = _settled(shape)
        self.op, self.inputs, self.attrs, self.shape, self.dtype = op, inputs, attrs, shape, dtype
        self.size = math.prod(shape)
        self.source = ""
        self.serial = next(_serials)  # Inputs exist before their users, so creation order is an execution order.
        if dtype not in dtypes.ALL:
            raise Unsupported(f"tensors of type {dtype} are not supported")
        if len(shape) > MAX_RANK or any(size < 0 for size in shape) or math.prod(filter(None, shape)) > MAX_ELEMENTS:
            raise ProgramError(f"{op} would give a tensor of the impossible shape {list(shape)}")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def varies(self) -> bool:
        """Whether a size in its shape or its attributes differs between calls."""
        return sizes.varies((self.shape, *self.attrs.values()))

    def __repr__(self) -> str:
        return f"<{self.op} {self.dtype}{list(self.shape)}>"

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value: use ops.where, or compare it with None")

    def __neg__(self) -> Node:
        from devfw.ir.ops import pointwise

        return pointwise("neg", self)

    def __invert__(self) -> Node:
        from devfw.ir.ops import pointwise

        return pointwise("not", self)

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)


class Constant(Node):
    """A value known before the run: a weight, a literal, or what a `recipe` node derives from other constants.

    Within one model, equal `key`s mean equal values, whatever the input shapes. A backend that finds the key in its
    store need not ask for `value`, and then nothing is computed.
    """

    __slots__ = ("_value", "key", "recipe")

    def __init__(self, origin: Array | Node, key: str | None = None) -> None:
        super().__init__("constant", (), {}, tuple(origin.shape), origin.dtype)
        self.recipe = origin if isinstance(origin, Node) else None
        self._value = None if isinstance(origin, Node) else origin
        self.key: str = key or _fingerprint(origin)

    @property
    def value(self) -> Array:
        """The array. It may be a strided view, and must not be written to."""
        if self._value is not None:
            return self._value
        from devfw.ir.interpreter import run

        def parts(node: Node) -> Iterable[Node]:
            if isinstance(node, Constant):
                return () if node._value is not None or node.recipe is None else (node.recipe,)
            return node.inputs

        (value,) = run(ancestors([self], parts), {}, [self], parts)
        if value.nbytes <= _KEPT_BYTES:
            self._value = value if value.base is None else value.copy()
        return value


def _fingerprint(origin: Array | Node) -> str:
    digest = hashlib.blake2b(f"{origin.dtype.str}{origin.dtype.type}{origin.shape}".encode(), digest_size=16)
    if isinstance(origin, Node):
        keys = [part.key if isinstance(part, Constant) else _fingerprint(part) for part in origin.inputs]
        digest.update(repr((origin.op, origin.attrs, keys)).encode())
    else:
        digest.update(np.ascontiguousarray(origin).tobytes())
    return digest.hexdigest()


def ancestors(roots: Iterable[Node], parts: Callable[[Node], Iterable[Node]] = lambda node: node.inputs) -> list[Node]:
    """`roots` and all that they depend on, in execution order."""
    found = set(roots)
    pending = list(found)
    while pending:
        for part in parts(pending.pop()):
            if part not in found:
                found.add(part)
                pending.append(part)
    return sorted(found, key=lambda node: node.serial)
