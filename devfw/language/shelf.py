"""Converted models in the cache folder. Each source has one file there, whose name says what it was made from."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import devfw
from devfw import cache
from devfw.errors import Error
from devfw.language import hub
from devfw.program import Program

_NAME = re.compile(r"[0-9a-f]{20}-[0-9a-f]{20}\.dfw")
_NO_PART_OF_A_MODEL = (".dfw", ".gguf", ".log", ".md", ".tmp")
_DRAFT_SECONDS = 24 * 3600  # An older draft is what a killed conversion left.

_log = logging.getLogger(__name__)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:20]


def _stamps(paths: Iterable[Path]) -> list[tuple[object, ...]]:
    """The time of change is one that no copying tool can set."""
    stats = ((path.name, path.stat()) for path in sorted(paths) if path.is_file())
    return [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for name, stat in stats]


def _version(name: str) -> object:
    """What changes when the source does."""
    path = Path(name)
    if path.is_dir():
        return _stamps(each for each in path.iterdir() if each.suffix not in _NO_PART_OF_A_MODEL)
    if path.is_file():  # The parts of a split GGUF differ in their numbers.
        pattern = re.sub(r"\d{5}(?=\\-of\\-\d{5})", r"\\d{5}", re.escape(path.name))
        return _stamps(each for each in path.parent.iterdir() if re.fullmatch(pattern, each.name))
    return (
        hub.file(name, "config.json") if importlib.util.find_spec("huggingface_hub") else None
    )  # It names the commit.


class Entry:
    """The place for the model `name`, with its weights packed as `weights`."""

    def __init__(self, name: str, weights: str | None) -> None:
        self._source = _digest(os.path.realpath(name) if os.path.exists(name) else name, weights)
        self.path: Path | None = None
        try:
            code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
            version = _version(name)
        except Exception as error:  # The conversion meets it too, and says what it means.
            _log.info("cannot tell the version of %s: %s", name, error)
            return
        if version and cache.room_for_models():
            self.path = cache.directory() / "models" / f"{self._source}-{_digest(devfw.__version__, code, version)}.dfw"

    def read(self) -> Program | None:
        if self.path is None or not os.path.exists(self.path):
            return None
        try:
            program = Program.read(self.path)
        except Error as error:
            _log.info("the converted model will be made again: %s", error)
            return None
        cache.mark_used(self.path)
        return program

    def write(self, make: Callable[[Path], None]) -> Program | None:
        """None if there is no place for it."""
        if self.path is None:
            return None
        try:
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            for older in self.path.parent.glob(f"{self._source}-*.dfw"):
                _remove(older)
            make(self.path)
        except (Error, OSError) as error:
            if not isinstance(error.__cause__ or error, OSError) or isinstance(error, devfw.ProgramError):
                raise
            _log.warning("cannot keep the converted model, so starts stay slow (%s). DEVFW_CACHE_DIR moves it.", error)
            return None
        program = self.read()
        with contextlib.suppress(OSError):  # Another process may be at it too.
            _sweep(self.path.parent, cache.room_for_models())
        return program


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _sweep(folder: Path, room: int) -> None:
    """Keep the most recently used that fit."""
    for stat, path in sorted(((path.stat(), path) for path in folder.iterdir()), key=lambda pair: -pair[0].st_mtime_ns):
        if _NAME.fullmatch(path.name) and stat.st_size <= room:
            room -= stat.st_size
        elif _NAME.fullmatch(path.name) or (
            path.match(".devfw-*.tmp") and time.time() - stat.st_mtime > _DRAFT_SECONDS
        ):
            _remove(path)
