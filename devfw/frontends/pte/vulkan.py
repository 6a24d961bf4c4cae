"""Lifting a graph that was lowered to ExecuTorch's Vulkan delegate. Its calls are ATen's and `et_vk`'s, by name."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from devfw.errors import ProgramError
from devfw.frontends.pte import kernels, names, scalars
from devfw.frontends.pte.builder import Builder
from devfw.frontends.pte.container import DelegateBlob
from devfw.frontends.pte.frame import Frame
from devfw.frontends.pte.values import Indices, Tensor
from devfw.ir import Node
from devfw.ir.dtypes import BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT8, INT32, INT64, UINT8, Array, DType
from devfw.program import Argument
from devfw.program.binary import Table, array_view, item
from devfw.program.limits import tensor_bytes

_TYPES = (BOOL, UINT8, INT8, INT32, FLOAT16, FLOAT32, FLOAT64, INT64)
_SIZE = "sym_size.int"
_SELECT_NUMBER = "et_vk.select_as_symint.default"
_CONVERSIONS = ("aten._to_copy.default", "dim_order_ops._to_dim_order_copy.default")
_ON_CACHES = (*kernels.CACHE_UPDATES, kernels.CACHED_ATTENTION)
_PREPACK = "et_vk.prepack.default"


@dataclass(frozen=True)
class _Tensor:
    dtype: DType
    dims: tuple[int, ...]
    constant: int


class _SymInt:
    """An integer that a call computes, or that comes in as an argument."""


_Value: TypeAlias = _Tensor | _SymInt | Indices | tuple[float, ...] | str | float | None


def _read_value(tag: int, table: Table) -> _Value:
    match tag:
        case 1:
            return None
        case 2:
            return table.integer(0, "q")
        case 3:
            # The exporter stores 1 and 1.0 as one value, so an axis may arrive as a float. Results are cast anyway.
            number = table.real(0, "d")
            return int(number) if number.is_integer() and abs(number) < 2**31 else number
        case 4:
            return bool(table.integer(0, "?"))
        case 5:
            tensor = _Tensor(item(_TYPES, table.integer(0, "b"), "type"), table.numbers(1, "I"), table.integer(2, "i"))
            tensor_bytes(tensor.dims, tensor.dtype)
            return tensor
        case 6 | 7 | 8:
            return table.numbers(0, "qd?"[tag - 6])
        case 9:
            return Indices(table.numbers(0, "i"))
        case 10:
            return table.text(0)
        case 11:
            return _SymInt()
    raise ProgramError(f"the file is damaged, or newer than devfw: a Vulkan value is of the unknown kind {tag}")


def _whole(name: str) -> str:
    """The exporter drops the namespace of the language-model operators, and in release 0.4 of its own."""
    if name.count(".") != 1:
        return name
    known = (f"{space}.{name}" for space in ("llama", "et_vk"))
    return next((op for op in known if op in _ON_CACHES or kernels.is_known(op)), name)


def _is_meant(actual: DType, declared: DType, *, converts: bool) -> bool:
    """Whether to cast a result to its declared type, which is all that the file keeps of a dtype argument."""
    if (actual, declared) == (INT64, INT32):
        return False  # The delegate narrows int64 because its shaders lack it. Ours do not.
    # The exporter wrongly declares the floats that `linear_q8ta_q8csw` makes of int8 as int8, and all that follows.
    return converts or actual not in FLOATS or declared != INT8


class VulkanGraph:
    MAGIC = b"VH00"

    def __init__(self, blob: DelegateBlob) -> None:
        root = blob.root(b"VK00")
        self.blob = blob
        self.calls = [(_whole(entry.text(1)), entry.numbers(2, "i")) for entry in root.tables(1)]
        self.values = [_read_value(*entry.union(0)) for entry in root.tables(2)]
        self.inputs, self.constants = root.numbers(3, "I"), root.tables(5)
        # Before release 0.7, the caches that a graph updates are listed among its outputs, and get no argument.
        self.outputs = [index for index in root.numbers(4, "I") if not self.is_constant(index)]

    def is_constant(self, index: int) -> bool:
        value = item(self.values, index, "Vulkan value")
        return isinstance(value, _Tensor) and value.constant >= 0

    def missing(self) -> set[str]:
        special = {_SIZE, _SELECT_NUMBER, *_ON_CACHES, *scalars.ON_SIZES}
        return {name for name, _ in self.calls if name not in special and not kernels.is_known(names.functional(name))}

    def lift(self, builder: Builder, frame: Frame, args: Sequence[int]) -> None:
        if len(args) < len(self.inputs) + len(self.outputs):
            raise ProgramError(
                f"{builder.label} gives a Vulkan graph too few arguments. Either the file is damaged, or the exporter "
                "froze a buffer that the model updates, which it does when the whole update is lowered to Vulkan. "
                "Export such a model for XNNPACK, or with no delegate."
            )
        _Lifter(self, builder, frame).run(args[: len(args) - len(self.outputs)], args[len(args) - len(self.outputs) :])


class _Lifter:
    def __init__(self, graph: VulkanGraph, builder: Builder, frame: Frame) -> None:
        self._graph, self._builder, self._frame = graph, builder, frame
        self._made: dict[int, Argument] = {}
        self._dynamic = False
        self._homes: dict[int, Tensor] = {}  # Where the inputs and the caches lie in the method's memory.
        self._prepacked = {args[-1]: args[0] for name, args in graph.calls if name == _PREPACK and args}

    def run(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        builder, frame, label = self._builder, self._frame, self._builder.label
        declared = [frame.declared(index) for index in (*inputs, *outputs)]
        self._dynamic = any(not isinstance(value, Tensor) or value.dynamic for value in declared)
        self._bind(inputs)
        for position, (name, args) in enumerate(self._graph.calls):
            builder.start(f"{label}, Vulkan call {position}")
            if not args:
                raise ProgramError(f"the file is damaged: {builder.label} has no result")
            if name in _ON_CACHES:
                self._lift_cache_update(name, args)
            else:
                self._lift_call(name, [self._read(index) for index in args[:-1]], args[-1])
        builder.label = label
        for index, result in zip(outputs, [self._read(index) for index in self._graph.outputs], strict=True):
            frame.write(index, result)

    def _bind(self, arguments: Sequence[int]) -> None:
        """The graph leaves out the inputs that it does not use, so pass over arguments that cannot be the next one."""
        spare, remaining = len(arguments) - len(self._graph.inputs), iter(arguments)
        for index in self._graph.inputs:
            argument = next(remaining)
            while spare and not self._matches(index, argument):
                spare, argument = spare - 1, next(remaining)
            self._write(index, self._frame.read(argument))
            if isinstance(tensor := self._frame.declared(argument), Tensor):
                self._homes[index] = tensor

    def _matches(self, index: int, argument: int) -> bool:
        inner, outer = self._declared(index), self._frame.declared(argument)
        if isinstance(inner, _Tensor) and isinstance(outer, Tensor):
            return inner.dims == outer.sizes
        return isinstance(inner, _SymInt) and (not isinstance(outer, Tensor) or outer.size == 1)

    def _lift_call(self, name: str, args: list[Argument], out: int) -> None:
        builder, declared = self._builder, self._declared(out)
        if name == _SIZE:
            self._write(out, builder.call(f"aten.{_SIZE}", *args))
        elif name == _SELECT_NUMBER:
            self._write(out, scalars.item(builder, builder.call("aten.select.int", *args)))
        elif name in scalars.ON_SIZES:
            self._write(out, scalars.compute(builder, name, args))
        else:
            outs = declared.items if isinstance(declared, Indices) else (out,)
            types = [INT64 if isinstance(declared, _SymInt) else self._tensor(index).dtype for index in outs]
            results = kernels.lift(builder, names.functional(name), args, types)
            for index, result in zip(outs, results, strict=False):
                self._write(index, result, converts=name in _CONVERSIONS)

    def _lift_cache_update(self, name: str, args: Sequence[int]) -> None:
        """A cache is updated in place. It is an input, or a constant that stands for state."""
        memory, attends = self._frame.memory, name == kernels.CACHED_ATTENTION
        caches = args[3:5] if attends else args[1:2]
        for index in caches:
            if index not in self._homes:
                self._homes[index] = memory.add_state(self._array(self._tensor(self._prepacked.get(index, index)))[1])
                self._made[index] = memory.read(self._homes[index])
        values = [self._read(index) for index in args[:-1]]
        if attends:
            result, *updated = kernels.cached_attention(self._builder, values)
            self._write(args[-1], result)
        else:
            updated = [kernels.updated_cache(self._builder, *values)]
        for index, value in zip(caches, updated, strict=True):
            self._made[index] = value
            memory.write(self._homes[index], self._frame.fitted(self._homes[index], value))

    def _array(self, tensor: _Tensor) -> tuple[object, Array]:
        key, data = self._graph.blob.constant(item(self._graph.constants, tensor.constant, "Vulkan constant"))
        dtype = tensor.dtype
        # Before release 1.0, whose constants have names, int64 is declared as int32 but stored as it is.
        if dtype == INT32 and not isinstance(key, str) and len(data) >= tensor_bytes(tensor.dims, INT64):
            dtype = INT64
        return key, array_view(data, tensor.dims, dtype, "a delegate's constant")

    def _declared(self, index: int) -> _Value:
        return item(self._graph.values, index, "Vulkan value")

    def _tensor(self, index: int) -> _Tensor:
        if not isinstance(value := self._declared(index), _Tensor):
            raise ProgramError(f"the file is damaged: {self._builder.label} needs value {index} to be a tensor")
        return value

    def _write(self, index: int, value: Argument, *, converts: bool = False) -> None:
        declared, builder = self._declared(index), self._builder
        if isinstance(declared, _Tensor) and 0 not in declared.dims:
            builder.check_size(value, declared.dims, dynamic=self._dynamic)
            if _is_meant(builder.node(value).dtype, declared.dtype, converts=converts):
                value = builder.cast(value, declared.dtype)
        elif isinstance(declared, _SymInt) and isinstance(builder.example(value), Node):
            # Before release 1.1, a tensor of one element may be declared as the number that is read from it.
            value = value if scalars.from_data(builder, value) else scalars.item(builder, value)
        self._made[index] = value

    def _read(self, index: int, *, listed: bool = False) -> Argument:
        if index in self._made:
            return self._made[index]
        value = self._declared(index)
        if isinstance(value, Indices) and not listed:
            return tuple(self._read(member, listed=True) for member in value.items)
        if self._graph.is_constant(index):
            return self._builder.weight(*self._array(self._tensor(index)))
        if isinstance(value, _Tensor | _SymInt | Indices):
            raise ProgramError(f"the file is damaged: {self._builder.label} reads a value that nothing writes")
        return value
