"""The sizes of a method's inputs that vary between calls, and the checks of them."""

import contextlib
import functools
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch

from devfw.errors import Unsupported
from devfw.program import Argument, Dim, Ref, Spec
from devfw.pytorch.branches import holds
from devfw.pytorch.calls import CallWriter
from devfw.pytorch.signature import SCALAR_TYPES
from devfw.pytorch.values import numpy_type


class Sizes:
    """The sizes that vary between calls. `minimums` holds the lower bounds that the user declared, by name."""

    def __init__(
        self, ranges: Mapping[sympy.Expr, Any], minimums: Mapping[str, int], pinned: Collection[sympy.Basic] = ()
    ) -> None:
        self._ranges = ranges
        self._minimums = minimums
        self._pinned = pinned

    def spec(self, name: str, value: Any) -> Spec:
        if not isinstance(value, torch.Tensor):
            return Spec(name, SCALAR_TYPES[type(value)], (), scalar=True)
        return Spec(name, numpy_type(value.dtype), tuple(map(self._dim, value.shape)))

    def _dim(self, size: int | torch.SymInt) -> int | Dim:
        if isinstance(size, int) or size.node.expr.is_Integer:
            return int(size)
        if size.node.expr in self._pinned:
            return 1
        expression, shapes = size.node.expr, size.node.shape_env
        name = str(expression.xreplace({symbol: _user_symbol(symbol, shapes) for symbol in expression.free_symbols}))
        bounds = self._ranges.get(expression)
        if bounds is None:
            return Dim(name, size.node.hint or 0)
        low = max(int(bounds.lower), 0) if bounds.lower.is_Integer else 0
        # Tracing assumes sizes of 2 or more, so smaller ones are left to the checks of `InputSizes`.
        low = max(low if low > 2 else 0, self._minimums.get(name, 0))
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

    def write_checks(
        self,
        branches: Iterable[sympy.Basic],
        guards: Iterable[sympy.Basic],
        harmless: Collection[tuple[sympy.Symbol, int]],
    ) -> None:
        """Check all that tracing assumed about the sizes, beyond the ranges that a `Dim` states. See `Trace`."""
        writer = self._writer
        for size, actual, description in self._sizes:
            if not size.node.expr.is_Symbol:
                fits = writer.call("operator.eq", actual, writer.size(size))
                writer.require(fits, f"{description} == {size.node.expr.xreplace(self._wording)}")
        for condition in self._about_inputs(branches):
            sizes = sorted(size for symbol, size in harmless if condition.free_symbols == {symbol})
            excuses = [writer.call("operator.eq", writer.size(*condition.free_symbols), size) for size in sizes]
            try:
                self._require(condition, excuses)
            except Unsupported:
                worded = condition.xreplace(self._wording)
                warnings.warn(f"the model is right only where {worded}, and devfw cannot check that.", stacklevel=6)
        for condition in self._about_inputs(guards):
            with contextlib.suppress(Unsupported):  # An indicator function of strides.
                self._require(condition, self._as_for_two(condition))

    def _about_inputs(self, conditions: Iterable[sympy.Basic]) -> list[sympy.Basic]:
        known = self._writer.symbols.keys()
        return [each for each in dict.fromkeys(conditions) if each.free_symbols and each.free_symbols <= known]

    def _require(self, condition: sympy.Basic, excuses: Iterable[Argument]) -> None:
        writer, wording = self._writer, self._wording
        met = functools.reduce(functools.partial(writer.call, "operator.or_"), excuses, writer.size(condition))
        if condition.is_Relational:
            writer.require(
                met, f"{condition.lhs.xreplace(wording)} {condition.rel_op} {condition.rhs.xreplace(wording)}"
            )
        else:
            writer.require(met, str(condition.xreplace(wording)))

    def _as_for_two(self, guard: sympy.Basic) -> list[Argument]:
        """A library's guard with 0 and 1 taken for 2, where that can matter. One that then holds concerns strides."""
        writer, symbols = self._writer, sorted(guard.free_symbols, key=str)
        if len(symbols) == 1 and (not holds(guard, 2) or (holds(guard, 0) and holds(guard, 1))):
            return []
        raised: dict[sympy.Symbol, Argument] = {
            symbol: writer.call("operator.max", writer.symbols[symbol], 2) for symbol in symbols
        }
        actual, writer.symbols = writer.symbols, raised
        try:
            met = writer.size(guard)
        finally:
            writer.symbols = actual
        for symbol in symbols:
            if not symbol.is_positive:  # An integer argument.
                met = writer.call("operator.and_", met, writer.call("operator.ge", actual[symbol], 0))
        return [met]
