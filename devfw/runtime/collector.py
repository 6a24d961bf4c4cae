"""Keeping Python's garbage collector out of the making of a plan."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """A plan is tens of thousands of small objects, enough to set off a full collection every dozen plans.

    With torch imported one of those takes longer than several plans do. The collector is left as it was found; where
    threads overlap, the first to finish turns it on again.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
