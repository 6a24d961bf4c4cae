"""Showing that long work is under way. Only a terminal sees it."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator

from devfw.support.wording import printable

_DELAY_SECONDS = 1.0  # Shorter work would only flicker.
_display = threading.Lock()


@contextlib.contextmanager
def task(description: str) -> Iterator[None]:
    """Show a spinner on standard error while the block takes long. Of tasks that overlap, the first is shown."""
    is_terminal = getattr(sys.stderr, "isatty", lambda: False)()
    if not is_terminal or not _display.acquire(blocking=False):
        yield
        return
    done = threading.Event()
    thread = threading.Thread(target=_spin, args=(description, done), name="devfw-progress", daemon=True)
    try:
        thread.start()
        yield
    finally:
        done.set()
        _display.release()
        thread.join()


def _spin(description: str, done: threading.Event) -> None:
    if done.wait(_DELAY_SECONDS):
        return
    from rich import console, progress

    columns = (
        progress.SpinnerColumn("line"),
        progress.TextColumn("{task.description}", markup=False),
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False
    ) as display:
        display.add_task(printable(description), total=None)
        done.wait()
