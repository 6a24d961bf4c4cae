"""The values of one method, as its instructions read and write them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from devfw.errors import ProgramError
from devfw.frontends.pte.builder import Builder
from devfw.frontends.pte.container import Container
from devfw.frontends.pte.memory import Memory, State
from devfw.frontends.pte.values import Indices, Tensor, Value
from devfw.ir import Node
from devfw.lowering import pairs
from devfw.program import Argument
from devfw.program.binary import item


@dataclass(frozen=True)
class Snapshot:
    contents: dict[Hashable, dict[Tensor, Argument]]
    numbers: dict[int, Argument]


class Frame:
    def __init__(self, method: str, values: list[Value], container: Container, state: State, builder: Builder) -> None:
        self.values = values
        self._builder = builder
        self._indices = {value: index for index, value in enumerate(values) if isinstance(value, Tensor)}
        self._numbers: dict[int, Argument] = {}  # Those that instructions have overwritten.
        self.memory = Memory(method, list(self._indices), container, state, builder)

    def declared(self, index: int) -> Value:
        return item(self.values, index, "value")

    def tensor(self, index: int) -> Tensor:
        if not isinstance(value := self.declared(index), Tensor):
            raise ProgramError(f"the file is damaged: {self._builder.label} needs value {index} to be a tensor")
        return value

    def largest(self, index: int) -> Node | pairs.Complex:
        """An example of a tensor, as the file declares it."""
        tensor = self.tensor(index)
        return pairs.placeholder(tensor.sizes, tensor.dtype)

    def read(self, index: int, *, listed: bool = False) -> Argument:
        value = self.declared(index)
        if isinstance(value, Tensor):
            return self.memory.read(value)
        if not isinstance(value, Indices):
            return self._numbers.get(index, value)
        if listed:
            raise ProgramError("the file is damaged: a list contains a list")
        return tuple(None if member == -1 else self.read(member, listed=True) for member in value.items)

    def read_all(self, indices: Sequence[int]) -> list[Argument]:
        return [self.read(index) for index in indices]

    def write(self, index: int, value: Argument) -> None:
        declared = self.declared(index)
        if not isinstance(declared, Tensor):
            self._numbers[index] = value
        elif declared.size:  # Batch norm declares its unused results as empty.
            self.memory.write(declared, self.fitted(declared, value))

    def fitted(self, tensor: Tensor, value: Argument) -> Argument:
        """`value` with the type and shape that the file declares for it."""
        builder = self._builder
        builder.check_size(value, tensor.sizes, dynamic=tensor.dynamic)
        shape = builder.node(value).shape
        varies = tensor.dynamic and tensor.size > 1
        if len(shape) != len(tensor.sizes) and varies:
            raise ProgramError(f"the file is damaged: {builder.label} gives a tensor of the wrong rank")
        if shape != tensor.sizes and not varies:
            value = builder.reshape(value, tensor.sizes)
        value = builder.cast(value, tensor.dtype)
        if tensor.device != "cpu:0" and not builder.is_newest(value):
            value = builder.call("aten.clone.default", value, None)  # The annotation belongs to the copy alone.
        return value

    def snapshot(self) -> Snapshot:
        return Snapshot(dict(self.memory.contents), dict(self._numbers))

    def restore(self, snapshot: Snapshot) -> None:
        self.memory.contents, self._numbers = dict(snapshot.contents), dict(snapshot.numbers)

    def differences(self, one: Snapshot, other: Snapshot) -> list[int]:
        """The values that outlive two branches and depend on which was taken: those that both write, and state."""
        found = [index for index, number in one.numbers.items() if other.numbers.get(index, number) != number]
        for address in one.contents | other.contents:
            ours, theirs = one.contents.get(address, {}), other.contents.get(address, {})
            tensors = [tensor for tensor in ours if theirs.get(tensor, ours[tensor]) != ours[tensor]]
            if not tensors and ours != theirs and self.memory.is_state(address):
                tensors = list(ours or theirs)
            found += [self._indices[tensor] for tensor in tensors[:1]]
        return found
