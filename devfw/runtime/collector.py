"""Keeping Python's garbage collector out of the making of a plan."""

import contextlib
import gc
import os
from collections.abc import Iterator

_pauses: dict[object, int] = {}  # For each pause under way, the threshold that it will put back.


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A plan is tens of thousands of small objects, enough to set off a full collection every dozen plans.

    With torch imported one of those takes longer than several plans do. A threshold of 0 stops the collector, and
    leaves `gc.disable` to the user. Only a pause that found it running stops it, and each of those starts it again, so
    threads need no lock.
    """
    threshold, pause = gc.get_threshold()[0], object()
    if not threshold:
        yield
        return
    try:
        _pauses[pause] = threshold
        gc.set_threshold(0)
        yield
    finally:
        gc.set_threshold(threshold)
        _pauses.pop(pause, None)


def _resume() -> None:
    """In a forked child, the threads that would end the pauses are gone."""
    while _pauses:
        gc.set_threshold(_pauses.popitem()[1])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume)
