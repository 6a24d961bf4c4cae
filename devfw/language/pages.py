"""Keeping a mapped file out of the process's memory while a backend copies weights from it."""

from __future__ import annotations

import contextlib
import mmap
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from devfw.ir.dtypes import Array

_SECONDS = 0.05


def _owner(array: Any) -> Any:
    while (inner := array.obj if isinstance(array, memoryview) else getattr(array, "base", None)) is not None:
        array = inner
    return array


@contextlib.contextmanager
def let_go(weights: Iterable[Array]) -> Iterator[None]:
    """A page that was read would count as the process's for good. One that is given up comes back if it is needed.

    Only the backend knows when it has done with a weight, so a thread gives up all pages, again and again.
    """
    files = {id(owner): owner for owner in map(_owner, weights) if hasattr(owner, "madvise")}
    done = threading.Event()

    def release() -> None:
        is_last = not files
        while not is_last:
            is_last = done.wait(_SECONDS)
            for file in files.values():
                with contextlib.suppress(OSError):  # Locked pages stay.
                    file.madvise(mmap.MADV_DONTNEED)

    thread = threading.Thread(target=release, name="devfw-pages", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
