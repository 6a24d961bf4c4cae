"""Collecting the calls of a method, and the weights that methods share."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

from devfw.errors import InputError, ProgramError, Unsupported
from devfw.ir import Node, ops
from devfw.ir.dtypes import INT32, Array, DType
from devfw.lowering.aten.generator import KEY_WORDS, with_keys
from devfw.lowering.deferred import Deferred
from devfw.lowering.pairs import Complex
from devfw.lowering.scope import Scope
from devfw.program import Argument, Call, Ref, StateRef, WeightRef, builder, walk
from devfw.program.binary import array_view
from devfw.program.limits import MAX_CALLS

_HASH = re.compile(r"[0-9a-f]{64}$")
_KEYS = Ref(-1)  # For random calls, whose true keys come with each run.


class _DependsOnData(Unsupported):
    """A call's results are not known without the file's word for them."""


class Weights:
    """The constants of a file, each once however many methods and delegates use it."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self._names: dict[object, str] = {}

    def add(self, key: object, array: Array) -> WeightRef:
        """`key` identifies the bytes. It becomes the weight's name if a person could read it."""
        identity = (key, array.dtype, array.size, array.flags.c_contiguous or (array.shape, array.strides))
        if identity not in self._names:
            name = key if isinstance(key, str) and not _HASH.search(key) else f"constant{len(self.arrays)}"
            while name in self.arrays:
                name += "'"
            self._names[identity], self.arrays[name] = name, array
        return WeightRef(self._names[identity])


class Builder(builder.Builder):
    """Appends calls to a method.

    Each call is lowered as it arrives, on the largest inputs that the file allows. That tells the lifting code every
    tensor's type and rank, and lets it compare each result with what the file declares, so that a damaged file is
    refused before anything is allocated for it. Where a size depends on the data, the file's declaration stands in.
    """

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self._steps = 0
        # For an integer that comes from a tensor's data: the value that it started as, and the size added since.
        self.offsets: dict[Argument, tuple[Argument, Argument]] = {}
        self.has_sizes_from_data = False
        self._unknown: set[Argument] = set()  # The Python numbers that only a run can tell.
        self._weights = weights
        self._scope = Scope(weights.arrays, {_KEYS: itertools.repeat(ops.placeholder((KEY_WORDS,), INT32))})

    def start(self, label: str) -> None:
        """Begin an instruction or a delegate's node, which `label` names in calls and errors."""
        self.label, self._steps = label, self._steps + 1
        if self._steps > MAX_CALLS:
            raise ProgramError(f"a method is over the limit of {MAX_CALLS:,} calls")

    def input(self, example: Node | Complex | float) -> Ref:
        ref = self.new_value()
        self._scope.values[ref] = example
        return ref

    def state(self, name: str, array: Array) -> StateRef:
        self._scope.values.setdefault(StateRef(name), ops.placeholder(array.shape, array.dtype))
        return StateRef(name)

    def weight(self, key: object, array: Array) -> Argument:
        ref = self._weights.add(key, array)
        return ref if self.node(ref).shape == array.shape else self.reshape(ref, array.shape)

    def stored_weight(self, stored: tuple[object, memoryview], shape: Sequence[int], dtype: DType) -> Argument:
        return self.weight(stored[0], array_view(stored[1], shape, dtype, "a delegate's constant"))

    def append(self, call: Call) -> None:
        try:
            self._scope.lower([with_keys(call, _KEYS)])
        except Deferred:
            raise _DependsOnData(f"devfw cannot run {call.op} ({call.label}) where the data decides a size") from None
        except (InputError, ProgramError) as error:
            raise ProgramError(f"the file is damaged: {error}") from error
        super().append(call)

    def call_like(self, examples: Sequence[Any], op: str, *args: Argument) -> tuple[Ref, ...]:
        """Append a call that is not lowered now. Its results are taken to be like `examples`."""
        results = tuple(self.new_value() for _ in examples)
        self.calls.append(Call(op, args, tuple(result.id for result in results), self.label))
        self._scope.values.update(zip(results, examples, strict=True))
        self._unknown.update(result for result in results if not isinstance(self.example(result), Node | Complex))
        self.has_sizes_from_data = True
        return results

    def call_declared(self, declared: Sequence[Any], op: str, *args: Argument) -> tuple[Ref, ...]:
        """Append a call whose results the file declares, which is all that is known where the data decides a size."""
        if not self.is_unknown(args):
            try:
                return self.call_for(len(declared), op, *args)
            except _DependsOnData:
                pass
            except ProgramError:
                if not self.has_sizes_from_data:  # Two sizes that are equal in every run may have different bounds.
                    raise
        return self.call_like(declared, op, *args)

    def is_unknown(self, value: Argument) -> bool:
        return not self._unknown.isdisjoint(walk.references(value))

    def is_newest(self, value: Argument) -> bool:
        return bool(self.calls) and isinstance(value, Ref) and value.id in self.calls[-1].results

    def example(self, value: Argument) -> Any:
        """What `value` is for the largest inputs: a node, a number, or a tuple of them."""
        return self._scope.resolve(value)

    def node(self, value: Argument) -> Node | Complex:
        if not isinstance(node := self.example(value), Node | Complex):
            raise ProgramError(f"the file is damaged: {self.label or 'a method'} lacks a tensor that it needs")
        return node

    def check_size(self, value: Argument, sizes: Sequence[int], *, dynamic: bool) -> None:
        node, declared = self.node(value), math.prod(sizes)
        if node.size > declared or (node.size < declared and not dynamic):
            raise ProgramError(
                f"the file is damaged: {self.label} gives the shape {list(node.shape)}, but declares {list(sizes)}"
            )

    def cast(self, x: Argument, dtype: DType) -> Argument:
        if self.node(x).dtype == dtype:
            return x
        return self.call("aten._to_copy.default", x, dtype, None, None, None, False, None)

    def permute(self, x: Argument, axes: Sequence[int]) -> Argument:
        return x if list(axes) == sorted(axes) else self.call("aten.permute.default", x, tuple(axes))

    def reshape(self, x: Argument, sizes: Sequence[Argument]) -> Argument:
        return self.call("aten.view.default", x, tuple(sizes))

    def clamp(self, x: Argument, low: float | None, high: float | None) -> Argument:
        if low is None and high is None:
            return x
        if low == 0 and high is None:
            return self.call("aten.relu.default", x)
        return self.call("aten.clamp.default", x, low, high)
