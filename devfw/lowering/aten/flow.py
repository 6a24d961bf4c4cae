"""Conditionals and scans. What the sizes settle stays in the graph, and the rest is left to the runtime."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

from devfw.ir import Node, ops
from devfw.lowering.aten.common import Ints, Operand, require
from devfw.lowering.aten.joins import stack
from devfw.lowering.aten.views import unbind
from devfw.lowering.deferred import BRANCH, CHUNKS, Deferred, written_as
from devfw.lowering.table import lowers
from devfw.program import Argument, Block, Ref, walk
from devfw.program.builder import Builder
from devfw.sizes import varies

UNROLLED = "unrolled:"  # Before the name of a loop, it has the loop unrolled whatever its length.
_LONGEST_UNROLLED = 128  # Compiling takes time for each step, and so does a trip to the host for each chunk.
_CHUNK_SIZES = (32, 8, 2, 1)  # Each is one plan. The short ones finish a sequence in at most 7 more turns.


class Lowered(Protocol):
    """A block, as the scope hands it to a lowering."""

    copies: int

    def __call__(self, *parameters: Operand, copies: int = 1) -> list[Any]: ...


def is_short(length: int) -> bool:
    """Whether a loop of this many turns is worth unrolling."""
    return not varies(length) and length <= _LONGEST_UNROLLED


def chunk_sizes(length: int | None = None, copies: int = 1) -> tuple[int, ...]:
    """A fixed length is cut into as few equal chunks as are short. The other sizes take what is left."""
    if length is None or varies(length):
        return _CHUNK_SIZES
    size = length // math.ceil(length / max(_LONGEST_UNROLLED // copies, _CHUNK_SIZES[0]))
    return size, *(other for other in _CHUNK_SIZES if other < size)


def loop_in_chunks(
    builder: Builder, first: Sequence[Argument], sequences: Sequence[Argument], sizes: Ints, turn: Block
) -> Sequence[Ref]:
    """`turn` takes what is carried and a chunk of each sequence. It gives what is carried on, and chunks to join."""
    outputs = len(turn.results) - len(first)

    def cut(given: tuple[Ref, ...]) -> list[Ref]:
        return [builder.call("aten.index_select.default", x, 0, given[0]) for x in given[1:]]

    def join(given: tuple[Ref, ...]) -> list[Ref]:
        return [builder.call("aten.cat.default", given[at::outputs], 0) for at in range(outputs)]

    blocks = turn, builder.body(1 + len(sequences), cut), builder.body(2 * outputs, join)
    return builder.call_for(len(turn.results), CHUNKS, tuple(first), tuple(sequences), tuple(sizes), *blocks)


def _one_branch(builder: Builder, _op: str, predicate: Argument, if_true: Block, if_false: Block) -> Sequence[Ref]:
    return builder.call_for(len(if_true.results), BRANCH, predicate, if_true, if_false)


@lowers("higher_order.cond")
def cond(predicate: Operand, if_true: Lowered, if_false: Lowered) -> list[Operand]:
    known = ops.scalar_value(predicate) if isinstance(predicate, Node) else predicate
    if known is None:
        raise Deferred(_one_branch)
    try:
        return if_true() if known else if_false()
    except Deferred:
        raise Deferred(_one_branch) from None


@written_as("devfw.scan_in_chunks")
def _chunked(builder: Builder, _op: str, *args: Any) -> Sequence[Ref]:
    """For a length that is known to vary, so that no plan is made for just the first."""
    return _in_chunks(chunk_sizes(), builder, "higher_order.scan", *args)


def _in_chunks(sizes: Ints, builder: Builder, op: str, first: Any, sequences: Any, step: Block) -> Sequence[Ref]:
    def turn(given: tuple[Ref, ...]) -> Sequence[Ref]:
        return builder.call_for(len(step.results), UNROLLED + op, given[: len(first)], given[len(first) :], step)

    block = builder.body(len(first) + len(sequences), turn)
    return loop_in_chunks(builder, first, sequences, sizes, block)


def _row_by_row(builder: Builder, _op: str, first: Any, sequences: Any, step: Block) -> Sequence[Ref]:
    """For a step that is no single graph itself."""
    parameters, calls = walk.opened(step)
    carried = len(first)

    def turn(given: tuple[Ref, ...]) -> list[Argument]:
        rows = [builder.call("aten.select.int", chunk, 0, 0) for chunk in given[carried:]]
        values: dict[Argument, Argument] = dict(zip(parameters, (*given[:carried], *rows), strict=True))
        bound = walk.substituted_block(Block(calls, step.results), lambda leaf: values.get(leaf, leaf))
        builder.calls += bound.calls
        chunks = [builder.call("aten.unsqueeze.default", row, 0) for row in bound.results[carried:]]
        return [*bound.results[:carried], *chunks]

    return loop_in_chunks(builder, first, sequences, (1,), builder.body(len(parameters), turn))


@lowers(UNROLLED + "higher_order.scan")
def _unrolled_scan(carried: Sequence[Operand], sequences: Sequence[Node], step: Lowered) -> list[Operand]:
    rows = list(zip(*map(unbind, sequences), strict=True))
    require(len(rows) > 0, "a scan or a map needs at least one row")
    outputs = []
    try:
        for row in rows:
            results = step(*carried, *row, copies=len(rows))
            carried = results[: len(carried)]
            outputs.append(results[len(carried) :])
    except Deferred:
        raise Deferred(_row_by_row) from None
    return [*carried, *map(stack, zip(*outputs, strict=True))]


@lowers("higher_order.scan")
def scan(first: Sequence[Operand], sequences: Sequence[Node], step: Lowered) -> list[Operand]:
    """`step` takes what is carried and a row of each sequence. It gives what is carried on, and rows to stack."""
    if not is_short(sequences[0].shape[0] * step.copies):
        raise Deferred(functools.partial(_in_chunks, chunk_sizes(sequences[0].shape[0], step.copies)))
    return _unrolled_scan(first, sequences, step)
