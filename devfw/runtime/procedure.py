"""Running a method: its stages in order, and between them the runtime's own steps and the calls in torch."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from devfw.errors import Unsupported
from devfw.ir import Node
from devfw.lowering import pairs
from devfw.lowering.deferred import CHUNKS, Deferred
from devfw.lowering.scope import Scope, host_reason, table_name
from devfw.program import Block, Call, Method, Ref, StateRef, walk
from devfw.program.builder import Builder
from devfw.runtime import draws, stages, tensors
from devfw.runtime.fallbacks import Fallback, refusal, summary
from devfw.runtime.plan import Watcher
from devfw.runtime.session import Session
from devfw.runtime.specialize import StageRunner
from devfw.runtime.stages import Stage
from devfw.runtime.steps import (
    KINDS,
    REHEARSAL_ENDS,
    Body,
    Describe,
    Frame,
    NotYetKnown,
    Step,
    example,
    go_through,
    in_order,
)
from devfw.store import DeviceTensor

Check = Callable[[Sequence[Any]], None]


class Procedure:
    """`check` sees the method's inputs whenever their shapes are new."""

    def __init__(self, method: Method, session: Session, check: Check) -> None:
        self._session = session
        whole = Stage(method.calls, list(map(Ref, range(len(method.inputs)))), method.results, method.updates)
        self._steps = _Maker(session, Builder.beside(method)).steps(whole, check, is_last=True)
        self._host_fallbacks = [
            Fallback(call.op, call.label, "torch", reason)
            for call in walk.every_call(walk.body(method))
            if (reason := host_reason(call))
        ]
        self._draws = draws.has_draws(method.calls)
        first, *others = self._steps
        self._only = first if isinstance(first, _Graph) and not (others or self._draws) else None

    @property
    def first_runner(self) -> StageRunner:
        """That of the stage which takes the method's inputs."""
        return next(step.runner for step in _every(self._steps) if isinstance(step, _Graph))

    def lines(self, describe: Describe) -> Iterator[str]:
        """The steps in words. `describe` gives those for a stage."""
        return (line for step in in_order(self._steps) for line in step.lines(describe))

    def run(self, values: list[Any], on_device: bool, watch: Watcher | None) -> list[Any]:
        """The caller holds the session's lock."""
        if self._only is not None and not self._only.instead:  # Most methods are one graph, and need no frame.
            try:
                return self._only.runner.run(values, on_device, watch)
            except Deferred as deferred:
                self._only.divide(deferred)
        frame = Frame(self._session, values, on_device, watch, draws.new_seed() if self._draws else 0)
        go_through(self._steps, lambda step: step.run(frame))
        return frame.results

    def prepare(self, examples: Sequence[Any], *, are_guessed: bool) -> list[Fallback]:
        """Make the plans for the example shapes as far as they are known without data, and give what falls back."""
        placement = self._session.placement
        if self._host_fallbacks:
            if placement.strict:
                raise refusal(self._host_fallbacks, placement.site.target.device)
            tensors.require_torch(f"part of this model runs only in PyTorch:\n{summary(self._host_fallbacks)}\n")
            from devfw.pytorch.host import find_op

            for fallback in self._host_fallbacks:
                find_op(fallback.op.rpartition(":")[2])  # What compiles must run, so a missing op is refused now.
        # A Python number has no example. A guess shows what the device declines, unless the method rejects it.
        if placement.strict or not are_guessed:
            frame = Frame(self._session, examples, False, None)
            try:
                go_through(self._steps, lambda step: step.rehearse(frame))
            except REHEARSAL_ENDS:
                if not (are_guessed or self.first_runner.plans):  # Up to here, nothing was made up.
                    raise
        graphs = [step for step in _every(self._steps) if isinstance(step, _Graph)]
        return self._host_fallbacks + [fallback for graph in graphs for fallback in graph.fallbacks]


def _every(steps: Sequence[Step]) -> Iterator[Step]:
    for step in in_order(steps):
        yield step
        for body in step.bodies:
            yield from _every(body.steps)


