"""Scalars, vectors and pointers whose operators write LLVM instructions."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from devfw.ir import Scalar
from devfw.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT8, DType

if TYPE_CHECKING:
    from devfw_cpu.codegen.function import Function

ADDRESS: DType = np.dtype(np.uint64)
_REAL = frozenset({FLOAT32, FLOAT64})
_NAMES = {ADDRESS: "ptr", BOOL: "i1", FLOAT32: "float", FLOAT64: "double"}


@cache
def type_name(dtype: DType, lanes: int) -> str:
    """Halves travel as their 16 bits, and `convert` gives them meaning."""
    element = _NAMES.get(dtype) or f"i{dtype.itemsize * 8}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(number: Scalar, dtype: DType) -> str:
    if dtype in _REAL:
        return "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    if dtype.itemsize == 2:
        return str(np.array(number, dtype).view(np.int16))
    return str(int(number))


def _arithmetic(real: str, integer: str, *, swap: bool = False) -> Callable[[Value, Operand], Value]:
    neutral = 1 if integer in ("mul", "udiv") else 0 if integer in ("add", "sub", "shl", "ashr") else None
    folds = not swap or integer in ("add", "mul")

    def apply(self: Value, other: Operand) -> Value:
        if self.dtype in _REAL:
            return self.binary(real, other, swap=swap)
        if folds and isinstance(other, int) and other == neutral:
            return self
        return self.binary(integer, other, swap=swap)

    return apply


def _comparison(real: str, integer: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        return self.binary(f"fcmp {real}" if self.dtype in _REAL else f"icmp {integer}", other, BOOL)

    return apply


class Value:
    """`lanes` numbers of one type. A Python number or a scalar beside a vector is repeated to fit.

    `//` and `%` are for indices: neither side is negative, and the divisor is not zero.
    """

    __slots__ = ("code", "depth", "dtype", "lanes", "name", "type")

    def __init__(self, code: Function, name: str, dtype: DType, lanes: int, depth: int) -> None:
        self.code, self.name, self.dtype, self.lanes, self.depth = code, name, dtype, lanes, depth
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a value is known only at run time: use Function.when or Value.select")

    @property
    def is_real(self) -> bool:
        return self.dtype in _REAL

    def like(self, other: Operand) -> Value:
        """`other`, with at least this value's lanes. A Python number also takes its type."""
        if isinstance(other, Value):
            return other.splat(self.lanes) if other.lanes == 1 else other
        return self.code.constant(other, self.dtype, self.lanes)

    def binary(self, instruction: str, other: Operand, dtype: DType | None = None, *, swap: bool = False) -> Value:
        right = self.like(other)
        left = right.like(self)
        if swap:
            left, right = right, left
        return self.code.pure(f"{instruction} {left}, {right.name}", dtype or self.dtype, left.lanes, left, right)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__, __rsub__ = _arithmetic("fsub", "sub"), _arithmetic("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("fdiv", "sdiv"), _arithmetic("fdiv", "sdiv", swap=True)
    __floordiv__, __rfloordiv__ = _arithmetic("", "udiv"), _arithmetic("", "udiv", swap=True)
    __mod__, __rmod__ = _arithmetic("", "urem"), _arithmetic("", "urem", swap=True)
    __and__, __or__, __xor__ = _arithmetic("", "and"), _arithmetic("", "or"), _arithmetic("", "xor")
    __lshift__, __rshift__ = _arithmetic("", "shl"), _arithmetic("", "ashr")
    __lt__, __le__ = _comparison("olt", "slt"), _comparison("ole", "sle")
    __gt__, __ge__ = _comparison("ogt", "sgt"), _comparison("oge", "sge")
    equals, differs = _comparison("oeq", "eq"), _comparison("une", "ne")

    def __neg__(self) -> Value:
        return self.code.pure(f"fneg {self}", self.dtype, self.lanes, self) if self.is_real else 0 - self

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def nonzero(self) -> Value:
        return self.differs(0)

    def is_nan(self) -> Value:
        return self.differs(self)

    def within(self, size: Index) -> Value:
        """Whether this integer lies in [0, size)."""
        return self.binary("icmp ult", size, BOOL)

    def select(self, chosen: Operand, other: Operand) -> Value:
        """`chosen` where this bool is true, else `other`. Two Python numbers are taken as indices."""
        sides = [side for side in (chosen, other) if isinstance(side, Value)] or [self.code.constant(0)]
        lanes = max(self.lanes, *(side.lanes for side in sides))
        model = sides[0].splat(lanes)
        first, second = model.like(chosen), model.like(other)
        return self.code.pure(f"select {self}, {first}, {second}", model.dtype, lanes, self, first, second)

    def at_least(self, bound: Operand) -> Value:
        """The larger of the two, or this value if either is NaN. That is a single instruction on x86."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: Operand) -> Value:
        return (self > bound).select(bound, self)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """An LLVM intrinsic whose operands and result have one type."""
        lanes = max(x.lanes for x in (self, *others) if isinstance(x, Value))
        first = self.splat(lanes)
        operands = [first, *map(first.like, others)]
        suffix = (f"v{lanes}" if lanes > 1 else "") + ("f" if self.is_real else "i") + str(self.dtype.itemsize * 8)
        text = self.code.declare(f"llvm.{name}.{suffix}", first.type, operands)
        return self.code.pure(text, self.dtype, lanes, *operands)

    def multiply_add(self, factor: Operand, addend: Operand) -> Value:
        return self.intrinsic("fmuladd", factor, addend) if self.is_real else self * factor + addend

    def change(self, instruction: str, dtype: DType) -> Value:
        """Apply one of LLVM's conversion instructions."""
        return self.code.pure(f"{instruction} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes, self)

    def bits_as(self, dtype: DType) -> Value:
        return self.change("bitcast", dtype)

    def view(self, dtype: DType) -> Value:
        """The same bits, as more or fewer lanes."""
        lanes = self.lanes * self.dtype.itemsize // dtype.itemsize
        return self.code.pure(f"bitcast {self} to {type_name(dtype, lanes)}", dtype, lanes, self)

    def splat(self, lanes: int) -> Value:
        return self if self.lanes == lanes else join([self], lanes).shuffle([0] * lanes)

    def shuffle(self, positions: Sequence[int], second: Value | None = None) -> Value:
        """The lanes at `positions`, which count on into `second`."""
        second = self if second is None else second
        text = f"shufflevector {self}, {second}, {self.code.vector(positions, INT32)}"
        return self.code.pure(text, self.dtype, len(positions), self, second)

    def lane(self, position: int) -> Value:
        if self.lanes == 1:
            return self
        return self.code.pure(f"extractelement {self}, i32 {position}", self.dtype, 1, self)

    def fold(self, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all the lanes into a scalar, by halves."""
        if self.lanes <= 2:
            return self if self.lanes == 1 else combine(self.lane(0), self.lane(1))
        half = self.lanes // 2
        return combine(self.shuffle(range(half)), self.shuffle(range(half, self.lanes))).fold(combine)

    def sum(self) -> Value:
        return self.fold(Value.__add__)


Operand: TypeAlias = Value | Scalar
Index: TypeAlias = Value | int


def join(scalars: Sequence[Value], lanes: int | None = None) -> Value:
    """The vector that starts with `scalars`."""
    first, lanes = scalars[0], lanes or len(scalars)
    if lanes == 1:
        return first
    result = Value(first.code, "undef", first.dtype, lanes, 0)
    for position, scalar in enumerate(scalars):
        text = f"insertelement {result}, {scalar}, i32 {position}"
        result = first.code.pure(text, first.dtype, lanes, result, scalar)
    return result


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of vectors. Each round exchanges one bit of the row's number with that of the lane's."""
    size, result = len(rows), list(rows)
    for bit in (1 << power for power in range(size.bit_length() - 1)):
        lower = [size + lane - bit if lane & bit else lane for lane in range(size)]
        for row in range(size):
            if not row & bit:
                a, b = result[row], result[row + bit]
                result[row], result[row + bit] = a.shuffle(lower, b), a.shuffle([lane + bit for lane in lower], b)
    return result


def concatenate(vectors: Sequence[Value]) -> Value:
    """One long vector from a power of two of equal ones."""
    if len(vectors) == 1:
        return vectors[0]
    low, high = concatenate(vectors[: len(vectors) // 2]), concatenate(vectors[len(vectors) // 2 :])
    return low.shuffle(range(2 * low.lanes), high)


class Pointer:
    """The address of elements of one type. Adding to it counts in elements, and nothing need be aligned."""

    __slots__ = ("_displacement", "_origin", "dtype")

    def __init__(self, address: Value, dtype: DType, displacement: int = 0) -> None:
        # The constant part is added last, where it becomes part of the instruction that loads or stores.
        self._origin, self.dtype, self._displacement = address, dtype, displacement

    def _moved(self, count: Index) -> Value:
        code = self._origin.code
        if isinstance(count, int) and count == 0:
            return self._origin
        count = code.index(count)
        text = f"getelementptr i{self.dtype.itemsize * 8}, {self._origin}, {count}"
        return code.pure(text, ADDRESS, 1, self._origin, count)

    @property
    def address(self) -> Value:
        return self._moved(self._displacement)

    def __add__(self, count: Index) -> Pointer:
        if isinstance(count, int):
            return Pointer(self._origin, self.dtype, self._displacement + count)
        return Pointer(self._moved(count), self.dtype, self._displacement)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.address, dtype)

    def load(self, lanes: int = 1) -> Value:
        stored = UINT8 if self.dtype == BOOL else self.dtype
        value = self._origin.code.effect(f"load {type_name(stored, lanes)}, {self.address}, align 1", stored, lanes)
        return value.nonzero() if self.dtype == BOOL else value

    def load_fixed(self) -> Value:
        """Load a scalar that is always there and never changes while the function runs."""
        address = self.address
        return address.code.pure(f"load {type_name(self.dtype, 1)}, {address}", self.dtype, 1, address)

    def store(self, value: Operand) -> None:
        code = self._origin.code
        value = value if isinstance(value, Value) else code.constant(value, self.dtype)
        code.statement(f"store {value.change('zext', UINT8) if self.dtype == BOOL else value}, {self.address}, align 1")

    def prefetch(self, *, level: int = 1) -> None:
        """Ask for this cache line, in the given level of cache. The address need not be valid."""
        code = self._origin.code
        hints = [code.constant(hint, INT32) for hint in (0, 4 - level, 1)]
        code.statement(code.declare("llvm.prefetch.p0", "void", [self.address, *hints]))

    def atomic_load(self) -> Value:
        return self._origin.code.effect(f"load atomic i64, {self.address} seq_cst, align 8", INT64, 1)

    def atomic(self, operation: str, operand: Index) -> Value:
        """Apply add, xchg or the like to a 64-bit integer, and give what it held before."""
        code = self._origin.code
        return code.effect(f"atomicrmw {operation} {self.address}, {code.index(operand)} seq_cst", INT64, 1)
