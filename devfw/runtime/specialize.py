"""Running a stage: finding a plan that serves its inputs, or making one."""

from __future__ import annotations

import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from devfw.errors import BackendError, DeviceError, InputError, OutOfMemory, ProgramError, Unsupported
from devfw.lowering.deferred import Deferred
from devfw.runtime import tensors
from devfw.runtime.lowered import Lowered
from devfw.runtime.plan import Watcher
from devfw.runtime.session import Session
from devfw.runtime.stages import Stage
from devfw.runtime.variation import TENSORS, History, Inputs, Pattern
from devfw.support import progress
from devfw.support.wording import cause

_log = logging.getLogger(__name__)
_MOST_FORMS = 64
_MOST_SETBACKS = 3  # After so many traces or rebindings have failed with symbols, no more are traced.


class StageRunner:
    """`check` sees the inputs whenever their shapes are new. It is given only to the first stage of a method."""

    def __init__(self, stage: Stage, session: Session, check: Callable[[Sequence[Any]], None] | None = None) -> None:
        self.stage = stage
        # A plan for one set of inputs is known by their key, and one with symbols by itself.
        self.plans: OrderedDict[Hashable, Lowered] = session.new_cache()
        self._session, self._check = session, check
        self._histories: dict[Hashable, History] = {}
        self._made = self._setbacks = 0
        self._setback = ""

    def run(self, values: list[Any], on_device: bool, watch: Watcher | None) -> list[Any]:
        """The caller holds the session's lock. The tools that `watch` get static graphs."""
        key = _key(values)
        lowered = self.plans.get(key)
        if lowered is None:
            lowered = self._for_call(key, values, is_static=watch is not None)
        else:
            self.plans.move_to_end(key)
        runnable = lowered.plan if lowered.is_all_tensors else lowered
        return runnable.run(values, self._session.state, on_device, watch)

    def prepare(self, values: Sequence[Any]) -> Lowered:
        """Make the plan for inputs like the examples `values`."""
        with self._session.lock:
            return self._make(_key(values), values, self._noted(values), "the example inputs", aside=False)

    def remember(self, values: Sequence[Any]) -> None:
        """Count inputs like `values` among those that have needed a plan."""
        self._noted(values).calls += 1

    def _for_call(self, key: Hashable, values: Sequence[Any], *, is_static: bool) -> Lowered:
        latest = next(reversed(self.plans.values()), None)
        if latest is not None and latest.key == key and not is_static:
            return latest
        if self._check is not None:
            self._check(values)
        if not is_static and (found := self._rebound(key, values)):
            return found
        # Other calls may go on meanwhile, unless this one has read state that they could change.
        aside = not is_static and (self._check is not None or not self._session.program.state)
        with self._session.turn_to_plan(aside):
            if aside and (found := self.plans.get(key) or self._rebound(key, values)):
                return found
            reason, history = self._misfit(values), self._noted(values)
            history.calls += 1
            try:
                lowered = self._make(key, values, None if is_static else history, reason, aside=aside)
            except ProgramError as error:
                # A signature cannot state every relation between sizes, so some misfits only show in the lowering.
                inputs = ", ".join(map(tensors.describe, values))
                raise InputError(f"the model cannot run on values of the shapes ({inputs}): {error}") from error
        self._session.report(lowered.plan.fallbacks)
        return lowered

    def _rebound(self, key: Hashable, values: Sequence[Any]) -> Lowered | None:
        inputs = Inputs.of(values)
        for lowered in reversed([lowered for lowered in self.plans.values() if lowered.pattern.has_symbols]):
            try:
                if lowered.key == key or self._session.with_room(lowered.rebind, key, inputs, spare=lowered):
                    self.plans.move_to_end(lowered)
                    return lowered
            except (BackendError, Unsupported) as error:  # A plan of its own may fall back, or use plainer kernels.
                self._note_setback(error)
        return None

    def _note_setback(self, error: Exception) -> None:
        _log.info("the sizes cannot vary", exc_info=error)
        self._setbacks, self._setback = self._setbacks + 1, f"sizes could not vary ({cause(error)})"

    def _misfit(self, values: Sequence[Any]) -> str:
        """Why no plan serves `values`."""
        backend, plans = self._session.placement.site.backend, list(self.plans.values())
        if not plans:
            return "the first call"
        nearest = next((lowered for lowered in reversed(plans) if lowered.pattern.has_symbols), plans[-1])
        misfit = nearest.misfit(Inputs.of(values)) or "a tool looked inside the call"
        if not backend.has("resize"):
            return f"{misfit}, and the backend {backend.name} takes fixed sizes only"
        return f"{misfit}; {self._setback}" if self._setbacks else misfit

    def _noted(self, values: Sequence[Any]) -> History:
        inputs = Inputs.of(values)
        if len(self._histories) > _MOST_FORMS:
            self._histories.clear()
        history = self._histories.setdefault(inputs.form, History(inputs))
        history.add(inputs)
        return history

    def _general_patterns(self, values: Sequence[Any], history: History) -> Iterator[Pattern]:
        can_resize = self._session.placement.site.backend.has("resize")
        for shapes_vary in (True, False) if can_resize else (False,):
            pattern = Pattern(values, history, shapes_vary=shapes_vary)
            if pattern.has_symbols and self._setbacks < _MOST_SETBACKS:
                yield pattern

    def _make(self, key: Hashable, values: Sequence[Any], history: History | None, why: str, *, aside: bool) -> Lowered:
        session, start = self._session, time.perf_counter()
        device = session.placement.site.target.device
        try:
            with progress.task(f"Compiling for {device}"):
                lowered = self._most_general(values, history, aside)
        except MemoryError as error:
            raise OutOfMemory("the host ran out of memory while preparing the model. Try smaller inputs.") from error
        lowered.key, self._made = key, self._made + 1
        session.add_plan(self.plans, lowered if lowered.pattern.has_symbols else key, lowered)
        if history is not None:  # A tool keeps the handles that it has watched.
            session.evict(self.plans)
        session.note_plan(f"({lowered.inputs}): {why}", self._made)
        _log.info("prepared (%s) on %s in %.2f s: %s", lowered.inputs, device, time.perf_counter() - start, why)
        return lowered

    def _most_general(self, values: Sequence[Any], history: History | None, aside: bool) -> Lowered:
        def planned(pattern: Pattern) -> Lowered:
            return session.planned(lambda: Lowered(self.stage, pattern, session.program, precision), aside)

        session, precision = self._session, self._session.placement.precision
        failure = None
        for pattern in self._general_patterns(values, history) if history else ():
            try:
                lowered = planned(pattern)
                break
            except (Deferred, DeviceError, MemoryError):
                raise
            except Exception as error:  # If the inputs are at fault, the static plan says so, with plain numbers.
                failure = failure or error
        else:
            lowered = planned(Pattern(values))
        if failure is not None:
            self._note_setback(failure)
        return lowered


def _key(values: Sequence[Any]) -> Hashable:
    # repr tells 1 from 1.0 and 0.0 from -0.0, and finds NaN again.
    return tuple([(value.shape, value.dtype) if isinstance(value, TENSORS) else repr(value) for value in values])
