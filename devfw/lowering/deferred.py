"""Calls that one graph cannot hold: they read a value back, choose a branch by data, or loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NoReturn, TypeAlias

from devfw.lowering.table import lowers
from devfw.program import Call, Ref

# The calls that the runtime makes itself, between two graphs. All else that is deferred comes down to these.
ITEM = "aten._local_scalar_dense.default"  # (tensor) -> the Python number in it
BRANCH = "higher_order.branch"  # (predicate, block if true, block if false) -> the results of one block
WHILE = "higher_order.while_loop"  # (first condition, carried, block: carried -> condition, carried) -> carried
# (carried, sequences, sizes, block: carried, a chunk of each sequence -> carried, chunks) -> carried, joined chunks
CHUNKS = "higher_order.chunks"

# Is given a builder, the call's op and its arguments as the program has them. It writes calls that mean the same, and
# gives their results, each of them once.
Writer: TypeAlias = Callable[..., Sequence[Ref]]


class Deferred(Exception):
    """Raised by a lowering that finds that its call does not fit in a graph. `call` is filled in by the scope.

    The runtime then puts what `write` writes in the call's place, for every later run. So that must be right for all
    sizes, although the lowering saw only one.
    """

    call: Call

    def __init__(self, write: Writer | None = None) -> None:
        super().__init__("a call needs a stage of its own")
        self.write = write


@dataclass(frozen=True)
class AlwaysDeferred:
    """The table's entry for a call that never fits in a graph, which the runtime thus knows before it lowers any."""

    write: Writer | None = None

    def __call__(self, *_: object) -> NoReturn:
        raise Deferred(self.write)


def written_as(*names: str) -> Callable[[Writer], Writer]:
    """Enter a `Writer` as the meaning of these calls."""

    def enter(write: Writer) -> Writer:
        lowers(*names)(AlwaysDeferred(write))
        return write

    return enter


lowers(ITEM, BRANCH, WHILE, CHUNKS)(AlwaysDeferred())
