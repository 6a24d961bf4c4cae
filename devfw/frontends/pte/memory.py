"""Following a .pte's memory plan, to turn its writes into values.

The instructions alone do not say everything. A static reshape is just a second tensor at its source's address, state
is a tensor that is read before it is written, and an update in place changes every tensor at its address.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

import numpy as np

from devfw.errors import ProgramError
from devfw.frontends.pte.builder import Builder
from devfw.frontends.pte.container import Container
from devfw.frontends.pte.values import Tensor
from devfw.ir.dtypes import Array
from devfw.program import Argument, Ref, StateRef, WeightRef

_SHARED_ARENA = 2  # Where the exporter puts state that methods share. Each method has its other arenas to itself.


def _is_shared(tensor: Tensor) -> bool:
    """Whether other methods see this tensor, if it is state. The caller supplies an unplanned buffer by its name."""
    return tensor.place[0] == _SHARED_ARENA and tensor.device == "cpu:0" if tensor.place else bool(tensor.name)


@dataclass
class State:
    """The state of a whole program."""

    arrays: dict[str, Array] = field(default_factory=dict)
    _names: dict[Hashable, str] = field(default_factory=dict)

    def declare(self, method: str, tensor: Tensor, first_value: Array | None) -> str:
        """The name of the state that `tensor` shows. It starts at zero, unless some method stores a first value."""
        key = (tensor.place or tensor.name) if _is_shared(tensor) else (method, tensor.place)
        if key not in self._names:
            name = tensor.name or f"state{len(self.arrays)}"
            while name in self.arrays:
                name += "'"
            self._names[key] = name
            self.arrays[name] = np.broadcast_to(np.zeros((), tensor.dtype), tensor.sizes)
        name = self._names[key]
        if (self.arrays[name].dtype, self.arrays[name].size) != (tensor.dtype, tensor.size):
            raise ProgramError(f"the file is damaged: its methods disagree on the type or size of {name}")
        if first_value is not None:
            self.arrays[name] = first_value.reshape(self.arrays[name].shape)
        return name


def _address(tensor: Tensor) -> Hashable:
    """An empty tensor may have the offset of any other, and so has no address but itself."""
    return tensor.place if tensor.place and tensor.size else tensor


class Memory:
    """What each address of one method holds, at the instruction that is being lifted."""

    def __init__(
        self, method: str, tensors: list[Tensor], container: Container, state: State, builder: Builder
    ) -> None:
        self._method, self._container, self._state, self._builder = method, container, state, builder
        # For each address, the tensor last written there and the dynamic views of it, with their values.
        self.contents: dict[Hashable, dict[Tensor, Argument]] = {}
        self.devices: dict[Ref | WeightRef | StateRef, str] = {}
        self._state_at: dict[Hashable, tuple[Tensor, StateRef]] = {}
        # A view of a buffer may be read before the buffer, which alone has the name and the first value.
        self._buffers = {t.place: t for t in reversed(tensors) if t.place and t.size and (t.name or t.data_index)}

    def write(self, tensor: Tensor, value: Argument) -> None:
        self.contents[_address(tensor)] = {tensor: value}
        self._annotate(tensor, value)

    def add_view(self, tensor: Tensor, value: Argument) -> None:
        self.contents[_address(tensor)] = {**self._held(_address(tensor)), tensor: value}

    def read(self, tensor: Tensor) -> Argument:
        held = self._held(_address(tensor))
        if not held:
            if tensor.size == 0:
                return self._builder.weight(None, np.empty(tensor.sizes, tensor.dtype))
            if tensor.place is None and (tensor.external or tensor.data_index):
                return self._annotate(tensor, self._constant(tensor))
            buffer = self._buffers.get(tensor.place, tensor) if tensor.place else tensor
            self._declare_state(buffer, self._first_value(buffer))
            held = self._held(_address(tensor))
        if tensor in held:
            return held[tensor]
        source = next(iter(held.values()))
        if self._builder.node(source).dtype != tensor.dtype:
            raise ProgramError(f"the file is damaged: {self._builder.label} reads a tensor that nothing writes")
        return self._builder.reshape(source, tensor.sizes)

    def claim_if_shared(self, tensor: Tensor) -> None:
        """Make `tensor` state although this method does not read it, because another may."""
        if _is_shared(tensor) and not self._held(_address(tensor)):
            self.read(tensor)

    def add_state(self, first_value: Array) -> Tensor:
        """State that a delegate keeps for itself."""
        axes = tuple(range(first_value.ndim))
        tensor = Tensor(first_value.dtype, first_value.shape, axes, name=f"cache{len(self._state.arrays)}")
        self._declare_state(tensor, first_value)
        return tensor

    def is_state(self, address: Hashable) -> bool:
        return address in self._state_at

    def updates(self) -> dict[str, Argument]:
        """The value that each piece of state has now, if it has changed."""
        updates = {}
        for tensor, ref in self._state_at.values():
            if _address(tensor) in self.contents and (value := self.read(tensor)) != ref:
                shape = self._state.arrays[ref.name].shape
                same = self._builder.node(value).shape == shape
                updates[ref.name] = value if same else self._builder.reshape(value, shape)
        return updates

    def _held(self, address: Hashable) -> dict[Tensor, Argument]:
        if address in self.contents or address not in self._state_at:
            return self.contents.get(address, {})
        tensor, ref = self._state_at[address]
        same = self._state.arrays[ref.name].shape == tensor.sizes
        return {tensor: ref if same else self._builder.reshape(ref, tensor.sizes)}

    def _constant(self, tensor: Tensor) -> Argument:
        if tensor.external:
            return self._builder.weight(tensor.name, self._external(tensor))
        return self._builder.weight(tensor.data_index, self._array(tensor, self._container.constant(tensor.data_index)))

    def _external(self, tensor: Tensor) -> Array:
        data, length = self._container.named(tensor.name), tensor.size * tensor.dtype.itemsize
        if len(data) != length:
            raise ProgramError(
                f"the weight {tensor.name!r} has {len(data):,} bytes in the .ptd file, but {length:,} in the program. "
                "Use the .ptd files that were exported with it"
            )
        return self._array(tensor, data)

    def _first_value(self, tensor: Tensor) -> Array | None:
        if tensor.external:
            return self._external(tensor)
        if tensor.data_index:
            return self._array(tensor, self._container.first_value(tensor.data_segment, tensor.data_index))
        return None

    def _array(self, tensor: Tensor, data: memoryview) -> Array:
        """Exporters store a tensor row by row whatever order they declare, but from release 1.2 keep channels last."""
        if tensor.is_channels_last and not self._container.is_before_1_0:
            return tensor.array(data)
        return replace(tensor, order=tuple(sorted(tensor.order))).array(data)

    def _declare_state(self, tensor: Tensor, first_value: Array | None) -> None:
        if tensor.place is None and not tensor.name:
            raise ProgramError(f"the file is damaged: {self._builder.label} reads a tensor that nothing writes")
        name = self._state.declare(self._method, tensor, first_value)
        ref = self._builder.state(name, self._state.arrays[name])
        self._state_at[_address(tensor)] = tensor, ref
        self._annotate(tensor, ref)

    def _annotate(self, tensor: Tensor, value: Argument) -> Argument:
        if tensor.device != "cpu:0" and isinstance(value, Ref | WeightRef | StateRef):
            self.devices[value] = tensor.device
        return value
