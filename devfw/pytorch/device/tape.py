"""The record of the ops that have not run yet. Every op of a model passes through here, so it is flat lists."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from devfw.program import Call, Ref

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Form:
    """The calls that one op comes to, without their numbers. Equal forms are one object.

    `Ref(i)` is operand `i` or the result of a call, and `Ref(~i)` is number `i`. The last `results` are the new values
    of the operands `written`. The first `data` numbers are expected to change from one run to the next.
    """

    calls: tuple[Call, ...]
    operands: int
    numbers: int
    results: tuple[Ref, ...]
    written: tuple[int, ...] = ()
    data: int = 0


class Usage:
    """The bytes of the values that have been computed, and are alive."""

    nbytes = 0


class Value:
    """What a storage holds at one time. Nothing but storages refers to one that is still to be computed.

    `data` is None until then. After that it is an array, a device tensor, or the error that prevented it.
    """

    __slots__ = ("__weakref__", "counted", "data", "layout", "on_host", "ref", "tape", "uses")

    if TYPE_CHECKING:
        counted: Usage
        on_host: Any
        uses: int

    def __init__(self, layout: Any, tape: int = -1, ref: int = 0) -> None:
        self.layout, self.tape, self.ref = layout, tape, ref
        self.data: Any = None

    def settle(self, data: Any, usage: Usage) -> Value:
        if self.data is None:
            usage.nbytes += self.layout.nbytes
        self.counted, self.on_host, self.uses, self.data = usage, None, 0, data
        return self

    def __del__(self) -> None:
        if self.data is not None:
            self.counted.nbytes -= self.layout.nbytes


class Step(NamedTuple):
    form: Form
    operands: Sequence[Value]
    numbers: Sequence[Any]
    results: Sequence[Value]


class Passage(NamedTuple):
    """A stretch of a tape. Its `refs` count its results from 0, and its operands from ~0. It gives those `kept`."""

    forms: Sequence[Form]
    refs: Sequence[int]
    numbers: Sequence[Any]
    layouts: Sequence[Any]
    kept: Sequence[int]


def _dead() -> None:
    """Stands for a weak reference to a value that has gone."""


class Tape:
    """`refs` has the operands of each of `forms` in turn: `i` for result `i`, and `~i` for input `i`."""

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.forms: list[Form] = []
        self.refs: list[int] = []
        self.numbers: list[Any] = []
        self.inputs: list[Value] = []
        self.results: list[Callable[[], Value | None]] = []
        self.layouts: list[Any] = []  # Of the results.

    def ref_of(self, value: Value) -> int:
        if value.tape != self.serial:
            value.tape, value.ref = self.serial, ~len(self.inputs)
            self.inputs.append(value)
        return value.ref

    def add(self, step: Step) -> None:
        self.forms.append(step.form)
        self.refs += map(self.ref_of, step.operands)
        self.numbers += step.numbers
        for value in step.results:
            value.tape, value.ref = self.serial, len(self.results)
            self.results.append(weakref.ref(value))
            self.layouts.append(value.layout)

    def mark(self) -> tuple[int, int, int, list[Value | None]]:
        """The present end. It keeps the results so far alive."""
        return len(self.forms), len(self.refs), len(self.numbers), [result() for result in self.results]

    def passage(self, mark: Any, wanted: Sequence[Value]) -> tuple[Passage, list[Value], list[int]]:
        """All since `mark`, its operands, and where `wanted` are among those and then the results that it gives."""
        forms, refs, numbers, earlier = mark
        start, wanted_refs = len(earlier), [self.ref_of(value) for value in wanted]
        outer = list(dict.fromkeys(ref for ref in (*self.refs[refs:], *wanted_refs) if ref < start))
        kept = list(dict.fromkeys(ref for ref in wanted_refs if ref >= start))
        place = {ref: at for at, ref in enumerate([*outer, *kept])}
        local = [ref - start if ref >= start else ~place[ref] for ref in self.refs[refs:]]
        passage = Passage(
            self.forms[forms:], local, self.numbers[numbers:], self.layouts[start:], [ref - start for ref in kept]
        )
        operands = [earlier[ref] if ref >= 0 else self.inputs[~ref] for ref in outer]
        return passage, operands, [place[ref] for ref in wanted_refs]

    def repeat(self, passage: Passage, operands: Sequence[Value]) -> list[Value]:
        start, count = len(self.results), len(passage.layouts)
        own = [*range(start, start + count), *reversed([self.ref_of(value) for value in operands])]
        self.forms += passage.forms
        self.refs += map(own.__getitem__, passage.refs)
        self.numbers += passage.numbers
        self.layouts += passage.layouts
        self.results += [_dead] * count
        kept = [Value(passage.layouts[at], self.serial, start + at) for at in passage.kept]
        for value in kept:
            self.results[value.ref] = weakref.ref(value)
        return kept

    def alive(self) -> dict[int, Value]:
        """The results that a tensor still holds. Only those need to be stored."""
        return {position: value for position, result in enumerate(self.results) if (value := result()) is not None}

    def steps(self) -> Iterator[Step]:
        """With new values in the place of those that have died."""
        results = [result() or Value(layout) for result, layout in zip(self.results, self.layouts, strict=True)]
        operands = (results[ref] if ref >= 0 else self.inputs[~ref] for ref in self.refs)
        numbers, made = iter(self.numbers), iter(results)
        for form in self.forms:
            yield Step(
                form,
                list(itertools.islice(operands, form.operands)),
                list(itertools.islice(numbers, form.numbers)),
                list(itertools.islice(made, len(form.results))),
            )
