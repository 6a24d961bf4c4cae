"""The instructions of a .pte method, and the loops among them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from devfw.errors import ProgramError, Unsupported
from devfw.frontends.pte import names
from devfw.program.binary import Table, item

KERNEL, DELEGATE, MOVE, JUMP, FREE = range(1, 6)
COPY = "aten.copy.default"
COPY_ROW = "executorch_prim.et_copy_index.tensor"


@dataclass(frozen=True)
class Instruction:
    kind: int
    first: int  # The operator, the delegate, the source of a move or the condition of a jump.
    second: int  # The destination of a move or of a jump.
    args: tuple[int, ...]

    @classmethod
    def read(cls, entry: Table) -> Instruction:
        kind, table = entry.union(0)
        if kind in (KERNEL, DELEGATE):
            return cls(kind, table.integer(0, "i"), 0, table.numbers(1, "i"))
        if kind not in (MOVE, JUMP, FREE):
            raise ProgramError(
                f"the file is damaged, or newer than devfw: an instruction is of the unknown kind {kind}"
            )
        return cls(kind, table.integer(0, "i"), table.integer(1, "i"), ())


@dataclass(frozen=True)
class Loop:
    """A `map` or a `scan`, the only loops that the exporter writes. The numbers are those of values.

    A turn selects a row of each sequence, runs the body, copies what it carries on, puts its rows into the stacks,
    adds 1 to the counter, compares that with the length, and jumps back.
    """

    body: range
    end: int
    counter: int
    length: int
    rows: Sequence[tuple[int, int]]  # The sequence, and where its row goes.
    carried: Sequence[tuple[int, int]]  # The value, and where the body leaves its next one.
    stacks: Sequence[tuple[int, int]]  # The result, and where the body leaves its row.


def find_loops(code: Sequence[Instruction], operators: Sequence[str]) -> dict[int, Loop]:
    """By the position at which each starts."""
    jumps = [(jump.second, end) for end, jump in enumerate(code) if jump.kind == JUMP and 0 <= jump.second <= end]
    return {start: _loop(code, operators, start, end) for start, end in jumps}


def _loop(code: Sequence[Instruction], operators: Sequence[str], start: int, jump: int) -> Loop:
    def run_of(op: str, count: int, positions: Iterable[int], counter: int | None = None) -> list[tuple[int, ...]]:
        """The arguments of the calls at the first of `positions`, for as long as they are of this kind."""

        def fits(call: Instruction) -> bool:
            if call.kind != KERNEL or len(call.args) != count or counter not in (None, call.args[2]):
                return False
            return names.functional(item(operators, call.first, "operator")) == op

        return [call.args for call in itertools.takewhile(fits, map(code.__getitem__, positions))]

    end = jump - 2
    tests = run_of("executorch_prim.eq.Scalar", 3, range(jump - 1, max(end, start), -1))
    counter, length, _ = tests[0] if tests else (-1, -1, -1)
    rows = run_of("aten.select.int", 5, range(start, end), counter)
    start += len(rows)
    if not rows or not run_of("executorch_prim.add.Scalar", 3, [end], counter):
        raise Unsupported(f"the loop that ends at instruction {jump} is neither a map nor a scan")
    stacks = run_of(COPY_ROW, 3, reversed(range(start, end)), counter)
    carried = run_of(COPY, 4, reversed(range(start, end - len(stacks))))
    return Loop(
        range(start, end - len(stacks) - len(carried)),
        jump + 1,
        counter,
        length,
        rows=[(args[0], args[-1]) for args in rows],
        carried=[(args[0], args[1]) for args in reversed(carried)],
        stacks=[(args[0], args[1]) for args in reversed(stacks)],
    )
