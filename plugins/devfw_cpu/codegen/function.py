"""One LLVM function, written as text, with structured control flow.

An instruction without side effects is written once, in the outermost scope that knows all its operands. So a kernel may
compute an address wherever it is handy, and LLVM needs next to no optimisation passes, which are most of its time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from devfw.ir import Scalar
from devfw.ir.dtypes import INT64, DType
from devfw_cpu.codegen.values import ADDRESS, Index, Pointer, Value, literal, type_name
from devfw_cpu.isa import Isa

ENTRY = "devfw_entry"


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    known: dict[str, Value] = field(default_factory=dict)


class Variable:
    """A value that changes in a loop or a branch. It ends up in a register."""

    def __init__(self, code: Function, initial: Value) -> None:
        self._code, self._dtype, self._lanes = code, initial.dtype, initial.lanes
        self._slot = code.stack_slot(initial.type)
        self.value = initial

    @property
    def value(self) -> Value:
        text = f"load {type_name(self._dtype, self._lanes)}, {self._slot}"
        return self._code.effect(text, self._dtype, self._lanes)

    @value.setter
    def value(self, new: Value) -> None:
        self._code.statement(f"store {new}, {self._slot}")


class Function:
    """A function that returns nothing. Its arguments are addresses or 64-bit integers."""

    def __init__(self, isa: Isa, argument_types: Sequence[DType]) -> None:
        self.isa = isa
        self.features: set[str] = set()  # Extensions beyond those of the ISA.
        self._scopes = [_Scope()]
        self._serials = itertools.count()
        self._declarations: dict[str, None] = {}
        self._slots: list[str] = []
        self.arguments = [Value(self, self.fresh_name(), dtype, 1, 0) for dtype in argument_types]

    def text(self) -> str:
        features = ",".join(f"+{name}" for name in sorted(self.features))
        attributes = f'nounwind "target-features"="{features}"' if features else "nounwind"
        head = f"define void @{ENTRY}({', '.join(map(str, self.arguments))}) {attributes} {{"
        return "\n".join([*self._declarations, head, *self._slots, *self._scopes[0].lines, "ret void", "}"])

    def fresh_name(self) -> str:
        return f"%v{next(self._serials)}"

    def stack_slot(self, llvm_type: str) -> Value:
        """LLVM moves a slot into a register only if the function's first block allocates it."""
        slot = Value(self, self.fresh_name(), ADDRESS, 1, 0)
        self._slots.append(f"{slot.name} = alloca {llvm_type}")
        return slot

    def statement(self, text: str) -> None:
        self._scopes[-1].lines.append(text)

    def effect(self, text: str, dtype: DType, lanes: int) -> Value:
        """The result of an instruction that must run exactly here."""
        result = Value(self, self.fresh_name(), dtype, lanes, len(self._scopes) - 1)
        self.statement(f"{result.name} = {text}")
        return result

    def pure(self, text: str, dtype: DType, lanes: int, *operands: Value) -> Value:
        """The result of an instruction that depends on `operands` alone, and cannot fail."""
        depth = 0
        for operand in operands:
            if operand.depth > depth:
                depth = operand.depth
        scope = self._scopes[depth]
        result = scope.known.get(text)
        if result is None:
            result = scope.known[text] = Value(self, self.fresh_name(), dtype, lanes, depth)
            scope.lines.append(f"{result.name} = {text}")
        return result

    def constant(self, number: Scalar, dtype: DType = INT64, lanes: int = 1) -> Value:
        if lanes == 1 and dtype is INT64:  # By far the most common.
            return Value(self, str(int(number)), dtype, 1, 0)
        return self.vector([number] * lanes, dtype)

    def vector(self, numbers: Sequence[Scalar], dtype: DType) -> Value:
        words = {number: literal(number, dtype) for number in numbers}
        element = type_name(dtype, 1)
        name = ", ".join([f"{element} {words[number]}" for number in numbers])
        return Value(self, words[numbers[0]] if len(numbers) == 1 else f"<{name}>", dtype, len(numbers), 0)

    def index(self, index: Index) -> Value:
        return index if isinstance(index, Value) else self.constant(index)

    def variable(self, initial: Index) -> Variable:
        return Variable(self, self.index(initial))

    def declare(self, name: str, result_type: str, operands: Sequence[Value]) -> str:
        """Declare a function of the C library or of LLVM, and give the instruction that calls it."""
        self._declarations[f"declare {result_type} @{name}({', '.join(x.type for x in operands)})"] = None
        return f"call {result_type} @{name}({', '.join(map(str, operands))})"

    def call(self, function: Value, *operands: Index | Pointer) -> None:
        """Call the function at an address, and drop any result."""
        values = [x.address if isinstance(x, Pointer) else self.index(x) for x in operands]
        self.statement(f"call void {function.name}({', '.join(map(str, values))})")

    @contextmanager
    def _scope(self) -> Iterator[None]:
        self._scopes.append(_Scope())
        yield
        inner = self._scopes.pop()
        self._scopes[-1].lines += inner.lines

    def _label(self, name: str) -> None:
        self.statement(f"{name[1:]}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self.fresh_name(), self.fresh_name()
        with self._scope():
            self.statement(f"br {condition}, label {body}, label {after}")
            self._label(body)
            yield
            self.statement(f"br label {after}")
            self._label(after)

    @contextmanager
    def repeat_while(self, condition: Callable[[], Value]) -> Iterator[None]:
        head = self.fresh_name()
        with self._scope():
            self.statement(f"br label {head}")
            self._label(head)
            with self.when(condition()):
                yield
                self.statement(f"br label {head}")
                self._label(self.fresh_name())

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        """Count as `range` does. The step is positive."""
        if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int) and start < stop <= start + step:
            yield self.constant(start)
            return
        counter, head, after = self.variable(start), self.fresh_name(), self.fresh_name()
        with self._scope():
            self.statement(f"br {self.index(start) < stop}, label {head}, label {after}")
            self._label(head)
            position = counter.value
            yield position
            counter.value = following = position + step
            self.statement(f"br {following < stop}, label {head}, label {after}")
            self._label(after)
