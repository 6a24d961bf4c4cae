"""Writing a file so that a failure, or a crash, leaves the old one whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from devfw.errors import Error


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` if the block ends well. Whoever has mapped the old one keeps it."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".devfw-{secrets.token_hex(8)}.tmp")
    try:
        if target.exists() and not target.is_file():
            raise Error(f"cannot write {path}: it is {'a folder' if target.is_dir() else 'not a regular file'}")
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with suppress(OSError):
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            draft.unlink()
