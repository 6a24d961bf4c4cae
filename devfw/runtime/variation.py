"""Which of a stage's sizes and numbers vary among its calls, and so become symbols in its next plan."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from devfw import sizes
from devfw.lowering import pairs
from devfw.store import DeviceTensor

TENSORS = (np.ndarray, DeviceTensor)


@dataclass(frozen=True)
class Foreign:
    """An input of a type that the IR lacks, such as uint32. A stage can measure it, or hand it on."""

    position: int
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


def _is_tensor(value: Any) -> bool:
    return isinstance(value, TENSORS) and value.dtype in pairs.LOWERED_TYPES


def _is_number(value: Any) -> bool:
    return abs(value) < 2**63 if type(value) is int else type(value) is float and math.isfinite(value)


class Inputs(NamedTuple):
    """A call's `numbers`, which are its tensors' sizes and its Python numbers, and the `form` of all the rest."""

    form: tuple[Hashable, ...]
    numbers: list[Any]

    @staticmethod
    def of(values: Sequence[Any]) -> Inputs:
        form: list[Hashable] = []
        numbers = []
        for value in values:
            if _is_tensor(value):
                form.append((len(value.shape), value.dtype))
                numbers += value.shape
            elif _is_number(value):
                form.append(type(value).__name__)
                numbers.append(value)
            else:
                form.append((value.shape, value.dtype) if isinstance(value, TENSORS) else repr(value))
        return Inputs(tuple(form), numbers)


def _meanings(values: Sequence[Any]) -> Iterator[tuple[str, bool]]:
    """The name of each of `Inputs.numbers`, and whether it is a size of a tensor."""
    for position, value in enumerate(values):
        if _is_tensor(value):
            yield from ((f"in{position}.shape[{axis}]", True) for axis in range(len(value.shape)))
        elif _is_number(value):
            yield f"in{position}", False


class History:
    """The calls of one form that have needed a plan. Sizes that were equal in each of them are one group."""

    def __init__(self, first: Inputs) -> None:
        self._first = first.numbers
        self.groups = [0] * len(first.numbers)
        self.has_varied = [False] * len(first.numbers)
        self.calls = 0

    def add(self, inputs: Inputs) -> None:
        found: dict[Hashable, int] = {}
        for position, number in enumerate(inputs.numbers):
            self.groups[position] = found.setdefault((self.groups[position], repr(number)), len(found))
            self.has_varied[position] |= number != self._first[position]


class Pattern:
    """Stand-ins for `values`, as `given`. Python numbers are symbols if there is a `history`.

    So are the sizes that have varied, if `shapes_vary` and more than one call has needed a plan: a model that is only
    ever called at one shape gets the plan that is best for just that.
    """

    def __init__(self, values: Sequence[Any], history: History | None = None, *, shapes_vary: bool = False) -> None:
        self.symbols = sizes.Symbols(shapes_vary=shapes_vary)
        self._form, numbers = Inputs.of(values)
        self._meanings = list(_meanings(values))
        self._sources: list[int] = []  # The position that gives each symbol its value.
        self._fixed = dict(enumerate(numbers))
        self._twins: dict[int, int] = {}  # From a position to the earlier one that it must equal.
        if history is not None:
            self._free(numbers, history, shapes_vary and history.calls > 1)
        each = iter(numbers)
        self.given = [self._stand_in(position, value, each) for position, value in enumerate(values)]

    def _free(self, numbers: list[Any], history: History, with_sizes: bool) -> None:
        """Put symbols into `numbers`."""
        leaders: dict[int, int] = {}
        for position in sorted(range(len(numbers)), key=lambda position: not self._meanings[position][1]):
            (meaning, is_size), group = self._meanings[position], history.groups[position]
            if is_size and not (with_sizes and history.has_varied[position] and numbers[position] > 1):
                continue
            del self._fixed[position]
            if group in leaders:
                self._twins[position], numbers[position] = leaders[group], numbers[leaders[group]]
                continue
            self._sources.append(position)
            numbers[position] = sizes.Number.symbol(self.symbols, meaning, numbers[position])
            if is_size:
                leaders[group] = position

    @staticmethod
    def _stand_in(position: int, value: Any, numbers: Iterator[Any]) -> Any:
        if _is_tensor(value):
            return pairs.placeholder(tuple(next(numbers) for _ in value.shape), value.dtype)
        if isinstance(value, TENSORS):
            return Foreign(position, value.shape)
        return next(numbers) if _is_number(value) else value

    @property
    def has_symbols(self) -> bool:
        return bool(self._sources)

    def bind(self, inputs: Inputs) -> str:
        """Give the symbols the values of `inputs`, or else say why those do not fit."""
        form, numbers = inputs
        if form != self._form:
            return "the inputs are of other types or ranks"
        for position, fixed in self._fixed.items():
            if numbers[position] != fixed:
                return f"the plan assumed that {self._meanings[position][0]} is {fixed}"
        for position, leader in self._twins.items():
            if numbers[position] != numbers[leader]:
                return f"the plan assumed that {self._meanings[position][0]} equals {self._meanings[leader][0]}"
        self.symbols.bind([numbers[position] for position in self._sources])
        return ""
