"""The locks of the models that share a store."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator

from devfw.store import Store

_of_stores: weakref.WeakKeyDictionary[Store, Locks] = weakref.WeakKeyDictionary()


class Locks:
    """`call` covers a whole call: the handles share their working memory, and changes of state need an order.

    A caller that must plan lets go of it meanwhile. It then holds `turn`, which is taken first, so that a plan is made
    only once however many threads want it. `init` keeps the hooks of that name apart, and is taken last.
    """

    def __init__(self) -> None:
        self.renew()

    @staticmethod
    def of(store: Store) -> Locks:
        return _of_stores.setdefault(store, Locks())

    def renew(self) -> None:
        self.turn, self.call, self.init = threading.RLock(), threading.RLock(), threading.RLock()

    @contextlib.contextmanager
    def call_released(self, wanted: bool) -> Iterator[None]:
        if not wanted:
            yield
            return
        self.call.release()
        try:
            yield
        finally:
            self.call.acquire()


def _renew_all() -> None:
    """In a forked child, the threads that held locks are gone."""
    for locks in _of_stores.values():
        locks.renew()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_all)
