"""Running a tape. Its forms and their wiring, without sizes or numbers, are the key to a method and its plans."""

import itertools
import marshal
import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from devfw.ir.dtypes import FLOAT64
from devfw.lowering.folding import COMPUTED
from devfw.program import Argument, Block, Method, Program, Ref, Spec, Tree, walk
from devfw.program.builder import Builder
from devfw.pytorch.device.tape import Tape
from devfw.runtime import fallbacks
from devfw.runtime.placement import Placement
from devfw.runtime.procedure import Procedure
from devfw.runtime.session import Session
from devfw.runtime.steps import example
from devfw.runtime.variation import History, Inputs
from devfw.support.wording import printable

_MOST_REPLAYS = 1024
_MOST_STEPS = 50_000  # In all of them. A step's plans take some tens of kilobytes of the host's memory.


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    return operator.itemgetter(*positions) if len(positions) > 1 else lambda items: [items[at] for at in positions]


def _bits(numbers: Sequence[Any]) -> bytes:
    return marshal.dumps(tuple(numbers), 2)  # Tells 0.0 from -0.0, and finds NaN again.


class _Session(Session):
    """There is no model to explain, and each warning is given once for the device."""

    def __init__(self, placement: Placement, warned: set[str]) -> None:
        super().__init__(Program({}), placement)
        self._warned, self._device = warned, placement.site.target.device

    def _is_news(self, subject: str) -> bool:
        is_news = subject not in self._warned
        self._warned.add(subject)
        return is_news

    def report(self, found: Sequence[fallbacks.Fallback]) -> None:
        reasons = {fallback.reason for fallback in found}
        reasons = set(filter(self._is_news, reasons))
        if new := [fallback for fallback in found if fallback.reason in reasons]:
            fallbacks.warn(f"some ops fall back from {self._device}:\n{fallbacks.summary(new)}")

    def warn_of_plans(self, cause: str) -> None:
        if self._is_news("plans"):
            why = cause.rpartition("): ")[2]
            fallbacks.warn(printable(f"{self._device} keeps making plans, which is slow: {why}"), RuntimeWarning)


class Replay:
    """The numbers that have varied are inputs of its method, one for each group that has always been equal."""

    def __init__(self, tape: Tape, wanted: Sequence[int], new_session: Callable[[], Session]) -> None:
        self.steps, self._wanted, self._new_session = len(tape.forms), wanted, new_session
        self._history = History(Inputs((), tape.numbers))
        is_data = [at < form.data for form in tape.forms for at in range(form.numbers)]
        self._history.has_varied, self._history.groups = is_data, list(map(int, is_data))
        self._earlier: list[tuple[list[Any], list[Any]]] = []  # The layouts and numbers behind its earlier methods.
        self._learn(tape)

    def _learn(self, tape: Tape) -> None:
        history, leaders = self._history, dict[int, int]()
        history.add(Inputs((), tape.numbers))
        source = {
            at: leaders.setdefault(group, at) for at, group in enumerate(history.groups) if history.has_varied[at]
        }
        method, tensors, numbers = _method(tape, self._wanted, source)
        self._session = self._new_session()
        self._procedure = Procedure(method, self._session, lambda values: None)
        self.operands, self._data = _picker(tensors), _picker(numbers)
        self._fixed = _picker([at for at in range(len(tape.numbers)) if at not in source])
        self._twins, self._leaders = _picker(list(source)), _picker(list(source.values()))
        self._fixed_bits = _bits(self._fixed(tape.numbers))
        # The sizes that have varied so far are then free in the new method's first plan.
        for layouts, old in self._earlier:
            self._procedure.first_runner.remember([*(example(*x) for x in self.operands(layouts)), *self._data(old)])
        self._earlier.append(([(x.layout.shape, x.layout.numpy_type) for x in tape.inputs], tape.numbers))

    def fit(self, tape: Tape) -> None:
        numbers = tape.numbers
        if _bits(self._fixed(numbers)) != self._fixed_bits or _bits(self._twins(numbers)) != _bits(
            self._leaders(numbers)
        ):
            outgrown = self._session
            self._learn(tape)
            outgrown.close()

    def run(self, operands: list[Any], numbers: Sequence[Any]) -> list[Any]:
        with self._session.lock:
            self._session.require_open()
            return self._procedure.run([*operands, *self._data(numbers)], True, None)

    def close(self) -> None:
        self._session.close()


def _method(tape: Tape, wanted: Sequence[int], source: dict[int, int]) -> tuple[Method, list[int], list[int]]:
    """The method, and the positions of the inputs and of the numbers that it takes. `source` has those that vary."""
    count = len(tape.inputs)
    builder, results = Builder(count + len(tape.numbers)), list[Argument]()
    refs, start, constants = iter(tape.refs), 0, set[Argument]()
    for form in tape.forms:
        operands = [results[ref] if ref >= 0 else Ref(~ref) for ref in itertools.islice(refs, form.operands)]
        local: dict[Argument, Argument] = {Ref(at): operand for at, operand in enumerate(operands)}
        for number, at in enumerate(range(start, start := start + form.numbers)):
            local[Ref(~number)] = Ref(count + source[at]) if at in source else tape.numbers[at]
        for call in form.calls:
            args = [walk.substituted(argument, lambda leaf: local.get(leaf, leaf)) for argument in call.args]  # noqa: B023
            made = builder.call_for(len(call.results), call.op, *args)
            read = walk.references(tuple(args))
            if all(ref in constants or count <= ref.id < count + len(tape.numbers) for ref in read):
                made = tuple(builder.call(COMPUTED, result) for result in made)
                constants.update(made)
            local.update(zip(map(Ref, call.results), made, strict=True))
        results += [local[result] for result in form.results]
    outputs = tuple(results[position] for position in wanted)
    calls = walk.without_dead_calls(builder.calls, outputs)
    used = sorted(ref.id for ref in walk.free(Block(calls, outputs)))
    renamed: dict[Argument, Argument] = {Ref(old): Ref(new) for new, old in enumerate(used)}
    body = walk.substituted_block(Block(calls, outputs), lambda leaf: renamed.get(leaf, leaf))
    tensors, numbers = [at for at in used if at < count], [at - count for at in used if at >= count]
    specs = [Spec("", tape.inputs[at].layout.numpy_type, tape.inputs[at].layout.shape) for at in tensors]
    specs += [Spec("", FLOAT64, (), scalar=True) for _ in numbers]
    return Method("forward", tuple(specs), (), Tree("list"), Tree("list"), body.calls, body.results), tensors, numbers


class Replays:
    """Those of one device, least recently used first."""

    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self._known: OrderedDict[Hashable, Replay] = OrderedDict()
        self._warned: set[str] = set()
        self._steps = 0

    def get(self, tape: Tape, wanted: tuple[int, ...]) -> Replay:
        key = tuple(tape.forms), tuple(tape.refs), wanted
        replay = self._known.pop(key, None)
        if replay is None:
            replay = Replay(tape, wanted, lambda: _Session(self.placement, self._warned))
            self._steps += replay.steps
            while self._known and (len(self._known) >= _MOST_REPLAYS or self._steps > _MOST_STEPS):
                self._drop_oldest()
        self._known[key] = replay
        replay.fit(tape)
        return replay

    def _drop_oldest(self) -> None:
        replay = self._known.popitem(last=False)[1]
        self._steps -= replay.steps
        replay.close()

    def clear(self) -> None:
        while self._known:
            self._drop_oldest()
