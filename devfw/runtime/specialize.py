"""Running a stage: one plan for each set of input shapes, made when those shapes first come."""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from devfw.errors import InputError, OutOfMemory, ProgramError
from devfw.ir import Graph, Node, dtypes, ops
from devfw.lowering.scope import Scope
from devfw.passes import optimize
from devfw.program import Ref, StateRef
from devfw.runtime import tensors
from devfw.runtime.plan import Plan, Watcher
from devfw.runtime.session import Session
from devfw.runtime.stages import Stage
from devfw.store import DeviceTensor
from devfw.support import progress

_log = logging.getLogger(__name__)
_TENSORS = (np.ndarray, DeviceTensor)


@dataclass(frozen=True)
class _Foreign:
    """An input of a type that the IR lacks, such as a complex one. A stage can measure it, or hand it on."""

    position: int
    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Specialized:
    """A stage for inputs like `values`. Only tensors enter and leave its plan: the rest is settled here."""

    def __init__(self, stage: Stage, values: Sequence[Any], session: Session) -> None:
        self.inputs = ", ".join(map(tensors.describe, values))
        given = [_stand_in(position, value) for position, value in enumerate(values)]
        state = {name: ops.placeholder(first.shape, first.dtype, name) for name, first in session.program.state.items()}
        known: dict[Ref | StateRef, Any] = dict(zip(stage.inputs, given, strict=True))
        scope = Scope(session.program.weights, known | {StateRef(name): node for name, node in state.items()})
        scope.lower(stage.calls)
        outputs = [scope.resolve(argument) for argument in stage.outputs]
        updates = {name: scope.resolve(argument) for name, argument in stage.updates.items()}
        graph = _graph(_nodes(given), _nodes(outputs), state, updates)
        self.plan = Plan(optimize(graph, session.placement.precision), list(state), session.placement)
        self.is_all_tensors = all(isinstance(value, Node) for value in (*given, *outputs))
        self._tensor_inputs = [position for position, value in enumerate(given) if isinstance(value, Node)]
        self._others = [(position, value) for position, value in enumerate(outputs) if not isinstance(value, Node)]

    def run(self, values: list[Any], state: dict[str, Any], on_device: bool, watch: Watcher | None) -> list[Any]:
        results = self.plan.run([values[position] for position in self._tensor_inputs], state, on_device, watch)
        for position, other in self._others:
            results.insert(
                position, tensors.host_copy(values[other.position]) if isinstance(other, _Foreign) else other
            )
        return results

    def destroy(self) -> None:
        self.plan.destroy()


def _stand_in(position: int, value: Any) -> Any:
    if not isinstance(value, _TENSORS):
        return value
    return ops.placeholder(value.shape, value.dtype) if value.dtype in dtypes.ALL else _Foreign(position, value.shape)


def _nodes(values: Sequence[Any]) -> list[Node]:
    return [value for value in values if isinstance(value, Node)]


def _graph(inputs: list[Node], outputs: list[Node], state: dict[str, Node], updates: dict[str, Any]) -> Graph:
    positions = {name: position for position, name in enumerate(state, len(inputs))}
    for name, new in updates.items():
        old = state.get(name)
        if old is None or not isinstance(new, Node) or (new.shape, new.dtype) != (old.shape, old.dtype):
            raise ProgramError(f"the state {name!r} is {old!r}, and cannot be updated to {new!r}")
    pairs = {name: (positions[name], position) for position, name in enumerate(updates, len(outputs))}
    return Graph([*inputs, *state.values()], [*outputs, *updates.values()], pairs)


class StageRunner:
    """`check` sees the inputs whenever their shapes are new. The caller holds the session's lock."""

    def __init__(self, stage: Stage, session: Session, check: Callable[[Sequence[Any]], None] | None = None) -> None:
        self.stage = stage
        self.plans: OrderedDict[Hashable, Specialized] = session.new_cache()
        self._session, self._check = session, check

    def run(self, values: list[Any], on_device: bool, watch: Watcher | None) -> list[Any]:
        key = _key(values)
        specialized = self.plans.get(key)
        if specialized is None:
            specialized = self._specialize_for_call(values)
        self.plans.move_to_end(key)
        runnable = specialized.plan if specialized.is_all_tensors else specialized
        return runnable.run(values, self._session.state, on_device, watch)

    def prepare(self, values: Sequence[Any]) -> Specialized:
        """Make the plan for inputs like `values`."""
        session, start = self._session, time.perf_counter()
        device = session.placement.site.target.device
        try:
            with progress.task(f"Compiling for {device}"):
                specialized = session.add_plan(
                    self.plans, _key(values), lambda: Specialized(self.stage, values, session)
                )
        except MemoryError as error:
            raise OutOfMemory("the host ran out of memory while preparing the model. Try smaller inputs.") from error
        _log.info("prepared (%s) on %s in %.2f s", specialized.inputs, device, time.perf_counter() - start)
        return specialized

    def _specialize_for_call(self, values: Sequence[Any]) -> Specialized:
        if self._check is not None:
            self._check(values)
        try:
            specialized = self.prepare(values)
        except ProgramError as error:
            # A signature cannot state every relation between sizes, so some misfits only show in the lowering.
            inputs = ", ".join(map(tensors.describe, values))
            raise InputError(f"the model cannot run on values of the shapes ({inputs}): {error}") from error
        self._session.report(specialized.plan.fallbacks)
        return specialized


def _key(values: Sequence[Any]) -> Hashable:
    # repr tells 1 from 1.0 and 0.0 from -0.0, and finds NaN again.
    return tuple([(value.shape, value.dtype) if isinstance(value, _TENSORS) else repr(value) for value in values])
