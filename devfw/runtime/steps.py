"""What the runtime does itself between two graphs: reading a number back, taking a branch, and turning a loop."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from devfw.errors import InputError, ProgramError
from devfw.lowering.deferred import BRANCH, CHUNKS, ITEM, WHILE, Deferred
from devfw.lowering.scope import source_of
from devfw.program import Argument, Block, Call, Ref, StateRef, WeightRef
from devfw.runtime import tensors
from devfw.runtime.plan import Watcher
from devfw.runtime.session import Session
from devfw.runtime.specialize import StageRunner
from devfw.store import DeviceTensor

_VALUE = Ref | WeightRef | StateRef | int
_GUESS = 2  # For a number in the data. 0 and 1 are sizes that plans treat apart.


class NotYetKnown(Exception):
    """A rehearsal can go no further without real values."""


# What made-up values can cause. A real fault comes again in the first run.
REHEARSAL_ENDS = (NotYetKnown, InputError, ProgramError)


class Frame:
    """The values of one call of a method, its blocks' included. In a rehearsal, only their shapes and types count."""

    def __init__(
        self, session: Session, inputs: Sequence[Any], on_device: bool, watch: Watcher | None, seed: int = 0
    ) -> None:
        self.session, self.on_device, self.watch = session, on_device, watch
        self.seed = seed
        self.runs = 0  # Of graphs that draw random numbers.
        self.results: list[Any] = []
        self._values: dict[Argument, Any] = {Ref(position): value for position, value in enumerate(inputs)}

    def get(self, argument: Argument) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(self.get, argument))
        try:
            if isinstance(argument, WeightRef):
                return tensors.plain(self.session.program.weights[argument.name])
            if isinstance(argument, StateRef):
                return tensors.on_host(self.session.state[argument.name])
            return self._values[argument] if isinstance(argument, Ref) else argument
        except KeyError as error:
            raise ProgramError(f"the program uses {argument} before anything defines it") from error

    def set(self, references: Sequence[Argument], values: Sequence[Any]) -> None:
        if len(values) < len(references):
            raise ProgramError(f"a call or a block is given {len(values)} values, and not {len(references)}")
        self._values.update(zip(references, values, strict=False))


Describe: TypeAlias = Callable[[StageRunner], Iterator[str]]


class Step(abc.ABC):
    """`instead` is set on a stage that turns out not to fit in one graph, to the steps that then do its work."""

    instead: Sequence[Step] = ()
    bodies: Sequence[Body] = ()

    @abc.abstractmethod
    def run(self, frame: Frame) -> None: ...

    def rehearse(self, frame: Frame) -> None:
        """Make the plans that `run` would need, and give `frame` examples of the results."""
        raise NotYetKnown

    def divide(self, deferred: Deferred) -> None:
        """Set `instead`. Only a stage meets a deferred call."""
        raise deferred

    @abc.abstractmethod
    def lines(self, describe: Describe) -> Iterator[str]:
        """For `explain`."""


def go_through(steps: Sequence[Step], visit: Callable[[Step], object]) -> None:
    """Visit the steps that do the work. One that meets a deferred call gives way, and those in its place come next.

    A step that has done its work is never followed by those, although another thread may have divided it meanwhile.
    """
    pending = list(reversed(steps))
    while pending:
        step = pending.pop()
        if not step.instead:
            try:
                visit(step)
                continue
            except Deferred as deferred:
                step.divide(deferred)
        pending += reversed(step.instead)


def in_order(steps: Sequence[Step]) -> list[Step]:
    found: list[Step] = []
    go_through(steps, found.append)
    return found


class Body:
    """The steps of a block."""

    def __init__(self, parameters: Sequence[Ref], steps: Sequence[Step], results: tuple[Argument, ...]) -> None:
        self.parameters, self.steps, self.results = parameters, steps, results

    def run(self, frame: Frame, values: Sequence[Any] = (), *, rehearsing: bool = False) -> Sequence[Any]:
        frame.set(self.parameters, values)
        go_through(self.steps, lambda step: step.rehearse(frame) if rehearsing else step.run(frame))
        return [frame.get(result) for result in self.results]

    def lines(self, describe: Describe) -> Iterator[str]:
        return (f"  {line}" for step in in_order(self.steps) for line in step.lines(describe))


class CallStep(Step):
    """Makes one call, whose arguments must be instances of `takes`."""

    takes: tuple[Any, ...] = ()

    def __init__(self, call: Call, make_body: Callable[[Block], Body]) -> None:
        self.args: tuple[Any, ...] = call.args
        self.results, self.source = [Ref(result) for result in call.results], source_of(call)
        self.label = f" ({call.label})" if call.label else ""
        self.require(len(call.args) == len(self.takes) and all(map(isinstance, call.args, self.takes)))
        self.bodies = [make_body(block) for block in call.args if isinstance(block, Block)]

    def require(self, fits: bool) -> None:
        if not fits:
            raise ProgramError(f"{self.source} has arguments that do not fit it")

    def number(self, value: Any) -> Any:
        """The number itself, or the one in a tensor."""
        if not isinstance(value, np.ndarray | DeviceTensor):
            return value
        if (array := tensors.on_host(value)).size != 1:
            raise InputError(f"{self.source} needs a tensor of one element, not {tensors.describe(value)}")
        return array.item()


