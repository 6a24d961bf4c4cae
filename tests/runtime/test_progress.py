"""Long work shows on a terminal, and nowhere else."""

import io
import logging
import sys
import threading

import pytest

import devfw
from devfw.support import progress
from tests.runtime.helpers import layer


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.drawn = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        if "bold" in text:
            self.drawn.set()
        return super().write(text)


@pytest.fixture
def terminal(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    return Terminal()


def test_long_work_is_shown_as_plain_text(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    with progress.task("a [bold]name\x1b[2J"), progress.task("nested"):
        assert terminal.drawn.wait(30)
    assert "a [bold]name\\x1b[2J" in terminal.getvalue()
    assert "nested" not in terminal.getvalue()


def test_short_work_shows_nothing(terminal, monkeypatch):
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 600)
    with progress.task("quick"):
        pass
    assert terminal.getvalue() == ""


def test_the_library_speaks_through_logging(capsys, caplog, monkeypatch):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    with caplog.at_level(logging.INFO, "devfw"):
        devfw.compile(layer(), device="reference")
    assert "prepared (float32[2, 3]) on reference:0" in caplog.text
    assert tuple(capsys.readouterr()) == ("", "")
