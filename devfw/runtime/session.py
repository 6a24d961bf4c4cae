"""What the methods of one model share: its state, its lock and its plans."""

from __future__ import annotations

import atexit
import logging
import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeVar

from devfw.errors import OutOfMemory
from devfw.program import Program
from devfw.runtime import collector, fallbacks, tensors
from devfw.runtime.placement import Placement

MAX_PLANS = 16  # For each stage of a method. A plan holds working memory on the device, and is quick to make again.
_EXIT_WAIT_SECONDS = 5

_log = logging.getLogger(__name__)
_open: weakref.WeakSet[Session] = weakref.WeakSet()
_open_lock = threading.RLock()


class Destroyable(Protocol):
    def destroy(self) -> None: ...


P = TypeVar("P", bound=Destroyable)


class Session:
    """One lock covers a whole call.

    A handle cannot run twice at once, and a device runs one graph at a time at full speed, so finer locks would gain
    little. This one also orders the changes of state, and keeps `init` and `destroy` away from running handles.
    """

    def __init__(self, program: Program, placement: Placement) -> None:
        self.program, self.placement = program, placement
        self.lock = threading.RLock()
        self.state: dict[str, Any] = {}
        self.is_closed = False
        self._caches: list[OrderedDict[Hashable, Any]] = []
        self._has_warned = False
        self.reset()

    def reset(self) -> None:
        with self.lock:
            # Backends only borrow their inputs, so the program's own arrays are safe to start from.
            try:
                self.state.update({name: tensors.plain(array) for name, array in self.program.state.items()})
            except MemoryError as error:
                raise OutOfMemory(f"the host cannot hold the model's state: {error}") from error

    def new_cache(self) -> OrderedDict[Hashable, Any]:
        """A place for the plans of one stage, least recently used first."""
        self._caches.append(OrderedDict())
        return self._caches[-1]

    def add_plan(self, cache: OrderedDict[Hashable, P], key: Hashable, make: Callable[[], P]) -> P:
        # A store's entries last while a handle uses them, so evict after making, and always spare the newest plan.
        with collector.paused():
            plan = cache[key] = self._made_with_room(make)
        _trim(cache, MAX_PLANS)
        self._close_at_exit()
        return plan

    def _made_with_room(self, make: Callable[[], P]) -> P:
        try:
            return make()
        except OutOfMemory:
            if all(len(cache) <= 1 for cache in self._caches):
                raise
        # Outside the handler, where the traceback has let go of what the first attempt allocated.
        _log.info("out of memory: dropping the plans for other shapes, and trying again")
        for cache in self._caches:
            _trim(cache, 1)
        return make()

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
        with self.lock:
            self.is_closed = True
            self.state.clear()
            for cache in self._caches:
                _trim(cache, 0)
            self.program = Program({})


def _trim(cache: OrderedDict[Hashable, P], size: int) -> None:
    while len(cache) > size:
        cache.popitem(last=False)[1].destroy()


def _close_all() -> None:
    with _open_lock:
        sessions = list(_open)
    for session in sessions:
        if session.lock.acquire(timeout=_EXIT_WAIT_SECONDS):  # A daemon thread may be in a call.
            try:
                session.close()
            finally:
                session.lock.release()


def _renew_locks() -> None:
    """In a forked child, the threads that held locks are gone."""
    global _open_lock
    _open_lock = threading.RLock()
    for session in _open:
        session.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
