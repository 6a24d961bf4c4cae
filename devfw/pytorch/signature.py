"""The inputs and outputs of an exported method: their names, their sizes and how they nest."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch

from devfw.errors import Unsupported
from devfw.ir.dtypes import BOOL, FLOAT64, INT64
from devfw.program import Argument, Dim, Ref, Spec, Tree
from devfw.pytorch.calls import CallWriter
from devfw.pytorch.private import pytree
from devfw.pytorch.values import numpy_type

_SCALAR_TYPES = {torch.SymInt: INT64, torch.SymFloat: FLOAT64, torch.SymBool: BOOL}
_PLAIN_KINDS: dict[type, Any] = {tuple: "tuple", list: "list", dict: "dict"}


def is_variable(value: object) -> bool:
    """Whether a traced input or output may differ between calls."""
    return isinstance(value, (torch.Tensor, *_SCALAR_TYPES))


def _rebuild(spec: pytree.TreeSpec, values: list[Any]) -> Any:
    return pytree.SUPPORTED_NODES[spec.type].unflatten_fn(values, spec.context)


def _keys(spec: pytree.TreeSpec) -> tuple[Any, ...] | None:
    """The keys of a mapping or the fields of a dataclass. Any other container is a sequence."""
    if spec.type is collections.namedtuple or issubclass(spec.type, tuple | list):
        return None
    for names in (spec.context, *(spec.context if isinstance(spec.context, list | tuple) else ())):
        listed = isinstance(names, list | tuple) and len(names) == spec.num_children
        if listed and all(isinstance(name, str | int) for name in names):
            return tuple(names)
    return None


def tree_of(spec: pytree.TreeSpec, leaves: Iterator[Any]) -> Tree:
    """`leaves` gives the traced values in order."""
    if spec.is_leaf():
        value = next(leaves)
        return Tree("leaf") if is_variable(value) else Tree("constant", value=value)
    children = tuple(tree_of(spec.child(index), leaves) for index in range(spec.num_children))
    keys = _keys(spec)
    if spec.type in _PLAIN_KINDS and (keys is not None or spec.type is not dict):
        return Tree(_PLAIN_KINDS[spec.type], children, keys or ())
    return Tree("tuple" if keys is None else "dict", children, keys or (), container=functools.partial(_rebuild, spec))


def leaf_names(tree: Tree, name: str = "") -> Iterator[str]:
    """The path to each leaf, such as "past.0.key"."""
    if tree.kind == "leaf":
        yield name
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from leaf_names(child, f"{name}.{key}" if name else str(key))


def parameters_of(exported: torch.export.ExportedProgram, values: Sequence[Any]) -> Tree:
    positional, keywords = tree_of(exported.call_spec.in_spec, iter(values)).children
    declared = exported.module_call_graph[0].signature.forward_arg_names or ()
    count = len(positional.children)
    names = declared[:count] if len(declared) >= count else [f"in{index}" for index in range(count)]
    return Tree("dict", positional.children + keywords.children, (*names, *keywords.keys))


class Sizes:
    """The sizes that vary between calls. `minimums` holds the lower bounds that the user declared, by name."""

    def __init__(self, ranges: Mapping[sympy.Expr, Any], minimums: Mapping[str, int]) -> None:
        self._ranges = ranges
        self._minimums = minimums

    def spec(self, name: str, value: Any) -> Spec:
        if not isinstance(value, torch.Tensor):
            return Spec(name, _SCALAR_TYPES[type(value)], (), scalar=True)
        return Spec(name, numpy_type(value.dtype), tuple(map(self._dim, value.shape)))

    def _dim(self, size: int | torch.SymInt) -> int | Dim:
        if isinstance(size, int) or size.node.expr.is_Integer:
            return int(size)
        expression, shapes = size.node.expr, size.node.shape_env
        name = str(expression.xreplace({symbol: _user_symbol(symbol, shapes) for symbol in expression.free_symbols}))
        bounds = self._ranges.get(expression)
        if bounds is None:
            return Dim(name, size.node.hint or 0)
        low = max(int(bounds.lower), 0) if bounds.lower.is_Integer else 0
        # Tracing assumes sizes of 2 or more, and torch itself runs the graph on smaller ones.
        low = max(low if low > 2 else min(low, 1), self._minimums.get(name, 0))
        return Dim(name, size.node.hint or low, low, int(bounds.upper) if bounds.upper.is_Integer else None)


def _user_symbol(symbol: sympy.Symbol, shapes: Any) -> sympy.Symbol:
    sources = (source.name for source in shapes.var_to_sources.get(symbol, ()))
    names = (shapes.source_name_to_debug_name.get(source) for source in sources)
    return sympy.Symbol(next((name for name in names if name and name.isidentifier()), str(symbol)))


class InputSizes:
    """The symbolic sizes of a method's inputs. Making this tells `writer` how to read each symbol off them."""

    def __init__(self, writer: CallWriter, inputs: Sequence[Any], names: Sequence[str]) -> None:
        self._writer = writer
        self._sizes: list[tuple[torch.SymInt, Argument, str]] = []
        for position, (value, name) in enumerate(zip(inputs, names, strict=True)):
            if isinstance(value, torch.SymInt):
                self._sizes.append((value, Ref(position), name))
            for axis, size in enumerate(getattr(value, "shape", ())):
                if isinstance(size, torch.SymInt):
                    read = writer.call("aten.sym_size.int", Ref(position), axis)
                    self._sizes.append((size, read, f"{name}.shape[{axis}]"))
        self._wording: dict[sympy.Symbol, sympy.Symbol] = {}
        for size, actual, description in sorted(self._sizes, key=lambda entry: not entry[0].node.expr.is_Symbol):
            self._bind(size.node.expr, actual, description)

    def _bind(self, expression: sympy.Expr, actual: Argument, description: str) -> None:
        """Of a symbol that no axis has alone, torch allows only `slope * symbol + offset`."""
        for symbol in expression.free_symbols - self._writer.symbols.keys():
            if offset := expression.subs(symbol, 0):
                actual = self._writer.call("operator.sub", actual, self._writer.size(offset))
            if (slope := expression.coeff(symbol)) != 1:
                actual = self._writer.call("operator.floordiv", actual, self._writer.size(slope))
            self._writer.symbols[symbol] = actual
            self._wording[symbol] = sympy.Symbol(description if expression.is_Symbol else "n")

    def write_checks(self) -> None:
        """Check all that tracing assumed about the sizes, beyond the ranges that a `Dim` states."""
        writer = self._writer
        for size, actual, description in self._sizes:
            if not size.node.expr.is_Symbol:
                fits = writer.call("operator.eq", actual, writer.size(size))
                writer.require(fits, f"{description} == {size.node.expr.xreplace(self._wording)}")
        if self._sizes:
            shapes = self._sizes[0][0].node.shape_env
            for condition in dict.fromkeys(guard.expr.xreplace(shapes.replacements) for guard in shapes.guards):
                if condition.free_symbols and condition.free_symbols <= writer.symbols.keys():
                    self._write_guard(condition)

    def _write_guard(self, condition: sympy.Basic) -> None:
        """Sizes of 0 and 1 are excused, as they are in torch: most guards about them only concern strides."""
        writer = self._writer
        try:
            holds = writer.size(condition)
        except Unsupported:  # An indicator function of strides.
            return
        for symbol in sorted(condition.free_symbols, key=str):
            holds = writer.call("operator.or_", holds, writer.call("operator.lt", writer.symbols[symbol], 2))
        writer.require(holds, str(condition.xreplace(self._wording)))
