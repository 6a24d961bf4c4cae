"""Writing a .dfw file."""

from __future__ import annotations

import pathlib
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import BinaryIO, TypeAlias

import flatbuffers
import numpy as np

from devfw.errors import Error, Unsupported
from devfw.ir.dtypes import UINT8, Array, DType
from devfw.program.binary import path_of
from devfw.program.data import (
    Argument,
    Block,
    Call,
    Declaration,
    Dim,
    Method,
    Path,
    Program,
    Ref,
    Spec,
    StateRef,
    Tree,
    WeightRef,
)
from devfw.program.dfw.checks import check
from devfw.program.dfw.layout import IDENTIFIER, LANGUAGE_MARK, SCALAR_TYPES, TRAILER, TREE_KINDS, Kind, aligned
from devfw.program.limits import check_nesting, tensor_bytes
from devfw.support.atomic import replacing

# A field as the FlatBuffers builder's name for its type and its value, or None to leave it out.
_Field: TypeAlias = tuple[str, float] | None
Keep: TypeAlias = Callable[[Array], Array]

_ROOM_A_WEIGHT = 8192  # Bytes. The calls and the tensors of the most intricate packing take about a third of this.


def write(program: Program, name: Path) -> None:
    path = _checked_path(name)
    encoder = _Encoder()
    table = encoder.program(program)
    with replacing(path) as file:
        file.write(table)
        for array in encoder.stored:
            _append(file, array)
        _end(file, table)


def write_one_by_one(outline: Program, name: Path, fill: Callable[[Keep], Program]) -> None:
    """Write the program that `fill` gives, with no more than one tensor in memory.

    `fill` hands each tensor to its argument, which stores it, and gives the stand-in that the program is to hold. The
    FlatBuffer comes first in a file, so room is left for that of `outline`, and for the unpacking of all its weights.
    """
    path = _checked_path(name)
    room = aligned(len(_Encoder().program(outline)) + _ROOM_A_WEIGHT * len(outline.weights) * len(outline.methods))
    places: dict[int, tuple[int, Array]] = {}  # It holds the stand-ins, so that their ids stay theirs.

    def keep(array: Array) -> Array:
        stand_in = np.broadcast_to(np.zeros((), array.dtype), array.shape)
        places[id(stand_in)] = _append(file, array) - room, stand_in
        return stand_in

    with replacing(path) as file:
        file.write(bytes(room))
        program = fill(keep)
        encoder = _Encoder({key: offset for key, (offset, _) in places.items()})
        table = encoder.program(program).ljust(room, b"\0")
        if encoder.stored or len(table) > room:
            raise Error(f"cannot write {path}: the program is not the one that room was left for")
        _end(file, table)
        file.seek(0)
        file.write(table)


def _checked_path(name: Path) -> pathlib.Path:
    path = path_of(name)
    if path.suffix.lower() in (".pte", ".ptd", ".pt2", ".onnx"):
        raise Error(f"cannot write {path}: devfw saves only its own format, so name the file .dfw")
    return path


def _append(file: BinaryIO, array: Array) -> int:
    """Where it starts."""
    _pad(file)
    start = file.tell()
    file.write(np.ascontiguousarray(array).reshape(-1).view(UINT8).data)
    return start


def _end(file: BinaryIO, table: bytes) -> None:
    _pad(file)
    file.write(TRAILER.pack(len(table), file.tell() + TRAILER.size, zlib.crc32(table), IDENTIFIER))


def _version(program: Program) -> int:
    is_new = LANGUAGE_MARK in program.weights or any(method.changed_inputs for method in program.methods.values())
    return 2 if is_new else 1


def _pad(file: BinaryIO) -> None:
    file.write(bytes(aligned(file.tell()) - file.tell()))


def _type_code(dtype: DType) -> int:
    if dtype not in SCALAR_TYPES:
        raise Unsupported(f"a .dfw file cannot hold the type {dtype}")
    return SCALAR_TYPES.index(dtype)


def _is_zero(array: Array) -> bool:
    """Bit for bit, and without writing out a broadcast array."""
    distinct = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    return not np.ascontiguousarray(distinct).reshape(-1).view(UINT8).any()


