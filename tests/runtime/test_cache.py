"""The cache on disk keeps to its size, and never turns a fault of its own into an error."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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


def stored(folder):
    return sum(path.stat().st_size for path in folder.glob("*/*"))


def test_the_least_recently_used_entries_go_and_the_size_is_never_passed(folder, monkeypatch):
    monkeypatch.setenv("DEVFW_CACHE_SIZE", "10kB")
    cache.write("one", "in use", bytes(900))
    for number in range(40):
        cache.write("two", str(number), bytes(900))
        assert cache.read("one", "in use") and stored(folder) <= 10_000
    kept = [number for number in range(40) if cache.read("two", str(number))]
    assert len(kept) >= 8 and kept == list(range(40 - len(kept), 40))


def test_an_entry_that_could_never_fit_evicts_no_other(monkeypatch):
    monkeypatch.setenv("DEVFW_CACHE_SIZE", "10000")
    cache.write("one", "small", b"first")
    cache.write("one", "huge", bytes(20_000))
    assert (cache.read("one", "small"), cache.read("one", "huge")) == (b"first", None)


def test_only_the_caches_own_files_are_evicted(folder, monkeypatch):
    cache.write("one", "key", b"first")
    (entry,) = (folder / "one").iterdir()
    others = [folder / name for name in ("notes.txt", "one/notes.txt", f"one/{'a' * 40}", f"blobs/{'b' * 40}/inner")]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(entry.read_bytes())
    monkeypatch.setenv("DEVFW_CACHE_SIZE", "0")
    cache.write("one", "other", b"second")
    assert {path for path in folder.rglob("*") if path.is_file()} == set(others)


def test_few_writes_list_the_folder(monkeypatch):
    listings, glob = [], Path.glob
    monkeypatch.setattr(Path, "glob", lambda *args: listings.append(args) or glob(*args))
    monkeypatch.setenv("DEVFW_CACHE_SIZE", "80kB")
    for number in range(200):
        cache.write("one", str(number), bytes(68))
    assert len(listings) == 2


def test_writers_that_evict_at_once_do_each_other_no_harm(folder, monkeypatch, caplog):
    def work(name):
        for number in range(40):
            cache.write(name, str(number), bytes([number]) * 500)
            assert cache.read(name, str(number)) in (None, bytes([number]) * 500)

    monkeypatch.setenv("DEVFW_CACHE_SIZE", "4kB")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, "abcd"))
    assert stored(folder) <= 4000 and not caplog.records


@pytest.mark.parametrize(("size", "fits"), [("1KiB", True), ("1 kb", False), ("0.002M", True), ("900B", False)])
def test_a_size_may_have_a_unit(monkeypatch, size, fits):
    monkeypatch.setenv("DEVFW_CACHE_SIZE", size)
    cache.write("one", "key", bytes(860))
    assert (cache.read("one", "key") is not None) == fits


def test_a_wrong_size_is_reported_once_and_evicts_nothing(monkeypatch, caplog):
    monkeypatch.setenv("DEVFW_CACHE_SIZE", "-1 lots")
    cache.write("one", "key", b"first")
    cache.write("one", "other", b"second")
    assert cache.read("one", "key") == b"first"
    assert len(caplog.records) == 1 and "DEVFW_CACHE_SIZE is '-1 lots'" in caplog.text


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
