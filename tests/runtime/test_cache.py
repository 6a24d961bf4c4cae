"""The cache on disk never turns a fault of its own into an error."""

import errno
import os

import pytest

from devfw import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVFW_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_entries_are_found_by_namespace_and_key():
    cache.write("one", "../a key", b"first")
    cache.write("one", b"\0", b"")
    assert [cache.read("one", "../a key"), cache.read("one", b"\0"), cache.read("two", b"\0")] == [b"first", b"", None]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_and_can_be_replaced(folder, damage):
    cache.write("one", "key", b"first")
    (path,) = (folder / "one").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.read("one", "key") is None
    cache.write("one", "key", b"second")
    assert cache.read("one", "key") == b"second"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_failed_write_keeps_the_old_entry_and_warns_once(folder, monkeypatch, caplog, code):
    def fail(*paths):
        raise OSError(code, os.strerror(code))

    cache.write("one", "key", b"first")
    monkeypatch.setattr(os, "replace", fail)
    cache.write("one", "key", b"second")
    cache.write("one", "other", b"third")
    assert cache.read("one", "key") == b"first"
    assert len(list((folder / "one").iterdir())) == 1
    assert len(caplog.records) == 1 and "DEVFW_CACHE_DIR" in caplog.text


_SCRIPT = """
import devfw
from tests.runtime.helpers import layer, layer_of, rows
assert abs(devfw.compile(layer(), device={device!r}, strict=True)(rows()) - layer_of(rows())).max() < 1e-5
"""


@pytest.mark.slow
def test_a_model_loads_whatever_state_the_cache_is_in(device, folder, python, monkeypatch):
    python(_SCRIPT.format(device=device))
    for path in folder.rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-8] + b"damaged!")
    python(_SCRIPT.format(device=device))
    blocked = folder.with_name("a file")
    blocked.touch()
    monkeypatch.setenv("DEVFW_CACHE_DIR", str(blocked))
    python(_SCRIPT.format(device=device))
