"""One callable method of a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from devfw.program import Method
from devfw.program.loose import is_guessed
from devfw.runtime import in_place, tensors
from devfw.runtime.check import CheckReport, check
from devfw.runtime.fallbacks import Fallback
from devfw.runtime.handle import Handle
from devfw.runtime.plan import Watcher
from devfw.runtime.procedure import Procedure
from devfw.runtime.session import Session
from devfw.runtime.signature import Signature, example_shape
from devfw.runtime.tracing import Execution
from devfw.store import DeviceTensor


class ReadyMethod:
    """What `model.method(name)` gives. It keeps the model's resources alive."""

    def __init__(self, method: Method, session: Session, from_module: bool) -> None:
        self.name = method.name
        self._method, self._session = method, session
        self._signature = Signature(method)
        self._procedure = Procedure(method, session, self._signature.check)
        # With no tensor to take after, a module's method answers as the module would.
        self._always_gives_torch = from_module and all(spec.scalar for spec in method.inputs)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)

    def on_device(self, /, *args: Any, **kwargs: Any) -> Any:
        """A call whose outputs are `DeviceTensor`s, which any model takes as inputs."""
        values, _, leaves = self._signature.bind(args, kwargs)
        results = self._run_in_place(values, leaves, True) if self._method.changed_inputs else self._run(values, True)
        device = self._session.placement.site.target.device
        return self._signature.structured(
            [tensors.HostTensor(device, result) if isinstance(result, np.ndarray) else result for result in results]
        )

    def check(self, /, *args: Any, **kwargs: Any) -> CheckReport:
        """Compare a call with the reference, op by op."""
        with self._session.lock:
            return check(trace(self, args, kwargs))

    def __repr__(self) -> str:
        return f"<devfw method {self.name!r} on {self._session.placement.site.target.device}>"

    def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        values, like, leaves = self._signature.bind(args, kwargs)
        stays = like is not None and tensors.is_on_torch_device(like)
        results = self._run_in_place(values, leaves, stays) if self._method.changed_inputs else self._run(values, stays)
        if like is not None or self._always_gives_torch:
            results = tensors.to_torch(results, like)
        return self._signature.structured(results)

    def _run(self, values: list[Any], on_device: bool = False, watch: Watcher | None = None) -> list[Any]:
        with self._session.lock:
            self._session.require_open()
            return self._procedure.run(values, on_device, watch)

    def _run_in_place(self, values: list[Any], leaves: Sequence[Any], on_device: bool) -> list[Any]:
        method = self._method
        self._signature.check(values)
        in_place.check(method, leaves)
        results, count = self._run(values, on_device), len(method.outputs)
        for position, value in zip(method.changed_inputs, results[count:], strict=True):
            in_place.write(leaves[position], value)
        return results[:count]

    def _prepare(self) -> list[Fallback]:
        device = self._session.placement.site.target.device
        examples = [
            spec.dtype.type(1).item() if spec.scalar else _Example(device, example_shape(spec), spec.dtype)
            for spec in self._method.inputs
        ]
        return self._procedure.prepare(examples, are_guessed=any(map(is_guessed, self._method.inputs)))


def trace(method: ReadyMethod, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Execution]:
    """Call `method`, and give the partitions that ran, with copies of their inputs. State and inputs are kept."""
    executions = []

    def watch(handle: Handle, inputs: Sequence[Any]) -> None:
        site, copies = handle.site, [tensors.host_copy(value) for value in inputs]
        executions.append(Execution(site.backend, site.target, site.options, handle.graph, handle.raw, copies))

    session = method._session
    with session.lock:
        before = {name: tensors.on_host(value) for name, value in session.state.items()}
        try:
            method._run(method._signature.bind(args, kwargs or {})[0], watch=watch)
        finally:
            session.state.update(before)
    return executions


class _Example(DeviceTensor):
    """A shape and a type, with no memory behind them."""

    def numpy(self) -> Any:
        return np.zeros(self.shape, self.dtype)
