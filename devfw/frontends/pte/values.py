"""The table of values of a .pte method."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from devfw.errors import ProgramError, Unsupported
from devfw.ir import dtypes
from devfw.ir.dtypes import Array, DType
from devfw.program.binary import Table, array_view
from devfw.program.limits import tensor_bytes

_SCALAR_TYPES = {
    **dict(enumerate((dtypes.UINT8, dtypes.INT8, dtypes.INT16, dtypes.INT32, dtypes.INT64))),
    5: dtypes.FLOAT16,
    6: dtypes.FLOAT32,
    7: dtypes.FLOAT64,
    9: np.dtype(np.complex64),
    10: np.dtype(np.complex128),
    11: dtypes.BOOL,
    15: dtypes.BFLOAT16,
}
_OTHER_TYPES = {
    8: "complex32",
    12: "qint8",
    13: "quint8",
    14: "qint32",
    **dict.fromkeys(range(23, 27), "float8"),
    27: "uint16",
    28: "uint32",
    29: "uint64",
}
_DEVICE_TYPES = {0: "cpu", 1: "cuda"}


def scalar_type(code: object) -> DType:
    if not isinstance(code, int):
        raise ProgramError(f"the file is damaged: {code!r} stands where a scalar type should")
    if code not in _SCALAR_TYPES:
        raise Unsupported(f"devfw has no tensors of type {_OTHER_TYPES.get(code, f'number {code}')}")
    return _SCALAR_TYPES[code]


def device_name(table: Table, slot: int) -> str:
    """The device that this slot and the next describe."""
    kind, index = table.integer(slot, "b"), table.integer(slot + 1, "b")
    return f"{_DEVICE_TYPES.get(kind, f'unknown{kind % 256}')}:{max(index, 0)}"


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor as the file declares it. If it is `dynamic`, `sizes` are the largest that it can have."""

    dtype: DType
    sizes: tuple[int, ...]
    order: tuple[int, ...]  # The axes from slowest to fastest in memory.
    dynamic: bool = False
    bounded: bool = True
    place: tuple[int, int] | None = None  # The arena, and the offset within it.
    data_index: int = 0
    data_segment: int = 0
    name: str = ""
    external: bool = False
    device: str = "cpu:0"

    @property
    def size(self) -> int:
        return math.prod(self.sizes)

    @property
    def physical_sizes(self) -> tuple[int, ...]:
        return tuple(self.sizes[axis] for axis in self.order)

    @property
    def logical_axes(self) -> tuple[int, ...]:
        """The permutation that undoes `order`."""
        return tuple(np.argsort(self.order).tolist())

    @property
    def is_channels_last(self) -> bool:
        """An axis of size 1 may stand anywhere in `order`."""
        matters = [axis for axis in self.order if self.sizes[axis] > 1]
        return len(self.order) == 4 and matters == [axis for axis in (0, 2, 3, 1) if axis in matters]

    def array(self, data: memoryview) -> Array:
        return array_view(data, self.physical_sizes, self.dtype, "a tensor's data").transpose(self.logical_axes)


@dataclass(frozen=True)
class Indices:
    """A list whose items are other values. -1 stands for None."""

    items: tuple[int, ...]


Value: TypeAlias = Tensor | Indices | tuple[float, ...] | str | float | None


def _read_tensor(table: Table, arena_sizes: tuple[int, ...], arena_devices: dict[int, str]) -> Tensor:
    dtype, sizes = scalar_type(table.integer(0, "b")), table.numbers(2, "i")
    length = tensor_bytes(sizes, dtype)
    order = table.numbers(3, "B") or tuple(range(len(sizes)))
    if sorted(order) != list(range(len(sizes))):
        raise ProgramError(f"the file is damaged: a tensor of {len(sizes)} axes has the dim_order {list(order[:20])}")
    if table.integer(1, "i"):
        raise ProgramError("the file is damaged: a tensor has a storage offset")
    place = None
    if allocation := table.optional(6):
        arena, low, high = (allocation.integer(slot, "I") for slot in range(3))
        place = (arena, high << 32 | low)
        if length and (arena >= len(arena_sizes) or place[1] + length > arena_sizes[arena]):
            raise ProgramError(
                f"the file is damaged: a tensor of {dtype}{list(sizes)} lies outside its method's memory"
            )
    extra = table.optional(9)
    device = device_name(extra, 3) if extra else "cpu:0"
    return Tensor(
        dtype=dtype,
        sizes=sizes,
        order=order,
        dynamic=table.integer(8, "b") != 0,
        bounded=table.integer(8, "b") != 2,
        place=place,
        data_index=table.integer(5, "I"),
        data_segment=extra.integer(0, "Q") if extra else 0,
        name=extra.text(1) if extra else "",
        external=bool(extra and extra.integer(2, "b")),
        device=arena_devices.get(place[0], device) if place and device == "cpu:0" else device,
    )


def read_values(plan: Table) -> list[Value]:
    arena_sizes = plan.numbers(8, "q")
    arena_devices = {entry.integer(0, "i"): device_name(entry, 1) for entry in plan.tables(9)}

    def read(tag: int, table: Table) -> Value:
        match tag:
            case 1:
                return None
            case 2:
                return table.integer(0, "q")
            case 3:
                return bool(table.integer(0, "?"))
            case 4:
                return table.real(0, "d")
            case 5:
                return _read_tensor(table, arena_sizes, arena_devices)
            case 6:
                return table.text(0)
            case 7 | 10 | 11:
                return Indices(table.numbers(0, "q" if tag == 7 else "i"))
            case 8 | 9:
                return table.numbers(0, "d" if tag == 8 else "?")
        raise ProgramError(f"the file is damaged, or newer than devfw: a value is of the unknown kind {tag}")

    return [read(*entry.union(0)) for entry in plan.tables(2)]
