"""The `devfw` command. Each subcommand is a function in a module of its own."""

from __future__ import annotations

import functools
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

import devfw
from devfw.backends import registry
from devfw.cli import bench, chat, check, convert, devices, doctor, generate, inspect, profile, run, serve, tune
from devfw.support.streams import prepare_output
from devfw.support.wording import printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _say(kind: str, message: object) -> None:
    print(f"{kind}: {printable(message)}", file=sys.stderr)


def _register(name: str, command: Callable[..., None]) -> None:
    """Add a subcommand, whose errors and warnings each become one plain message."""

    @functools.wraps(command)
    def reporting(*args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *details, **more: _say("warning", message)
            try:
                command(*args, **kwargs)
            except BrokenPipeError:
                raise  # typer ends quietly when the reader of a pipe has left.
            except (devfw.Error, MemoryError, OSError) as error:
                logging.getLogger(__name__).debug("the command failed", exc_info=True)
                _say("error", str(error) or "out of memory")
                raise typer.Exit(1) from error

    app.command(name)(reporting)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"devfw {devfw.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    verbose: Annotated[int, typer.Option("--verbose", "-v", count=True, help="Log what happens. Twice for more.")] = 0,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run PyTorch, ExecuTorch, ONNX and GGUF models on any GPU, or on the CPU."""
    if verbose:
        logging.basicConfig(format="%(name)s: %(message)s")
        for name in ("devfw", *(f"devfw_{backend}" for backend in registry.names())):
            logging.getLogger(name).setLevel(logging.INFO if verbose == 1 else logging.DEBUG)


_register("run", run.run)
_register("generate", generate.generate)
_register("chat", chat.chat)
_register("serve", serve.serve)
_register("inspect", inspect.inspect)
_register("convert", convert.convert)
_register("check", check.check)
_register("profile", profile.profile)
_register("bench", bench.bench)
_register("tune", tune.tune)
_register("devices", devices.devices)
_register("doctor", doctor.doctor)


def main() -> None:
    prepare_output()
    # On Windows typer expands *, ~ and variables in every argument, quoted or not, which would rewrite a prompt.
    has_prompt = any(argument.partition("=")[0] == "--prompt" for argument in sys.argv)
    app(prog_name="devfw", windows_expand_args=not has_prompt)