class _Encoder:
    """Each method makes the schema's table of its name, with the fields in the schema's order."""

    def __init__(self, offsets: Mapping[int, int] | None = None) -> None:
        self.stored: list[Array] = []
        self._written = offsets or {}  # By the ids of the arrays that stand for tensors which are in the file already.
        self._offset = 0
        self._builder = flatbuffers.Builder()
        self._builder.ForceDefaults(True)  # Or else -0.0 would be left out as equal to the default.
        self._plain_arguments: dict[str, _Field] = {}

    def program(self, program: Program) -> bytes:
        check(program)
        root = self._table(
            ("Uint32", _version(program)),
            self._list(map(self._method, program.methods.values())),
            self._list(self._tensor(name, array, False) for name, array in program.weights.items()),
            self._list(self._tensor(name, array, _is_zero(array)) for name, array in program.state.items()),
        )
        self._builder.Finish(root[1], IDENTIFIER)
        return bytes(self._builder.Output())

    def _tensor(self, name: str, array: Array, zeros: bool) -> _Field:
        offset, length = self._offset, tensor_bytes(array.shape, array.dtype)
        if id(array) in self._written:
            offset = self._written[id(array)]
        elif not zeros:
            self.stored.append(array)
            self._offset = aligned(offset + length)
        dtype = ("Uint8", _type_code(array.dtype))
        return self._table(self._text(name), dtype, self._longs(array.shape), ("Uint64", offset), ("Bool", zeros))

    def _method(self, method: Method) -> _Field:
        return self._table(
            self._text(method.name),
            self._list(map(self._port, method.inputs)),
            self._list(map(self._port, method.outputs)),
            self._tree(method.parameters),
            self._tree(method.returns),
            self._list(map(self._call, method.calls)),
            self._list(map(self._argument, method.results)),
            self._list(self._table(self._text(name), self._argument(new)) for name, new in method.updates.items()),
            self._list(self._table(self._argument(ref), *self._device(name)) for ref, name in method.devices.items()),
            self._longs(method.changed_inputs),
            None if method.declaration is None else self._declaration(method.declaration),
        )

    def _declaration(self, declaration: Declaration) -> _Field:
        positional = self._list(map(self._argument, declaration.positional))
        return self._table(positional, self._tree(declaration.defaults), ("Bool", declaration.ignores_order))

    def _port(self, spec: Spec) -> _Field:
        return self._table(
            self._text(spec.name),
            ("Uint8", _type_code(spec.dtype)),
            self._list(map(self._size, spec.shape)),
            *self._device(spec.device),
            ("Bool", spec.scalar),
        )

    def _device(self, name: str) -> tuple[_Field, _Field]:
        kind, _, index = name.partition(":")
        return (None, None) if name == "cpu:0" else (self._text(kind), ("Int32", int(index or 0)))

    def _size(self, size: int | Dim) -> _Field:
        if not isinstance(size, Dim):
            return self._table(None, ("Int64", size))
        maximum = None if size.max is None else ("Int64", size.max)
        return self._table(self._text(size.name), ("Int64", size.example), ("Int64", size.min), maximum)

    def _tree(self, tree: Tree, depth: int = 0) -> _Field:
        check_nesting(depth, "inputs or outputs")
        return self._table(
            ("Uint8", TREE_KINDS.index(tree.kind)),
            self._list(self._tree(child, depth + 1) for child in tree.children),
            self._list(map(self._argument, tree.keys)),
            self._argument(tree.value),
        )

    def _call(self, call: Call) -> _Field:
        arguments = self._list(map(self._argument, call.args))
        return self._table(self._text(call.op), arguments, self._longs(call.results), self._text(call.label))

    def _argument(self, value: Argument) -> _Field:
        if isinstance(value, tuple):
            return self._table(("Uint8", Kind.LIST), None, None, None, self._list(map(self._argument, value)))
        if isinstance(value, Block):
            results, calls = self._list(map(self._argument, value.results)), self._list(map(self._call, value.calls))
            return self._table(("Uint8", Kind.BLOCK), None, None, None, results, calls)
        if (key := repr(value)) not in self._plain_arguments:
            self._plain_arguments[key] = self._plain_argument(value)
        return self._plain_arguments[key]

    def _plain_argument(self, value: Argument) -> _Field:
        match value:
            case None:
                return self._table()
            case bool():
                return self._table(("Uint8", Kind.BOOLEAN), ("Int64", int(value)))
            case int() if -(2**63) <= value < 2**63:
                return self._table(("Uint8", Kind.INTEGER), ("Int64", value))
            case float():
                return self._table(("Uint8", Kind.REAL), None, ("Float64", value))
            case str():
                return self._table(("Uint8", Kind.TEXT), None, None, self._text(value))
            case np.dtype():
                return self._table(("Uint8", Kind.TYPE), ("Int64", _type_code(value)))
            case Ref():
                return self._table(("Uint8", Kind.VALUE), ("Int64", value.id))
            case WeightRef() | StateRef():
                kind = Kind.WEIGHT if isinstance(value, WeightRef) else Kind.STATE
                return self._table(("Uint8", kind), None, None, self._text(value.name))
        raise Unsupported(f"a .dfw file cannot hold the value {value!r}")

    def _table(self, *fields: _Field) -> tuple[str, float]:
        self._builder.StartObject(len(fields))
        for slot, field in enumerate(fields):
            if field is not None:
                getattr(self._builder, f"Prepend{field[0]}Slot")(slot, field[1], 0)
        return "UOffsetTRelative", self._builder.EndObject()

    def _list(self, tables: Iterable[_Field]) -> _Field:
        offsets = [table[1] for table in tables if table is not None]
        self._builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self._builder.PrependUOffsetTRelative(offset)
        return "UOffsetTRelative", self._builder.EndVector()

    def _longs(self, numbers: Sequence[int]) -> _Field:
        return "UOffsetTRelative", self._builder.CreateNumpyVector(np.array(numbers, np.int64))

    def _text(self, text: str) -> _Field:
        return "UOffsetTRelative", self._builder.CreateSharedString(text, errors="backslashreplace")
