"""Windows replaces no file that is open or mapped, and makes its own rules for temporary ones."""

import errno
import gc
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import devfw
from devfw import cache
from tests.files.test_dfw import sample
from tests.runtime.helpers import layer, rows


def access_denied():
    error = PermissionError(errno.EACCES, "Access is denied")
    error.winerror = 5
    return error


def large_layer():
    """Its file is large enough to be mapped."""
    return devfw.Program(layer().methods, {"w": np.ones((3, 400_000), np.float32)})


@pytest.fixture(autouse=True)
def _cache_here(tmp_path, monkeypatch):
    monkeypatch.setenv("DEVFW_CACHE_DIR", str(tmp_path))


@pytest.fixture
def in_use(monkeypatch):
    """`in_use(times)` has renaming fail so often, as Windows does while someone has the file open."""

    def refuse(times):
        errors, rename = [access_denied()] * times, os.replace

        def replace(draft, target):
            if errors:
                raise errors.pop()
            rename(draft, target)

        monkeypatch.setattr(os, "replace", replace)

    return refuse


def test_a_passing_reader_does_not_fail_a_write(in_use, tmp_path, caplog):
    in_use(2)
    cache.write("one", "key", b"first")
    assert cache.read("one", "key") == b"first" and not caplog.records
    in_use(2)
    sample().save(tmp_path / "model.dfw")
    assert devfw.Program.read(tmp_path / "model.dfw").methods == sample().methods


def test_a_file_that_stays_in_use_is_kept_and_the_error_says_why(in_use, tmp_path):
    (tmp_path / "model.dfw").write_bytes(b"old")
    in_use(100)
    with pytest.raises(devfw.Error, match="in use by a loaded model"):
        sample().save(tmp_path / "model.dfw")
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("model.dfw", b"old")]


def test_a_cache_folder_that_denies_access_is_tried_once(tmp_path, monkeypatch, caplog):
    """On Windows `tempfile` takes a denial for a clash of names, and tries the next."""
    attempts = []

    def deny(name, *details):
        attempts.append(name)
        assert len(attempts) == 1
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", deny)
        patch.setattr(tempfile, "_os", type("Windows", (), {**vars(os), "name": "nt"}))
        cache.write("one", "key", b"first")
    assert Path(attempts[0]).parent == tmp_path / "one" and "DEVFW_CACHE_DIR" in caplog.text


def test_a_closed_model_lets_its_file_be_replaced(device, tmp_path, monkeypatch):
    def replace_unless_mapped(draft, target, rename=os.replace):
        if str(target) in Path("/proc/self/maps").read_text():
            raise access_denied()
        rename(draft, target)

    if sys.platform == "linux":
        monkeypatch.setattr(os, "replace", replace_unless_mapped)
    large_layer().save(path := tmp_path / "model.dfw")
    gc.disable()  # It must not depend on a collection that happens to come.
    try:
        with devfw.load(path, device=device) as model:
            model(rows())
        layer().save(path)
    finally:
        gc.enable()
    assert devfw.Program.read(path).weights["w"].shape == layer().weights["w"].shape


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_closing_a_model_unmaps_its_file_at_once(tmp_path, device):
    large_layer().save(path := tmp_path / "model.dfw")
    gc.disable()
    try:
        with devfw.load(path, device=device) as model:
            model(rows())
            assert str(path) in Path("/proc/self/maps").read_text()
        assert str(path) not in Path("/proc/self/maps").read_text()
    finally:
        gc.enable()


@pytest.mark.skipif(sys.platform != "win32", reason="other systems allow it")
def test_a_mapped_file_is_refused_and_nothing_is_left(tmp_path):
    large_layer().save(path := tmp_path / "model.dfw")
    with pytest.raises(devfw.Error, match="in use by a loaded model"):
        devfw.Program.read(path).save(path)
    assert list(tmp_path.iterdir()) == [path]