class Read(CallStep):
    takes = (_VALUE,)

    def run(self, frame: Frame) -> None:
        frame.set(self.results, [self.number(frame.get(self.args[0]))])

    def rehearse(self, frame: Frame) -> None:
        """A plan for a guess may never run, so it is made only to show `strict` what the device declines."""
        tensor = frame.get(self.args[0])
        if not frame.session.placement.strict or not isinstance(tensor, np.ndarray | DeviceTensor):
            raise NotYetKnown
        frame.set(self.results, [tensor.dtype.type(_GUESS).item()])

    def lines(self, describe: Describe) -> Iterator[str]:
        yield f"a number is read back{self.label}"


class Choice(CallStep):
    takes = (_VALUE, Block, Block)

    def run(self, frame: Frame) -> None:
        taken = self.bodies[0 if self.number(frame.get(self.args[0])) else 1]
        frame.set(self.results, taken.run(frame))

    def rehearse(self, frame: Frame) -> None:
        outcomes = []
        for body in self.bodies:
            with contextlib.suppress(*REHEARSAL_ENDS):
                outcomes.append(body.run(frame, rehearsing=True))
        if not outcomes:
            raise NotYetKnown
        frame.set(self.results, outcomes[0])

    def lines(self, describe: Describe) -> Iterator[str]:
        for heading, body in zip((f"if a condition holds{self.label}:", "else:"), self.bodies, strict=True):
            yield heading
            yield from body.lines(describe)


class While(CallStep):
    takes = (_VALUE, tuple, Block)

    def run(self, frame: Frame) -> None:
        (body,) = self.bodies
        self.require(len(body.results) > 0)
        condition, carried = frame.get(self.args[:2])
        while self.number(condition):
            condition, *carried = body.run(frame, carried)
        frame.set(self.results, carried)

    def rehearse(self, frame: Frame) -> None:
        frame.set(self.results, self.bodies[0].run(frame, frame.get(self.args[1]), rehearsing=True)[1:])

    def lines(self, describe: Describe) -> Iterator[str]:
        yield f"while a condition holds{self.label}:"
        yield from self.bodies[0].lines(describe)


class Chunks(CallStep):
    """A graph that took the sequences whole would copy them in every turn, so they are cut and joined apart.

    The host does that, unless the call keeps its tensors on the device. Then the second and third block do.
    """

    takes = (tuple, tuple, tuple, Block, Block, Block)

    def run(self, frame: Frame) -> None:
        carried, sequences = self._operands(frame)
        outputs = []
        for start, end in self._spans(sequences[0].shape[0]):
            results = self.bodies[0].run(frame, [*carried, *self._cut(frame, sequences, start, end)])
            carried = results[: len(carried)]
            outputs.append(results[len(carried) :])
        frame.set(self.results, [*carried, *self._joined(frame, outputs)])

    def _cut(self, frame: Frame, sequences: Sequence[Any], start: int, end: int) -> Sequence[Any]:
        if all(isinstance(x, np.ndarray) for x in sequences):
            return [x[start:end] for x in sequences]
        return self.bodies[1].run(frame, [np.arange(start, end), *sequences])

    def _joined(self, frame: Frame, outputs: Sequence[Sequence[Any]]) -> Sequence[Any]:
        for chunks in zip(*outputs, strict=True):
            if len(shapes := {np.shape(chunk)[1:] for chunk in chunks}) > 1:
                raise InputError(f"the turns of {self.source} give results of different shapes: {sorted(shapes)}")
        if not (frame.on_device and any(isinstance(chunk, DeviceTensor) for chunk in outputs[0])):
            return [np.concatenate([*map(tensors.on_host, chunks)]) for chunks in zip(*outputs, strict=True)]
        while len(outputs) > 1:
            pairs = zip(outputs[::2], outputs[1::2], strict=False)
            joined = [self.bodies[2].run(frame, [*left, *right]) for left, right in pairs]
            outputs = [*joined, *outputs[2 * len(joined) :]]
        return outputs[0]

    def rehearse(self, frame: Frame) -> None:
        carried, sequences = self._operands(frame)
        length, results = len(sequences[0]), list[Any]()
        for size in self.args[2]:
            if length >= size:
                results[:] = self.bodies[0].run(frame, [*carried, *(x[:size] for x in sequences)], rehearsing=True)
            length %= size
        joined = [example((len(sequences[0]), *np.shape(x)[1:]), np.result_type(x)) for x in results[len(carried) :]]
        frame.set(self.results, [*results[: len(carried)], *joined])

    def _operands(self, frame: Frame) -> tuple[Sequence[Any], Sequence[Any]]:
        carried, sequences, sizes = frame.get(self.args[:3])
        sequences = sequences if frame.on_device else [tensors.on_host(x) for x in sequences]
        self.require(all(isinstance(size, int) and size > 0 for size in sizes) and sizes[-1:] == (1,))
        self.require(len(sequences) > 0 and all(getattr(x, "shape", ()) for x in sequences))
        if len(lengths := {x.shape[0] for x in sequences}) > 1 or 0 in lengths:
            raise InputError(f"a loop{self.label} needs sequences of one length above 0, not {sorted(lengths)}")
        return carried, sequences

    def _spans(self, length: int) -> Iterator[tuple[int, int]]:
        start = 0
        for size in self.args[2]:
            while start + size <= length:
                yield start, (start := start + size)

    def lines(self, describe: Describe) -> Iterator[str]:
        yield f"for each {'row' if self.args[2] == (1,) else 'chunk'} of a sequence{self.label}:"
        yield from self.bodies[0].lines(describe)


def example(shape: Sequence[int], dtype: Any) -> Any:
    """A tensor for a rehearsal, with no memory behind it."""
    return np.broadcast_to(np.zeros((), dtype), shape)


KINDS: dict[str, type[CallStep]] = {ITEM: Read, BRANCH: Choice, WHILE: While, CHUNKS: Chunks}
