"""Complex tensors, which the IR lacks. While a method is lowered, each is a pair of real nodes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from devfw.errors import ProgramError, Unsupported
from devfw.ir import Node, dtypes, ops
from devfw.ir.dtypes import FLOAT32, FLOAT64, Array, DType
from devfw.ir.node import Shape
from devfw.lowering.table import TABLE, lowers

PART_TYPES: dict[DType, DType] = {np.dtype(np.complex64): FLOAT32, np.dtype(np.complex128): FLOAT64}
COMPLEX_TYPES = {part: whole for whole, part in PART_TYPES.items()}
LOWERED_TYPES = dtypes.ALL | PART_TYPES.keys()

# The calls that may take or give complex values, each with its meaning where an argument is one.
ON_COMPLEX: dict[str, Callable[..., Any]] = {}

NUMBER = "operator.complex"  # (real, imaginary) -> a Python complex, which no argument of a call can be
lowers(NUMBER)(complex)


@dataclass(frozen=True, eq=False, repr=False)
class Complex:
    """The parts have one shape and one type. `source` is the node that they were unpacked from, if any."""

    real: Node
    imag: Node
    source: Node | None = None

    @staticmethod
    def unpacked(pairs: Node) -> Complex:
        if pairs.shape[-1:] != (2,) or pairs.dtype not in COMPLEX_TYPES:
            raise ProgramError(f"complex numbers are pairs of float32 or float64 on the last axis, and not {pairs}")
        real, imag = (ops.reshape(ops.narrow(pairs, -1, part, 1), pairs.shape[:-1]) for part in (0, 1))
        return Complex(real, imag, pairs)

    def packed(self) -> Node:
        """The parts side by side on a last axis, as they lie in an array."""
        if self.source is not None:
            return self.source
        return ops.concat([ops.reshape(part, (*self.shape, 1)) for part in (self.real, self.imag)], -1)

    @property
    def shape(self) -> Shape:
        return self.real.shape

    @property
    def ndim(self) -> int:
        return self.real.ndim

    @property
    def size(self) -> int:
        return self.real.size

    @property
    def dtype(self) -> DType:
        return COMPLEX_TYPES[self.real.dtype]

    def each(self, function: Callable[..., Node], *args: Any) -> Complex:
        return Complex(function(self.real, *args), function(self.imag, *args))

    def move_axis(self, axis: int, to: int) -> Complex:
        """Parts that lie side by side stay so."""
        if self.source is None:
            return self.each(ops.move_axis, axis, to)
        return Complex.unpacked(ops.move_axis(self.source, axis % self.ndim, to % self.ndim))

    def conjugate(self) -> Complex:
        return Complex(self.real, -self.imag)

    def __mul__(self, other: Complex | Node | float) -> Complex:
        if not isinstance(other, Complex):
            return Complex(self.real * other, self.imag * other)
        return Complex(self.real * other.real - self.imag * other.imag, self.real * other.imag + self.imag * other.real)

    def __repr__(self) -> str:
        return f"<{self.dtype}{list(self.shape)}>"


def as_pairs(array: Array) -> Array:
    """A view of a complex array as a real one."""
    return array[..., None].view(PART_TYPES[array.dtype])


def constant(array: Array, key: str) -> Node | Complex:
    if array.dtype in PART_TYPES:
        return Complex.unpacked(ops.constant(as_pairs(array), key=key))
    return ops.constant(array, key=key)


def placeholder(shape: Shape, dtype: DType) -> Node | Complex:
    if dtype in PART_TYPES:
        return Complex.unpacked(ops.placeholder((*shape, 2), PART_TYPES[dtype]))
    return ops.placeholder(shape, dtype)


def nodes_of(values: list[Any]) -> list[Node]:
    each = ((x.real, x.imag) if isinstance(x, Complex) else (x,) for x in values)
    return [node for parts in each for node in parts if isinstance(node, Node)]


def is_complex(value: Any) -> bool:
    """Whether `value` is a complex tensor, number or type, or a tuple that holds one."""
    if isinstance(value, tuple):
        return any(map(is_complex, value))
    return isinstance(value, Complex | complex) or (isinstance(value, np.dtype) and value in PART_TYPES)


def lowering_of(name: str, args: tuple[Any, ...]) -> Callable[..., Any]:
    """What a call of the table means for these arguments. Control flow only hands its values on."""
    if name.startswith(("higher_order.", "unrolled:higher_order.")) or not is_complex(args):
        return TABLE[name]
    if name not in ON_COMPLEX:
        raise Unsupported("devfw has no lowering for it on complex numbers")
    return ON_COMPLEX[name]
