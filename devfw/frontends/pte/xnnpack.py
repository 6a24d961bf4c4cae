"""Lifting a graph that was lowered to ExecuTorch's XNNPACK delegate."""

from __future__ import annotations

import math
from collections.abc import Sequence

from devfw.errors import ProgramError
from devfw.frontends.pte.builder import Builder
from devfw.frontends.pte.container import DelegateBlob
from devfw.frontends.pte.frame import Frame
from devfw.frontends.pte.values import Tensor
from devfw.frontends.pte.xnnpack_nodes import KINDS, Fields
from devfw.frontends.pte.xnnpack_values import Constants, Grid, Value
from devfw.ir.dtypes import FLOATS
from devfw.program import Argument
from devfw.program.binary import Table, item


class XnnpackGraph:
    MAGIC = b"XH00"

    def __init__(self, blob: DelegateBlob) -> None:
        root = blob.root(b"XN01", b"XN00")
        self.nodes = [(*entry.union(0), _bounds(entry.optional(3))) for entry in root.tables(1)]
        self.values = {value.id: value for value in map(Value, root.tables(2))}
        self.constants = Constants(blob, root)

    def missing(self) -> set[str]:
        return {f"XNNPACK node kind {tag}" for tag, _, _ in self.nodes if tag not in KINDS}

    def lift(self, builder: Builder, frame: Frame, args: Sequence[int]) -> None:
        _Lifter(self, builder, frame, args).run()


def _bounds(table: Table | None) -> tuple[float | None, float | None]:
    if table is None:
        return None, None
    low, high = table.real(0, "f"), table.real(1, "f")
    return None if low == -math.inf else low, None if high == math.inf else high


def _in_memory_order(tensor: Tensor, value: Value) -> bool:
    """Whether the graph sees an argument's axes as they lie in memory: channels-last, for one."""
    return tensor.physical_sizes == value.dims


class _Lifter:
    def __init__(self, graph: XnnpackGraph, builder: Builder, frame: Frame, args: Sequence[int]) -> None:
        self._graph, self._builder, self._frame, self._args = graph, builder, frame, args
        self._dynamic = any(isinstance(tensor, Tensor) and tensor.dynamic for tensor in map(frame.declared, args))
        self._made: dict[int, Argument] = {}
        self._grids: dict[Argument, Grid] = {}  # The grid that a value is known to lie on.

    def run(self) -> None:
        builder, label = self._builder, self._builder.label
        externals = [value for value in self._graph.values.values() if value.is_input or value.is_output]
        for value in externals:
            if value.is_input:
                self._enter(value, item(self._args, value.argument, "argument"))
        for position, (tag, table, bounds) in enumerate(self._graph.nodes):
            builder.start(f"{label}, XNNPACK node {position}")
            kind, fields = KINDS[tag], Fields(table, builder, self._read, self._by_id)
            for slot, result in kind.lift(fields).items():
                if kind.only_moves and {self._grids.get(x) for x in fields.operands} == {self._value(table, slot).grid}:
                    self._note_grid(result, self._value(table, slot))
                self._write(self._value(table, slot), builder.clamp(result, *bounds))
        builder.label = label
        for value in externals:
            if value.is_output:
                self._leave(value, item(self._args, value.argument, "argument"))

    def _enter(self, value: Value, index: int) -> None:
        builder, tensor, x = self._builder, self._frame.tensor(index), self._frame.read(index)
        builder.check_size(x, value.dims, dynamic=self._dynamic)
        if _in_memory_order(tensor, value):
            x = builder.permute(x, tensor.order)
        elif not tensor.dynamic:
            x = builder.reshape(x, value.dims)
        if value.grid:
            x = self._note_grid(value.grid.dequantize(builder, x), value)
        self._made[value.id] = x

    def _leave(self, value: Value, index: int) -> None:
        builder, tensor, x = self._builder, self._frame.tensor(index), self._read(value.id)
        if value.grid:
            x = value.grid.quantize(builder, x)
        self._frame.write(index, builder.permute(x, tensor.logical_axes) if _in_memory_order(tensor, value) else x)

    def _value(self, node: Table, slot: int) -> Value:
        return self._by_id(node.integer(slot, "I"))

    def _by_id(self, id: int) -> Value:
        if id not in self._graph.values:
            raise ProgramError(f"the file is damaged: {self._builder.label} refers to a value that does not exist")
        return self._graph.values[id]

    def _read(self, id: int) -> Argument:
        if id not in self._made:
            if not (value := self._by_id(id)).constant_index:
                raise ProgramError(f"the file is damaged: {self._builder.label} reads a value that nothing writes")
            self._made[id] = value.constant(self._builder, self._graph.constants)
        return self._made[id]

    def _write(self, value: Value, x: Argument) -> None:
        builder = self._builder
        builder.check_size(x, value.dims, dynamic=self._dynamic)
        if value.grid:
            if self._grids.get(x) != value.grid:
                x = self._note_grid(value.grid.round(builder, x), value)
        elif builder.node(x).dtype in FLOATS and value.dtype in FLOATS and not value.is_dynamically_quantized:
            x = builder.cast(x, value.dtype)
        self._made[value.id] = x

    def _note_grid(self, x: Argument, value: Value) -> Argument:
        if value.grid:
            self._grids[x] = value.grid
        return x
