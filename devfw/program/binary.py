"""Reading files that cannot be trusted: every offset, index and size is checked before it is used.

The `flatbuffers` package writes FlatBuffers well, but its Python reader has no verifier, so `Table` is ours.
"""

from __future__ import annotations

import mmap
import os
import stat
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from devfw.errors import InputError, ProgramError
from devfw.ir.dtypes import BOOL, UINT8, Array, DType
from devfw.program.limits import tensor_bytes

T = TypeVar("T")

_COPIED_BYTES = 4 << 20  # A smaller file is copied, so that nothing that happens to it later can matter.
_GIT_LFS = b"version https://git-lfs"


def path_of(name: object) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"a file is named by a string or a path, not by a {type(name).__name__}")
    return Path(os.path.expanduser(name))


def open_file(path: Path) -> memoryview:
    """The bytes of a file, mapped if there are many. The errors leave naming the file to the caller."""
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            raise ProgramError("it is a folder, not a file" if stat.S_ISDIR(mode) else "it is not a regular file")
        with path.open("rb") as file:
            small = os.fstat(file.fileno()).st_size <= _COPIED_BYTES
            data = memoryview(file.read() if small else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except FileNotFoundError:
        raise ProgramError("no such file: it does not exist") from None
    except (OSError, ValueError) as error:
        raise ProgramError(f"it cannot be read: {getattr(error, 'strerror', None) or error}") from error
    if not data:
        raise ProgramError("the file is empty")
    if _GIT_LFS in bytes(data[:32]):
        raise ProgramError("it is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`")
    return data


def require_length(data: memoryview, length: int) -> None:
    if len(data) < length:
        raise ProgramError(
            f"the file is cut short (truncated): it has {len(data):,} bytes of at least {length:,}. "
            "Copy or download it again"
        )


def span(data: memoryview, offset: int, size: int, what: str) -> memoryview:
    if offset < 0 or size < 0 or offset + size > len(data):
        raise ProgramError(f"the file is damaged or cut short (truncated): {what} lies outside it")
    return data[offset : offset + size]


def unpack(layout: str, data: memoryview, offset: int, what: str) -> tuple[Any, ...]:
    """`struct.unpack_from`, little-endian and checked."""
    return struct.unpack("<" + layout, span(data, offset, struct.calcsize("<" + layout), what))


def item(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise ProgramError(f"the file is damaged: it refers to {what} {index}, but has {len(items)}")
    return items[index]


def array_view(data: memoryview, shape: Sequence[int], dtype: DType, what: str) -> Array:
    """The tensor that `data` starts with, not copied."""
    raw = np.frombuffer(span(data, 0, tensor_bytes(shape, dtype), what), UINT8)
    if dtype == BOOL and raw.max(initial=0) > 1:
        raw = np.minimum(raw, 1)  # Kernels take for granted that a bool is 0 or 1.
    return np.require(raw.view(dtype).reshape(shape), requirements="A")


class _Buffer:
    """A FlatBuffer, and how much more of it may be read.

    Offsets can share their targets, so a small file could describe a huge tree. A real one is read about once.
    """

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.texts: dict[int, str] = {}
        self._allowance = 4 * len(data) + 4096

    def number(self, code: str, position: int) -> Any:
        return unpack(code, self.data, position, "a field")[0]

    def spend(self, items: int) -> None:
        self._allowance -= items
        if self._allowance < 0:
            raise ProgramError("the file is damaged: its tables refer to each other without end")


class Table:
    """A FlatBuffers table. Fields go by slot, and numbers by their `struct` code."""

    __slots__ = ("_buffer", "_lists", "_offsets", "_position")

    _MAX_SLOTS = 32

    def __init__(self, buffer: _Buffer, pointer: int) -> None:
        buffer.spend(4)
        self._buffer = buffer
        self._lists: dict[int, tuple[Any, ...]] = {}  # A loop's body is read in each turn.
        self._position: int = pointer + buffer.number("I", pointer)
        vtable = self._position - buffer.number("i", self._position)
        slots = min(max(buffer.number("H", vtable) // 2 - 2, 0), self._MAX_SLOTS)
        self._offsets: tuple[int, ...] = unpack(f"{slots}H", buffer.data, vtable + 4, "a table")

    @classmethod
    def root(cls, data: memoryview) -> Table:
        return cls(_Buffer(data), 0)

    def _field(self, slot: int) -> int | None:
        offset = self._offsets[slot] if slot < len(self._offsets) else 0
        return self._position + offset if offset else None

    def _vector(self, slot: int, width: int) -> tuple[int, int]:
        """Where a vector's items start, and their number."""
        if (field := self._field(slot)) is None:
            return 0, 0
        start = field + self._buffer.number("I", field) + 4
        count = self._buffer.number("I", start - 4)
        span(self._buffer.data, start, count * width, "a list")
        return start, count

    def integer(self, slot: int, code: str, default: int = 0) -> int:
        field = self._field(slot)
        return default if field is None else int(self._buffer.number(code, field))

    def real(self, slot: int, code: str) -> float:
        field = self._field(slot)
        return 0.0 if field is None else float(self._buffer.number(code, field))

    def numbers(self, slot: int, code: str) -> tuple[Any, ...]:
        if slot not in self._lists:
            start, count = self._vector(slot, struct.calcsize("<" + code))
            self._buffer.spend(count)
            self._lists[slot] = unpack(f"{count}{code}", self._buffer.data, start, "a list")
        return self._lists[slot]

    def blob(self, slot: int) -> memoryview:
        start, count = self._vector(slot, 1)
        return self._buffer.data[start : start + count]

    def text(self, slot: int) -> str:
        start, count = self._vector(slot, 1)
        if start not in self._buffer.texts:
            self._buffer.spend(count)
            try:
                self._buffer.texts[start] = str(self._buffer.data[start : start + count], "utf-8")
            except UnicodeDecodeError:
                raise ProgramError("the file is damaged: a name is not UTF-8") from None
        return self._buffer.texts[start]

    def optional(self, slot: int) -> Table | None:
        field = self._field(slot)
        return None if field is None else Table(self._buffer, field)

    def table(self, slot: int) -> Table:
        if (found := self.optional(slot)) is None:
            raise ProgramError("the file is damaged: a table is missing")
        return found

    def tables(self, slot: int) -> list[Table]:
        start, count = self._vector(slot, 4)
        return [Table(self._buffer, pointer) for pointer in range(start, start + 4 * count, 4)]

    def union(self, slot: int) -> tuple[int, Table]:
        """The tag and the table of a union, which takes this slot and the next."""
        return self.integer(slot, "B"), self.table(slot + 1)
