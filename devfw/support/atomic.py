"""Writing a file so that a failure, or a crash, leaves the old one whole."""

import gc
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from devfw.errors import Error

_WINDOWS_IN_USE = (5, 32, 1224)  # Access denied, a sharing violation, and a mapped file.
_RETRY_SECONDS = (0.01, 0.05, 0.25)


@contextmanager
def drafting(target: Path, mode: int = 0o666) -> Iterator[BinaryIO]:
    """A new file beside `target`, which takes its name if the block ends well."""
    # Not from `tempfile`: on Windows that may try two billion names in a folder which it has no right to write to.
    draft = target.with_name(f".devfw-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        _rename(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()


def _rename(draft: Path, target: Path) -> None:
    """Windows refuses while either file is open, as it is for a moment under a reader or a virus scanner."""
    for seconds in _RETRY_SECONDS:
        try:
            return os.replace(draft, target)
        except OSError as error:
            if not _is_in_use(error):
                raise
        gc.collect()  # An unclosed model in a reference cycle keeps its file mapped until a collection.
        time.sleep(seconds)
    os.replace(draft, target)


def _is_in_use(error: OSError) -> bool:
    return getattr(error, "winerror", None) in _WINDOWS_IN_USE


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """`drafting` for a user's file: links are followed, the mode is kept, and the content reaches the disk."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and not target.is_file():
            raise Error(f"cannot write {path}: it is {'a folder' if target.is_dir() else 'not a regular file'}")
        with drafting(target) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if os.name == "posix":  # Windows' only mode is read-only, and such a draft could not be deleted.
                with suppress(OSError):
                    shutil.copymode(target, file.name)
    except OSError as error:
        reason = error.strerror or error
        if _is_in_use(error):
            reason = "it is read-only, or in use by a loaded model or another program. Choose another name"
        raise Error(f"cannot write {path}: {reason}") from error
