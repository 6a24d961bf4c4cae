"""The one way to write a method's calls."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from devfw.program import walk
from devfw.program.data import Argument, Block, Call, Method, Ref


class Builder:
    """Collects `calls`, and numbers their results from `first`. `label` goes to each call that is given none."""

    def __init__(self, first: int = 0) -> None:
        self.calls: list[Call] = []
        self.label = ""
        self._numbers = itertools.count(first)

    @staticmethod
    def beside(method: Method) -> Builder:
        """For more calls in `method`, whose own numbers it leaves alone."""
        taken = (result + 1 for call in walk.every_call(walk.body(method)) for result in call.results)
        return Builder(max([len(method.inputs), *taken]))

    def new_value(self) -> Ref:
        return Ref(next(self._numbers))

    def call_for(self, count: int, op: str, *args: Argument, label: str | None = None) -> tuple[Ref, ...]:
        """Append a call, and give its first `count` results."""
        call = Call(op, args, tuple(itertools.islice(self._numbers, count)), self.label if label is None else label)
        self.append(call)
        return tuple(map(Ref, call.results))

    def call(self, op: str, *args: Argument, label: str | None = None) -> Ref:
        return self.call_for(1, op, *args, label=label)[0]

    def append(self, call: Call) -> None:
        self.calls.append(call)

    @contextmanager
    def block(self) -> Iterator[list[Call]]:
        """Collect calls apart from the method's own."""
        outer, self.calls = self.calls, []
        try:
            yield self.calls
        finally:
            self.calls = outer

    @contextmanager
    def labelled(self, label: str) -> Iterator[None]:
        outer, self.label = self.label, label
        try:
            yield
        finally:
            self.label = outer

    def body(self, parameters: int, write: Callable[[tuple[Ref, ...]], Sequence[Argument]]) -> Block:
        """The block of the calls that `write` makes from its parameters, with the results that it gives."""
        with self.block() as calls:
            results = tuple(write(self.call_for(parameters, walk.PARAMETERS) if parameters else ()))
        return Block(walk.without_dead_calls(calls, results), results)
