"""What Windows does to a command's arguments and output."""

import io
import os
import sys
import types

import pytest
import typer.core

from devfw import cli
from devfw.support import streams

TEXT = "caf\N{LATIN SMALL LETTER E WITH ACUTE} \N{CJK UNIFIED IDEOGRAPH-732B}"


@pytest.mark.parametrize(
    ("system", "chosen", "written"),
    [("win32", "", TEXT.encode()), ("win32", "cp1252", b"caf\xe9 \\u732b"), ("linux", "", b"caf\xe9 \\u732b")],
)
def test_a_pipe_gets_utf8_on_windows_unless_the_user_chose_otherwise(system, chosen, written, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252")
    monkeypatch.setattr(streams, "sys", types.SimpleNamespace(platform=system, stdout=pipe))
    monkeypatch.setenv("PYTHONIOENCODING", chosen)
    streams.prepare_output()
    print(TEXT, end="", file=pipe, flush=True)
    assert pipe.buffer.getvalue() == written


def test_the_conformance_suite_prints_a_name_that_the_encoding_lacks(python, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    finished = python(f"""
        import sys, devfw
        from devfw.testing.__main__ import main
        from tests.runtime.helpers import FourHooks

        class Named(FourHooks):
            @devfw.hookimpl
            def targets(self):
                return [devfw.Target("named:0", {{"name": {TEXT!a}}})]

        devfw.register_backend("named", Named)
        sys.argv[1:] = ["named", "-k", "cast-bool"]
        sys.exit(main())
    """)
    assert finished.stdout.startswith("named:0 (caf\\xe9 \\u732b): 1 passed")


@pytest.fixture
def received(tmp_path, monkeypatch):
    """`received(*arguments)` gives what a command gets on Windows, where typer stands in for the shell."""
    (tmp_path / "a.npy").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(typer.core, "os", types.SimpleNamespace(**{**vars(os), "name": "nt"}))
    monkeypatch.setattr(cli, "prepare_output", lambda: None)
    monkeypatch.setattr(cli, "app", typer.Typer())
    values = []

    @cli.app.command()
    def record(prompt: str = "", input: str = ""):
        values.append(prompt or input)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["devfw", *arguments])
        with pytest.raises(SystemExit, match="0"):
            cli.main()
        return values.pop()

    return run


@pytest.mark.parametrize("prompt", ["*", "~", "What is $PATH, or %PATH%?", "$$x^2$$"])
def test_a_prompt_arrives_as_it_was_typed(received, prompt):
    assert received("--prompt", prompt) == received(f"--prompt={prompt}") == prompt


def test_file_names_are_still_expanded(received):
    assert received("--input", "*.npy") == "a.npy"
