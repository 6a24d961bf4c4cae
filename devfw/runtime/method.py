"""One callable method of a model."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from devfw.errors import Error, InputError, ProgramError
from devfw.program import Argument, Call, Method, Ref, StateRef, WeightRef
from devfw.runtime import stages, tensors
from devfw.runtime.check import CheckReport, check
from devfw.runtime.fallbacks import Fallback, refusal, summary
from devfw.runtime.plan import Watcher
from devfw.runtime.session import Session
from devfw.runtime.signature import Signature, example_shape
from devfw.runtime.specialize import StageRunner
from devfw.store import DeviceTensor


class ReadyMethod:
    """What `model.method(name)` gives. It keeps the model's resources alive."""

    def __init__(self, method: Method, session: Session, from_module: bool) -> None:
        self.name = method.name
        self._method, self._session = method, session
        self._signature = Signature(method)
        self._steps = [
            step
            if isinstance(step, stages.HostCall)
            else StageRunner(step, session, self._signature.check if position == 0 else None)
            for position, step in enumerate(stages.split(method))
        ]
        self._runners = [step for step in self._steps if isinstance(step, StageRunner)]
        self._host_fallbacks = [
            Fallback(step.call.op, step.call.label, "torch", step.reason)
            for step in self._steps
            if isinstance(step, stages.HostCall)
        ]
        # With no tensor to take after, a module's method answers as the module would.
        self._always_gives_torch = from_module and all(spec.scalar for spec in method.inputs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    def on_device(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call whose outputs are `DeviceTensor`s, which any model takes as inputs."""
        results = self._run(self._signature.bind(args, kwargs)[0], True)
        device = self._session.placement.site.target.device
        return self._signature.structured(
            [tensors.HostTensor(device, result) if isinstance(result, np.ndarray) else result for result in results]
        )

    def check(self, /, *args: Any, **kwargs: Any) -> CheckReport:
        """Compare a call with the reference, op by op."""
        return check(self, args, kwargs)

    def __repr__(self) -> str:
        return f"<devfw method {self.name!r} on {self._session.placement.site.target.device}>"

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        values, like = self._signature.bind(args, kwargs)
        results = self._run(values)
        if like is not None or self._always_gives_torch:
            results = tensors.to_torch(results, like)
        return self._signature.structured(results)

    def _run(self, values: list[Any], on_device: bool = False, watch: Watcher | None = None) -> list[Any]:
        with self._session.lock:
            if self._session.is_closed:
                raise Error("the model is closed. Load or compile it again.")
            if not self._host_fallbacks:
                return self._runners[0].run(values, on_device, watch)
            known: dict[Argument, Any] = {Ref(position): value for position, value in enumerate(values)}
            for step in self._steps[:-1]:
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
        from devfw.frontends.torch_host import run_call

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

    def _prepare(self) -> list[Fallback]:
        """Make the plan for the example shapes, and give what falls back.

        A stage that follows a call in torch has to wait for real values.
        """
        placement = self._session.placement
        if self._host_fallbacks:
            if placement.strict:
                raise refusal(self._host_fallbacks, placement.site.target.device)
            tensors.require_torch(f"part of this model runs only in PyTorch:\n{summary(self._host_fallbacks)}\n")
            from devfw.frontends.torch_host import find_op

            for fallback in self._host_fallbacks:
                find_op(fallback.op.rpartition(":")[2])  # What compiles must run, so a missing op is refused now.
        device, specs = placement.site.target.device, self._method.inputs
        examples = [
            spec.dtype.type(1).item() if spec.scalar else _Example(device, example_shape(spec), spec.dtype)
            for spec in specs
        ]
        if not any(spec.scalar for spec in specs):
            return self._host_fallbacks + self._runners[0].prepare(examples).plan.fallbacks
        if placement.strict:
            # A Python number has no example. A guess shows what the device declines, unless the method rejects it.
            with contextlib.suppress(InputError, ProgramError):
                self._runners[0].prepare(examples)
        return self._host_fallbacks


class _Example(DeviceTensor):
    """A shape and a type, with no memory behind them."""

    def numpy(self) -> Any:
        return np.zeros(self.shape, self.dtype)