class _Maker:
    """Makes the steps of one method. `builder` numbers the values that rewriting its calls adds."""

    def __init__(self, session: Session, builder: Builder) -> None:
        self.session, self.builder = session, builder

    def steps(self, whole: Stage, check: Check | None = None, *, is_last: bool = False) -> list[Step]:
        """The stage that begins a method has its `check`."""
        parts = stages.split(whole, self.builder, is_first=check is not None, is_last=is_last)
        return [
            _Graph(part, self, check if part is parts[0] else None, is_last and part is parts[-1])
            if isinstance(part, Stage)
            else self._between(part)
            for part in parts
        ]

    def _between(self, call: Call) -> Step:
        if reason := host_reason(call):
            return _InTorch(call, reason)
        return KINDS[table_name(call)](call, functools.partial(self._body, in_loop=call.op == CHUNKS))

    def _body(self, block: Block, in_loop: bool) -> Body:
        parameters, calls = walk.opened(block)
        wanted = set(walk.references(block.results))
        outputs = [ref for ref in walk.results(calls) if ref in wanted]
        whole = Stage(calls, walk.free(Block(calls, ())), outputs, for_host=in_loop, for_loop=in_loop)
        return Body(parameters, self.steps(whole) if calls else [], block.results)


class _Graph(Step):
    def __init__(self, stage: Stage, maker: _Maker, check: Check | None, is_last: bool) -> None:
        self._draws = draws.has_draws(stage.calls)
        if self._draws:
            keyed = draws.keyed(stage, maker.builder)
            self.runner = StageRunner(keyed, maker.session, check and (lambda values: check(values[:-1])))
        else:
            self.runner = StageRunner(stage, maker.session, check)
        self.fallbacks: Sequence[Fallback] = ()
        self._stage, self._maker = stage, maker
        self._check, self._is_last = check, is_last

    def _inputs(self, frame: Frame) -> list[Any]:
        values = [frame.get(ref) for ref in self._stage.inputs]
        return [*values, draws.key_of(frame.seed, frame.runs)] if self._draws else values

    def run(self, frame: Frame) -> None:
        values = self._inputs(frame)
        if self._is_last:
            frame.results = self.runner.run(values, frame.on_device, frame.watch)
        else:
            stays = not self._stage.for_host or (self._stage.for_loop and frame.on_device)
            frame.set(self._stage.outputs, self.runner.run(values, stays, frame.watch))
        frame.runs += self._draws

    def rehearse(self, frame: Frame) -> None:
        values = self._inputs(frame)
        self.fallbacks = self.runner.prepare(values).plan.fallbacks
        if not self._is_last:
            frame.set(self._stage.outputs, self._example_outputs(values))

    def _example_outputs(self, values: Sequence[Any]) -> list[Any]:
        program = self._maker.session.program
        given: dict[Any, Any] = dict(zip(self.runner.stage.inputs, values, strict=True))
        given.update({StateRef(name): first for name, first in program.state.items()})
        try:
            nodes = {
                key: pairs.placeholder(x.shape, x.dtype) if isinstance(x, np.ndarray | DeviceTensor) else x
                for key, x in given.items()
            }
        except Unsupported:  # A type that only torch computes in.
            raise NotYetKnown from None
        scope = Scope(program.weights, nodes)
        scope.lower(self.runner.stage.calls)
        outputs = map(scope.resolve, self._stage.outputs)
        return [example(x.shape, x.dtype) if isinstance(x, Node | pairs.Complex) else x for x in outputs]

    def divide(self, deferred: Deferred) -> None:
        """Give way to the same calls with the deferred one rewritten."""
        assert deferred.write is not None  # `split` has taken out the others.
        calls = list(self._stage.calls)
        at = [call is deferred.call for call in self.runner.stage.calls[-len(calls) :]].index(True)
        calls[at : at + 1] = stages.rewritten(calls[at], deferred.write, self._maker.builder)
        whole = dataclasses.replace(self._stage, calls=calls)
        self.instead = self._maker.steps(whole, self._check, is_last=self._is_last)

    def lines(self, describe: Describe) -> Iterator[str]:
        return describe(self.runner)


class _InTorch(Step):
    def __init__(self, call: Call, reason: str) -> None:
        self._call, self._reason = call, reason

    def run(self, frame: Frame) -> None:
        from devfw.pytorch.host import run_call

        def on_host(value: Any) -> Any:
            return tuple(map(on_host, value)) if isinstance(value, tuple) else tensors.on_host(value)

        call = self._call
        results = run_call(call.op, on_host(frame.get(call.args)))
        frame.set(list(map(Ref, call.results)), [tensors.plain(x) if isinstance(x, np.ndarray) else x for x in results])

    def lines(self, describe: Describe) -> Iterator[str]:
        call = self._call
        yield f"torch runs {call.op}{f' ({call.label})' if call.label else ''} as a fallback [{self._reason}]"
