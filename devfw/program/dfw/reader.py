"""Reading a .dfw file. The slots are those of `schema/program.fbs`."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from devfw.errors import ProgramError, Unsupported
from devfw.ir.dtypes import Array
from devfw.program.binary import Table, array_view, item, require_length, span
from devfw.program.data import (
    Argument,
    Block,
    Call,
    Declaration,
    Dim,
    Method,
    Program,
    Ref,
    Spec,
    StateRef,
    Tree,
    WeightRef,
)
from devfw.program.dfw.checks import check
from devfw.program.dfw.layout import IDENTIFIER, SCALAR_TYPES, TRAILER, TREE_KINDS, VERSION, Kind, aligned
from devfw.program.limits import check_nesting, tensor_bytes

T = TypeVar("T")


def read(content: memoryview) -> Program:
    # The version comes first, because a later one may frame the file in another way.
    version = Table.root(content).integer(0, "I")
    if version > VERSION:
        raise Unsupported(
            f"it is a .dfw file of format version {version}, and this devfw reads up to version {VERSION}. "
            "Upgrade devfw"
        )
    require_length(content, TRAILER.size)
    table_size, file_size, checksum, identifier = TRAILER.unpack(content[-TRAILER.size :])
    if (identifier, file_size) != (IDENTIFIER, len(content)):
        raise ProgramError("the file is cut short (truncated), or damaged at its end. Copy or download it again")
    table = span(content, 0, table_size, "the program")
    if zlib.crc32(table) != checksum:
        raise ProgramError("the file is damaged: the checksum of its program is wrong. Copy or download it again")
    root, data = Table.root(table), content[aligned(table_size) : -TRAILER.size]
    program = Program(
        methods=_by_name(root.tables(1), _method),
        weights=_by_name(root.tables(2), lambda entry: _stored(entry, data)),
        state=_by_name(root.tables(3), lambda entry: _zeros(entry) if entry.integer(4, "?") else _stored(entry, data)),
    )
    check(program)
    return program


def _by_name(tables: Iterable[Table], read_one: Callable[[Table], T]) -> dict[str, T]:
    found: dict[str, T] = {}
    for table in tables:
        if (name := table.text(0)) in found:
            raise ProgramError(f"the file is damaged: the name {name!r} is used twice")
        found[name] = read_one(table)
    return found


def _stored(table: Table, data: memoryview) -> Array:
    dtype = item(SCALAR_TYPES, table.integer(1, "B"), "type")
    return array_view(data[table.integer(3, "Q") :], table.numbers(2, "q"), dtype, f"the tensor {table.text(0)!r}")


def _zeros(table: Table) -> Array:
    dtype, shape = item(SCALAR_TYPES, table.integer(1, "B"), "type"), table.numbers(2, "q")
    tensor_bytes(shape, dtype)
    return np.broadcast_to(np.zeros((), dtype), shape)


def _method(table: Table) -> Method:
    return Method(
        name=table.text(0),
        inputs=tuple(map(_port, table.tables(1))),
        outputs=tuple(map(_port, table.tables(2))),
        parameters=_tree(table.table(3)),
        returns=_tree(table.table(4)),
        calls=tuple(map(_call, table.tables(5))),
        results=tuple(map(_argument, table.tables(6))),
        updates=_by_name(table.tables(7), lambda entry: _argument(entry.table(1))),
        devices={_only(entry.table(0), Ref, WeightRef, StateRef): _device(entry, 1) for entry in table.tables(8)},
        changed_inputs=table.numbers(9, "q"),
        declaration=_declaration(declared) if (declared := table.optional(10)) else None,
    )


def _declaration(table: Table) -> Declaration:
    positional = tuple(_only(name, str) for name in table.tables(0))
    return Declaration(positional, _tree(table.table(1)), bool(table.integer(2, "?")))


def _device(table: Table, slot: int) -> str:
    return f"{table.text(slot) or 'cpu'}:{max(table.integer(slot + 1, 'i'), 0)}"


def _port(table: Table) -> Spec:
    dtype, shape = item(SCALAR_TYPES, table.integer(1, "B"), "type"), tuple(map(_size, table.tables(2)))
    return Spec(table.text(0), dtype, shape, _device(table, 3), bool(table.integer(5, "?")))


def _size(table: Table) -> int | Dim:
    name, example, maximum = table.text(0), table.integer(1, "q"), table.integer(3, "q", -1)
    return Dim(name, example, table.integer(2, "q"), None if maximum < 0 else maximum) if name else example


def _tree(table: Table, depth: int = 0) -> Tree:
    check_nesting(depth, "inputs or outputs")
    kind: Any = item(TREE_KINDS, table.integer(0, "B"), "kind of structure")
    value = table.optional(3)
    return Tree(
        kind,
        children=tuple(_tree(child, depth + 1) for child in table.tables(1)),
        keys=tuple(_only(key, str, int) for key in table.tables(2)),
        value=_only(value, int, float, str, type(None)) if value else None,
    )


def _call(table: Table, depth: int = 0) -> Call:
    arguments = tuple(_argument(entry, depth) for entry in table.tables(1))
    return Call(table.text(0), arguments, table.numbers(2, "q"), table.text(3))


def _only(table: Table, *types: type) -> Any:
    if not isinstance(value := _argument(table), types):
        raise ProgramError("the file is damaged: a value is of the wrong kind for its place")
    return value


def _argument(table: Table, depth: int = 0) -> Argument:
    match kind := table.integer(0, "B"):
        case Kind.NOTHING:
            return None
        case Kind.BOOLEAN:
            return bool(table.integer(1, "q"))
        case Kind.INTEGER:
            return table.integer(1, "q")
        case Kind.REAL:
            return table.real(2, "d")
        case Kind.TEXT:
            return table.text(3)
        case Kind.TYPE:
            return item(SCALAR_TYPES, table.integer(1, "q"), "type")
        case Kind.VALUE:
            return Ref(table.integer(1, "q"))
        case Kind.WEIGHT:
            return WeightRef(table.text(3))
        case Kind.STATE:
            return StateRef(table.text(3))
        case Kind.LIST | Kind.BLOCK:
            check_nesting(depth, "lists or conditionals")
            items = tuple(_argument(entry, depth + 1) for entry in table.tables(4))
            return items if kind == Kind.LIST else Block(tuple(_call(c, depth + 1) for c in table.tables(5)), items)
    raise ProgramError(f"the file is damaged: an argument is of the unknown kind {kind}")
