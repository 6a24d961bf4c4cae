"""Running a method's stages in order, and the calls in torch between them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from devfw.errors import InputError, ProgramError
from devfw.program import Argument, Call, Method, Ref, StateRef, WeightRef
from devfw.runtime import stages, tensors
from devfw.runtime.fallbacks import Fallback, refusal, summary
from devfw.runtime.plan import Watcher
from devfw.runtime.session import Session
from devfw.runtime.specialize import StageRunner


class Procedure:
    """`check` sees the method's inputs whenever their shapes are new."""

    def __init__(self, method: Method, session: Session, check: Callable[[Sequence[Any]], None]) -> None:
        self._session = session
        self.steps = [
            step if isinstance(step, stages.HostCall) else StageRunner(step, session, check if position == 0 else None)
            for position, step in enumerate(stages.split(method))
        ]
        self._runners = [step for step in self.steps if isinstance(step, StageRunner)]
        self._host_fallbacks = [
            Fallback(step.call.op, step.call.label, "torch", step.reason)
            for step in self.steps
            if isinstance(step, stages.HostCall)
        ]

    def run(self, values: list[Any], on_device: bool, watch: Watcher | None) -> list[Any]:
        """The caller holds the session's lock."""
        if not self._host_fallbacks:
            return self._runners[0].run(values, on_device, watch)
        known: dict[Argument, Any] = {Ref(position): value for position, value in enumerate(values)}
        for step in self.steps[:-1]:
            if isinstance(step, stages.HostCall):
                known.update(zip(map(Ref, step.call.results), self._run_in_torch(step.call, known), strict=False))
            else:
                results = step.run(self._resolve(tuple(step.stage.inputs), known), False, watch)
                known.update(zip(step.stage.outputs, results, strict=True))
        last = self._runners[-1]
        return last.run(self._resolve(tuple(last.stage.inputs), known), on_device, watch)

    def _resolve(self, arguments: tuple[Argument, ...], known: Mapping[Any, Any]) -> list[Any]:
        try:
            return [known[argument] for argument in arguments]
        except KeyError as error:
            raise ProgramError(f"the program uses {error.args[0]} before anything defines it") from error

    def _run_in_torch(self, call: Call, known: Mapping[Any, Any]) -> list[Any]:
        from devfw.pytorch.host import run_call

        def value_of(argument: Argument) -> Any:
            if isinstance(argument, tuple):
                return tuple(map(value_of, argument))
            if isinstance(argument, WeightRef):
                return self._session.program.weights[argument.name]
            if isinstance(argument, StateRef):
                return tensors.on_host(self._session.state[argument.name])
            return tensors.on_host(*self._resolve((argument,), known)) if isinstance(argument, Ref) else argument

        results = run_call(call.op, value_of(call.args))
        return [tensors.plain(result) if isinstance(result, np.ndarray) else result for result in results]

    def prepare(self, examples: Sequence[Any], *, are_guessed: bool) -> list[Fallback]:
        """Make the plan for the example shapes, and give what falls back.

        A stage that follows a call in torch has to wait for real values.
        """
        placement = self._session.placement
        if self._host_fallbacks:
            if placement.strict:
                raise refusal(self._host_fallbacks, placement.site.target.device)
            tensors.require_torch(f"part of this model runs only in PyTorch:\n{summary(self._host_fallbacks)}\n")
            from devfw.pytorch.host import find_op

            for fallback in self._host_fallbacks:
                find_op(fallback.op.rpartition(":")[2])  # What compiles must run, so a missing op is refused now.
        if not are_guessed:
            return self._host_fallbacks + self._runners[0].prepare(examples).plan.fallbacks
        if placement.strict:
            # A Python number has no example. A guess shows what the device declines, unless the method rejects it.
            with contextlib.suppress(InputError, ProgramError):
                self._runners[0].prepare(examples)
        return self._host_fallbacks
