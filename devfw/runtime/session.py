"""What the methods of one model share: its state, its lock and its plans."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from devfw.errors import Error, OutOfMemory
from devfw.program import Program
from devfw.runtime import collector, fallbacks, tensors
from devfw.runtime.locks import Locks
from devfw.runtime.lowered import Lowered
from devfw.runtime.placement import Placement
from devfw.support.wording import printable

# For each stage of a method. Beyond the bytes it keeps only its newest few, so that two shapes can still take turns.
MAX_PLANS = 16
MAX_PLAN_BYTES = 512 << 20
_FEWEST_PLANS = 3
_PLANS_BEFORE_A_WARNING = 12
_CAUSES_KEPT = 24
_EXIT_WAIT_SECONDS = 5

_log = logging.getLogger(__name__)
_open: weakref.WeakSet[Session] = weakref.WeakSet()
_open_lock = threading.RLock()

Cache: TypeAlias = OrderedDict[Hashable, Lowered]
T = TypeVar("T")


class Session:
    """Sessions with one placement share its store, and so their weights, their working memory and their locks."""

    def __init__(self, program: Program, placement: Placement) -> None:
        self.program, self.placement = program, placement
        self.locks = Locks.of(placement.site.store)
        self.state: dict[str, Any] = {}
        self.is_closed = False
        self.plans_made = 0
        self.causes: deque[str] = deque(maxlen=_CAUSES_KEPT)  # Of the latest plans.
        self._caches: list[Cache] = []
        self._has_warned = self._has_warned_of_plans = False
        self.reset()

    @property
    def lock(self) -> threading.RLock:
        return self.locks.call

    def require_open(self) -> None:
        if self.is_closed:
            raise Error("the model is closed. Load or compile it again.")

    def reset(self) -> None:
        with self.lock:
            # Backends only borrow their inputs, so the program's own arrays are safe to start from.
            try:
                self.state.update({name: tensors.plain(array) for name, array in self.program.state.items()})
            except MemoryError as error:
                raise OutOfMemory(f"the host cannot hold the model's state: {error}") from error

    def new_cache(self) -> Cache:
        """A place for the plans of one stage, least recently used first."""
        self._caches.append(OrderedDict())
        return self._caches[-1]

    @contextlib.contextmanager
    def turn_to_plan(self, aside: bool) -> Iterator[None]:
        """With `aside`, wait for any other planner, and let other calls run meanwhile."""
        with contextlib.ExitStack() as stack:
            if aside:
                with self.locks.call_released(True):
                    stack.enter_context(self.locks.turn)
            self.require_open()
            yield

    def planned(self, lower: Callable[[], Lowered], aside: bool) -> Lowered:
        """A new plan. A backend without `resize` has been promised that its `init` and `execute` never overlap."""

        def open_plan() -> None:
            with self.locks.call_released(aside and self.placement.site.backend.has("resize")), self.locks.init:
                lowered.open(self.placement)

        with collector.paused():
            with self.locks.call_released(aside):
                lowered = lower()
            self.with_room(open_plan)
        return lowered

    def with_room(self, function: Callable[..., T], *args: Any, spare: Lowered | None = None) -> T:
        """If memory runs out, try once more without the plans for other shapes."""
        try:
            return function(*args)
        except OutOfMemory:
            if all(len(cache) <= 1 for cache in self._caches):
                raise
        # Outside the handler, where the traceback has let go of what the first attempt allocated.
        _log.info("out of memory: dropping the plans for other shapes, and trying again")
        for cache in self._caches:
            if spare in cache:
                cache.move_to_end(spare)
            _trim(cache, 1)
        return function(*args)

    def add_plan(self, cache: Cache, key: Hashable, lowered: Lowered) -> None:
        if key in cache:  # Another thread made it meanwhile.
            cache.pop(key).destroy()
        cache[key] = lowered
        self._close_at_exit()

    @staticmethod
    def evict(cache: Cache) -> None:
        """A store's entries last while a handle uses them, so this comes after the making of a plan."""
        _trim(cache, MAX_PLANS)
        while len(cache) > _FEWEST_PLANS and sum(plan.nbytes for plan in cache.values()) > MAX_PLAN_BYTES:
            _trim(cache, len(cache) - 1)

    def note_plan(self, cause: str, made_for_its_stage: int) -> None:
        self.plans_made += 1
        self.causes.append(cause)
        if made_for_its_stage >= _PLANS_BEFORE_A_WARNING and not self._has_warned_of_plans:
            self._has_warned_of_plans = True
            self.warn_of_plans(cause)

    def warn_of_plans(self, cause: str) -> None:
        message = f"the model keeps making plans, which is slow: {self.plans_made} so far, the last for {cause}."
        fallbacks.warn(printable(f"{message} model.explain() lists the causes."), RuntimeWarning)

    def _close_at_exit(self) -> None:
        with _open_lock:
            _open.add(self)
            # Exit functions run newest first, and this one must precede any with which a backend shuts its driver.
            atexit.unregister(_close_all)
            atexit.register(_close_all)

    def report(self, found: Sequence[fallbacks.Fallback]) -> None:
        """Warn of fallbacks, once for the model."""
        if found and not self._has_warned:
            self._has_warned = True
            device = self.placement.site.target.device
            fallbacks.warn(
                f"part of the model falls back from {device}:\n{fallbacks.summary(found)}\n"
                "model.explain() shows what runs where, and strict=True makes this an error."
            )

    def close(self) -> None:
        with self.locks.turn, self.lock:
            self.is_closed = True
            self.state.clear()
            for cache in self._caches:
                _trim(cache, 0)
            self.program = Program({})


def _trim(cache: Cache, size: int) -> None:
    while len(cache) > size:
        cache.popitem(last=False)[1].destroy()


def _close_all() -> None:
    with _open_lock:
        sessions = list(_open)
    for session in sessions:
        with contextlib.ExitStack() as held:
            for lock in (session.locks.turn, session.lock):
                if not lock.acquire(timeout=_EXIT_WAIT_SECONDS):  # A daemon thread may be in a call.
                    break
                held.callback(lock.release)
            else:
                session.close()


def _renew_lock() -> None:
    """In a forked child, the thread that held it is gone."""
    global _open_lock
    _open_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
