"""What a kernel generator writes: steps, each a function that the pool calls once for each task.

Sizes, strides, addresses and literals reach a step through its parameters, not its text. So one piece of machine code
serves many shapes, and a generator chooses what is worth fixing by using a Python number instead.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import numpy as np

from devfw.ir import Constant, Node, Scalar
from devfw.ir.dtypes import INT64, UINT8, Array, DType
from devfw.kit import Buffer, IndexCheck, Kernel, always, apply, ceil_div, varies
from devfw_cpu.codegen.function import Function
from devfw_cpu.codegen.jit import Routine
from devfw_cpu.codegen.values import ADDRESS, Index, Pointer, Value
from devfw_cpu.host import Machine
from devfw_cpu.memory import CACHE_LINE, Empty, round_up

# Handing a task to another thread costs about a microsecond, the time of this many cheap operations on elements.
TASK_ELEMENTS = 8192
TASKS_PER_THREAD = 8  # Enough that a thread which falls behind can be relieved.


class Packing(Protocol):
    """A way to lay out a constant. With the constant's key it names an entry of the store."""

    def pack(self, constant: Constant, empty: Empty) -> Array:
        """The packed form, written straight into an array from `empty`."""

    def __hash__(self) -> int: ...


class Address(NamedTuple):
    """A byte in one of the kernel's buffers, or in its packed form."""

    slot: int
    offset: int
    packing: Packing | None


class FaultCell:
    """Stands for the address at which a fault is reported."""


Parameter = int | Address | Routine | Array | IndexCheck | FaultCell


class Span(NamedTuple):
    start: Index
    stop: Index


class Build:
    """The steps of one kernel, which run in order."""

    def __init__(self, kernel: Kernel, buffers: Sequence[Buffer], machine: Machine) -> None:
        self.kernel, self.machine, self.isa = kernel, machine, machine.isa
        self.buffers = list(buffers)
        self.steps: list[Step] = []

    @property
    def anchor(self) -> Node:
        assert self.kernel.anchor is not None
        return self.kernel.anchor

    @property
    def is_integer(self) -> bool:
        """Whether the anchor is one of the products that `integers/products.py` describes."""
        return "integer" in self.anchor.attrs

    @property
    def left_dtype(self) -> DType:
        """The type in which a product reads its first input."""
        return self.anchor.inputs[0].dtype if self.is_integer else self.anchor.dtype

    def step(self) -> Step:
        self.steps.append(Step(self))
        return self.steps[-1]

    def workspace(self, dtype: DType, size: int) -> Buffer:
        """A buffer that one step leaves for the next."""
        self.buffers.append(Buffer("temporary", dtype, size))
        return self.buffers[-1]

    def blocks(self, sizes: Sequence[int], cost: int = 1, unit: int = 1) -> list[int]:
        """The sizes of tasks over a grid whose cells each cost `cost` elements. The last is a multiple of `unit`."""
        blocks = [apply(_block, axis, self.machine.threads, cost, *sizes) for axis in range(len(sizes))]
        return [*blocks[:-1], round_up(blocks[-1], unit)]


