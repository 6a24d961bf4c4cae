"""Splitting calls into stages, at those that the runtime or torch must make between two graphs."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from devfw.errors import ProgramError
from devfw.lowering.deferred import CHUNKS, ITEM, WHILE, AlwaysDeferred, Writer
from devfw.lowering.scope import host_reason, source_of, table_name
from devfw.lowering.table import RANDOM, TABLE
from devfw.program import Argument, Block, Call, Ref, StateRef, walk
from devfw.program.builder import Builder

_FROM_NUMBERS = ("aten.scalar_tensor.default", "onnx.Shape", "onnx.Size")


@dataclass(frozen=True)
class Stage:
    """Calls that lower to one graph. The last stage of a method gives its results, and the updates of its state.

    A stage is `for_host` if no later graph reads its outputs, so that they need not stay on the device.
    Those of one that is also `for_loop` do stay in a call that keeps its tensors there.
    """

    calls: Sequence[Call]
    inputs: Sequence[Ref]
    outputs: Sequence[Argument]
    updates: Mapping[str, Argument] = field(default_factory=dict)
    for_host: bool = False
    for_loop: bool = False


def split(whole: Stage, builder: Builder, *, is_first: bool, is_last: bool) -> list[Stage | Call]:
    """The work in order. If `whole` begins or ends its method, so does a stage, with the same inputs or outputs."""
    calls = list(_expanded(whole.calls, builder))
    if not any(map(_is_between, calls)):
        return [dataclasses.replace(whole, calls=calls)]
    rounds = list(_Schedule(calls).rounds((*whole.outputs, *whole.updates.values())))
    # Going backwards, these hold what later parts read and earlier ones must give, and what later graphs read of that.
    needed = dict.fromkeys(walk.references((*whole.outputs, *whole.updates.values())))
    on_device = set() if whole.for_host else set(needed)
    looped = set(needed) if whole.for_loop else set()
    parts: list[Stage | Call] = []
    for number, (own_calls, between) in reversed(list(enumerate(rounds))):
        for call in reversed(between):
            needed.update(dict.fromkeys(walk.free(call.args)))
            on_device.update(walk.free(tuple(x for x in call.args if call.op == WHILE or isinstance(x, Block))))
            looped.update(walk.free(call.args) if call.op == CHUNKS else ())
            parts.append(call)
        begins, ends = is_first and number == 0, is_last and not between
        given = [ref for ref in walk.results(own_calls) if ref in needed]
        outputs, updates = (whole.outputs, whole.updates) if ends else (given, {})
        inputs = walk.free(Block(tuple(own_calls), (*outputs, *updates.values())))
        if own_calls or begins or ends:
            wanted = on_device.isdisjoint(given), not looped.isdisjoint(given)
            parts.append(Stage(own_calls, whole.inputs if begins else inputs, outputs, updates, *wanted))
        for ref in given:
            del needed[ref]
        needed.update(dict.fromkeys(inputs))
        on_device.update(inputs)
    return parts[::-1]


def rewritten(call: Call, write: Writer, builder: Builder) -> list[Call]:
    """What `write` puts in the place of `call`, with the same results."""
    try:
        with builder.labelled(call.label), builder.block() as calls:
            given = write(builder, table_name(call), *call.args)
        numbers = {ref.id: own for ref, own in zip(given[: len(call.results)], call.results, strict=True)}
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ProgramError(f"{source_of(call)} has arguments or results that do not fit it: {error}") from error

    def renamed(leaf: Argument) -> Argument:
        return Ref(numbers.get(leaf.id, leaf.id)) if isinstance(leaf, Ref) else leaf

    return [
        dataclasses.replace(new, results=tuple(numbers.get(result, result) for result in new.results))
        for new in walk.substituted_block(Block(tuple(calls), ()), renamed).calls
    ]


def _expanded(calls: Iterable[Call], builder: Builder) -> Iterator[Call]:
    for call in calls:
        entry = TABLE.get(table_name(call))
        if isinstance(entry, AlwaysDeferred) and entry.write is not None:
            yield from _expanded(rewritten(call, entry.write, builder), builder)
        else:
            yield call


def _is_between(call: Call) -> bool:
    return isinstance(TABLE.get(table_name(call)), AlwaysDeferred) or host_reason(call) is not None


class _Schedule:
    """Calls by position, in rounds: a stage, and then every call between graphs that can follow it.

    A call waits until a round needs it, so that as much as possible lands in one graph. A check of numbers is made at
    once, before anything relies on it. What derives from weights alone is a *recipe*, and is repeated in each stage and
    block that reads it: there it folds into a constant, and is never computed or copied in a run.
    """

    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls
        self._producers: dict[Ref, int] = {}
        self._recipes: set[int] = set()
        self._waiting: set[int] = set()
        self._between: dict[int, list[int]] = defaultdict(list)
        self._checks: dict[int, list[int]] = defaultdict(list)
        ready: dict[Ref, int] = {}  # The first round whose stage can read a value.
        needs_graph: set[Ref] = set()
        latest = 0
        for position, call in enumerate(calls):
            read = walk.free(call.args)
            earliest = max((ready.get(ref, 0) for ref in read), default=0)
            if _is_between(call):
                if table_name(call) != ITEM:  # The others keep their order, which random numbers depend on.
                    latest = earliest = max(latest, earliest)
                self._between[earliest].append(position)
                earliest += 1
            else:
                (self._recipes if self._is_recipe(call, read) else self._waiting).add(position)
                if not call.results and needs_graph.isdisjoint(read):
                    self._checks[earliest].append(position)
                elif not (call.op.startswith(("operator.", "aten.sym_")) and needs_graph.isdisjoint(read)):
                    needs_graph.update(walk.results([call]))
            ready.update(dict.fromkeys(walk.results([call]), earliest))
            self._producers.update(dict.fromkeys(walk.results([call]), position))

    def _is_recipe(self, call: Call, read: Sequence[Ref]) -> bool:
        """A number stays one between stages, so that it needs no tensor of a type that the device may lack."""
        if not call.results or call.op in RANDOM:
            return False
        if any(isinstance(part, StateRef | Block) for part, _ in walk.parts(call.args)):
            return False
        return call.op in _FROM_NUMBERS or all(self._producers.get(ref) in self._recipes for ref in read)

    def rounds(self, results: Sequence[Argument]) -> Iterator[tuple[list[Call], list[Call]]]:
        for number in range(len(self._between)):
            between = [self._with_recipes(self._calls[position]) for position in self._between[number]]
            yield self._take(self._checks[number], tuple(call.args for call in between)), between
        yield self._take(list(self._waiting), tuple(results)), []

    def _with_recipes(self, call: Call) -> Call:
        def completed(block: Block) -> Block:
            recipes = [self._calls[position] for position in self._behind([], block, self._recipes.__contains__)]
            start = len(block.calls) - len(walk.opened(block)[1])
            return Block((*block.calls[:start], *recipes, *block.calls[start:]), block.results)

        return dataclasses.replace(call, args=tuple(completed(x) if isinstance(x, Block) else x for x in call.args))

    def _take(self, positions: Sequence[int], wanted: Argument) -> list[Call]:
        due = self._behind(positions, wanted, lambda position: position in self._waiting or position in self._recipes)
        self._waiting.difference_update(due)
        return [self._calls[position] for position in due]

    def _behind(self, positions: Sequence[int], wanted: Argument, counts: Callable[[int], bool]) -> list[int]:
        """`positions`, and the calls that they and `wanted` need, as far back as each `counts`."""
        found = set(positions)
        pending = [wanted, *(self._calls[position].args for position in positions)]
        while pending:
            for ref in walk.free(pending.pop()):
                if (position := self._producers.get(ref, -1)) not in found and counts(position):
                    found.add(position)
                    pending.append(self._calls[position].args)
        return sorted(found)
