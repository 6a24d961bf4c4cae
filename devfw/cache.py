"""Compiled code kept on disk between runs. A damaged, full or read-only cache only costs time."""

import functools
import hashlib
import logging
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG

import platformdirs

from devfw.support.atomic import drafting

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_DEFAULT_SIZE = 1 << 30
_DEFAULT_MODELS_SIZE = 32 << 30
_unwritable: set[Path] = set()
_room: dict[tuple[Path, int], int] = {}  # By folder and size: what this process may write before it sweeps again.


def directory() -> Path:
    """The folder that `DEVFW_CACHE_DIR` names, else the user's cache folder. It may be deleted at any time."""
    chosen = os.environ.get("DEVFW_CACHE_DIR", "").strip()
    return Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("devfw", appauthor=False)


def _setting(name: str, default: int) -> int:
    return _size(name, os.environ.get(name, "").strip(), default)


@functools.cache  # So that a wrong value is reported once.
def _size(name: str, setting: str, default: int) -> int:
    """The bytes in a setting such as "500MB" or "2GiB"."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", setting.lower()):
        number, prefix, binary = match.groups()
        return int(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
    if setting:
        _log.warning("%s is %r, not a size such as 500MB or 2GiB, so the default applies", name, setting)
    return default


def room_for_models() -> int:
    """Converted language models have a folder and a size of their own, or one would evict all else."""
    return _setting("DEVFW_MODEL_CACHE_SIZE", _setting("DEVFW_CACHE_SIZE", _DEFAULT_MODELS_SIZE))


def _path(namespace: str, key: str | bytes) -> Path:
    return directory() / namespace / hashlib.sha256(key.encode() if isinstance(key, str) else key).hexdigest()[:40]


def _checksum(path: Path, data: Iterable[bytes]) -> bytes:
    # The name takes part, so that an entry copied over another does not pass for it.
    digest = hashlib.sha256(path.name.encode())
    for piece in data:
        digest.update(piece)
    return digest.digest()


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path, ns=(time.time_ns(),) * 2)  # The file system's own clock ticks too rarely to order entries.


def read(namespace: str, key: str | bytes) -> bytes | None:
    """What `write` stored under `key`, or None if that is missing or damaged."""
    path = _path(namespace, key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, [data]):
        _log.info("the cache entry %s is damaged, and will be made again", path)
        return None
    mark_used(path)
    return data


def write(namespace: str, key: str | bytes, data: bytes) -> None:
    """Store `data`. Readers, in any process, see the old entry or the new one."""
    path = _path(namespace, key)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with drafting(path, mode=0o600) as file:
            file.write(_checksum(path, [data]) + data)
    except OSError as error:
        if directory() not in _unwritable:
            _unwritable.add(directory())
            _log.warning("cannot write the cache, so loading stays slow (%s). DEVFW_CACHE_DIR moves it.", error)
    mark_used(path)
    _make_room(_CHECKSUM_BYTES + len(data))


def _make_room(written: int) -> None:
    """A sweep leaves an eighth of the size free, and the next comes when this process has written that much."""
    folder, size = place = directory(), _setting("DEVFW_CACHE_SIZE", _DEFAULT_SIZE)
    _room[place] = _room.get(place, 0) - written
    if _room[place] < 0:
        _room[place] = size // 8
        with suppress(OSError):  # The folder may be deleted meanwhile.
            _sweep(folder, size - size // 8)


def _sweep(folder: Path, size: int) -> None:
    """Evict what could never fit, and then the least recently used. Other processes may be at it too."""
    found = sorted((stat.st_size <= size, stat.st_mtime_ns, stat.st_size, path) for path, stat in _entries(folder))
    excess = sum(length for _, _, length, _ in found) - size
    for _, _, length, path in found:
        if excess <= 0:
            break
        excess -= length
        with suppress(OSError):
            if _is_ours(path):
                path.unlink()


def _entries(folder: Path) -> Iterator[tuple[Path, os.stat_result]]:
    for path in folder.glob("*/" + "[0-9a-f]" * 40):
        with suppress(OSError):
            if S_ISREG((stat := path.lstat()).st_mode):
                yield path, stat


def _is_ours(path: Path) -> bool:
    """The folder may hold other things, even under names like ours. Only an entry begins with its own checksum."""
    with path.open("rb") as file:
        return file.read(_CHECKSUM_BYTES) == _checksum(path, iter(lambda: file.read(1 << 20), b""))