def _block(axis: int, threads: int, cost: int, *sizes: int) -> int:
    wanted = min(math.prod(sizes) * cost // TASK_ELEMENTS, threads * TASKS_PER_THREAD if threads > 1 else 1)
    for size in sizes[:axis]:
        wanted = ceil_div(wanted, size)
    return ceil_div(sizes[axis], max(wanted, 1))


def _bits(value: Scalar, dtype: str) -> int:
    return int.from_bytes(np.array(value, dtype).tobytes(), "little", signed=True)


class Step(Function):
    def __init__(self, build: Build) -> None:
        super().__init__(build.isa, [ADDRESS, INT64, ADDRESS])
        # A step and its values are a cycle, which must not keep the weights and their mapped file alive.
        self._build: Build = weakref.proxy(build)
        self._loaded: dict[Hashable, Value] = {}
        self.parameters: list[Parameter] = []
        self.tasks = 1
        self.scratch_bytes = 0
        self.fixed_strides = False  # Lets unrolled code address its operands by constants.

    def _parameter(self, parameter: Parameter, dtype: DType, key: Hashable = None) -> Value:
        if key is None or key not in self._loaded:
            word = Pointer(self.arguments[0], INT64) + len(self.parameters)
            self.parameters.append(parameter)
            self._loaded[key] = word.to(dtype).load_fixed()
        return self._loaded[key]

    def size(self, count: int) -> Value:
        """A number that may differ between uses of this code."""
        return self._parameter(count, INT64)

    def stride(self, count: int) -> Index:
        """Like `size`, but equal numbers are one value, so that layouts share their arithmetic."""
        is_fixed = not varies(count) and (count in (0, 1) or self.fixed_strides)
        return count if is_fixed else self._parameter(count, INT64, count)

    def number(self, value: Scalar, dtype: DType, key: Hashable = None) -> Value:
        return self._parameter(apply(_bits, value, dtype.char), dtype, key)

    def pointer(self, buffer: Buffer, offset: int = 0) -> Pointer:
        address = Address(self._build.buffers.index(buffer), offset * buffer.dtype.itemsize, None)
        return Pointer(self._parameter(address, ADDRESS, address), buffer.dtype)

    def packed(self, buffer: Buffer, packing: Packing, dtype: DType) -> Pointer:
        return Pointer(self._parameter(Address(self._build.buffers.index(buffer), 0, packing), ADDRESS), dtype)

    def table(self, array: Array) -> Pointer:
        return Pointer(self._parameter(array, ADDRESS), array.dtype)

    def zeros(self, dtype: DType, count: int) -> Pointer:
        return self.table(np.zeros(count, dtype))

    def routine(self, routine: Routine) -> Value:
        return self._parameter(routine, ADDRESS)

    def scratch(self, dtype: DType, count: int) -> Pointer:
        """Room that belongs to the thread for the length of a task."""
        start = Pointer(self.arguments[2], UINT8) + self.size(self.scratch_bytes)
        self.scratch_bytes += round_up(count * dtype.itemsize, CACHE_LINE)
        return start.to(dtype)

    def checked(self, index: Value, size: int, source: str) -> Value:
        """`index` as int64. Lanes outside [0, size) become 0, and fail the job."""
        index = index if index.dtype == INT64 else index.change("sext", INT64)
        inside = index.within(self._parameter(size, INT64, ("size", size)))
        with self.when(~inside.fold(Value.__and__)):
            cell = Pointer(self._parameter(FaultCell(), ADDRESS, FaultCell), INT64)
            cell.atomic("xchg", self._parameter(IndexCheck(source, size), INT64, IndexCheck(source, size)))
        return inside.select(index, 0)

    def divide(self, sizes: Sequence[int], blocks: Sequence[int]) -> list[Span]:
        """Make one task of each block of a grid, in row-major order, and give this task's span on each axis."""
        spans, rest = [], self.arguments[1]
        for axis in reversed(range(len(sizes))):
            count = ceil_div(sizes[axis], blocks[axis])
            self.tasks *= count
            position = rest
            if axis:
                divisor = self.size(count)
                position, rest = rest % divisor, rest // divisor
            block = self.size(blocks[axis])
            spans.append(Span(position * block, (position * block + block).at_most(self.size(sizes[axis]))))
        return spans[::-1]

    @contextmanager
    def vectors(self, span: Span, size: int, lanes: int) -> Iterator[tuple[Value, Value]]:
        """Walk part of an axis by whole vectors, giving the count so far and the vector's position.

        The two differ for the axis's last vector, which steps back to overlap the one before. That saves a second copy
        of the loop's body for the remainder, and nothing is ever read or written beyond the end.
        """
        with self.loop(*span, lanes) as count:
            yield count, count if always(size % lanes, 0) else count.at_most(self.size(size - lanes))

    def lanes_for(self, size: int, dtype: DType) -> int:
        """The widest vector that fits in an axis."""
        most = self.isa.lanes(dtype)
        return most if size >= most else int(1 << size.bit_length() - 1)


def lanes_dividing(size: int, most: int) -> int:
    """The widest vector of which an axis is sure to hold a whole number. `most` is a power of two."""
    while not always(size % most, 0):
        most //= 2
    return most
