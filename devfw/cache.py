"""Compiled code kept on disk between runs. A damaged, full or read-only cache only costs time."""

import hashlib
import logging
import os
from pathlib import Path

import platformdirs

from devfw.support.atomic import drafting

_log = logging.getLogger(__name__)
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_unwritable: set[Path] = set()


def directory() -> Path:
    """The folder that `DEVFW_CACHE_DIR` names, else the user's cache folder. It may be deleted at any time."""
    chosen = os.environ.get("DEVFW_CACHE_DIR", "").strip()
    return Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("devfw", appauthor=False)


def _path(namespace: str, key: str | bytes) -> Path:
    return directory() / namespace / hashlib.sha256(key.encode() if isinstance(key, str) else key).hexdigest()[:40]


def _checksum(path: Path, data: bytes) -> bytes:
    # The name takes part, so that an entry copied over another does not pass for it.
    digest = hashlib.sha256(path.name.encode())
    digest.update(data)
    return digest.digest()


def read(namespace: str, key: str | bytes) -> bytes | None:
    """What `write` stored under `key`, or None if that is missing or damaged."""
    path = _path(namespace, key)
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    if checksum != _checksum(path, data):
        _log.info("the cache entry %s is damaged, and will be made again", path)
        return None
    return data


def write(namespace: str, key: str | bytes, data: bytes) -> None:
    """Store `data`. Readers, in any process, see the old entry or the new one."""
    path = _path(namespace, key)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with drafting(path, mode=0o600) as file:
            file.write(_checksum(path, data) + data)
    except OSError as error:
        if directory() not in _unwritable:
            _unwritable.add(directory())
            _log.warning("cannot write the cache, so loading stays slow (%s). DEVFW_CACHE_DIR moves it.", error)
