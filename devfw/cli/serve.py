"""`devfw serve`."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated

import typer

from devfw.cli import language
from devfw.cli.arguments import DeviceName, Precision, Trusted, Weights
from devfw.errors import InputError, Unsupported
from devfw.support.wording import counted, printable


def serve(
    model: language.ModelName,
    host: Annotated[str, typer.Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="K", envvar="DEVFW_API_KEY", help="The key that clients must send.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="What clients call the model. By default, its own name.")] = None,
    slots: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Texts in the cache. By default as many as fit, up to 8.")
    ] = None,
    queue: Annotated[int, typer.Option(metavar="N", min=0, help="Requests that may wait for a slot.")] = 64,
    context: language.Context = None,
    device: DeviceName = None,
    precision: Precision = None,
    weights: Weights = None,
    trusted: Trusted = True,
) -> None:
    """Serve a language model over HTTP, as OpenAI's clients expect it."""
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise Unsupported("serving needs starlette and uvicorn: install devfw with its extra `serve`.")
    from devfw.language.engine import Engine
    from devfw.language.source import Source
    from devfw.runtime.placement import Request
    from devfw.serving import server
    from devfw.serving.app import Service

    if api_key is not None and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip() != ""):
        raise InputError("the API key must be printable ASCII, not empty, and with no space at its ends")
    placement = Request(device, precision).place()
    with server.listen(host, port) as listener:
        if api_key is None and not server.is_local(listener):
            warnings.warn(f"whoever can reach {host} may use the model. --api-key prevents that.", stacklevel=1)
        source = Source(model, weights=weights, trusted=trusted)
        _ = source.tokenizer  # Its lack is reported before the wait.
        with contextlib.closing(Engine(source, placement, context, slots)) as engine:
            service = Service(engine, [name] if name else _names(model), api_key, queue)
            cache = f"{counted(engine.slots, 'slot')} of {engine.context} tokens"
            shown = f"Serving {name or _names(model)[0]} at {server.url(listener)} on {placement.site.target}, {cache}."
            print(printable(shown), file=sys.stderr, flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                server.server_of(service).run([listener])


def _names(model: str) -> list[str]:
    """Clients are not shown a path of this machine, but may use it."""
    path = Path(os.path.abspath(os.path.expanduser(model)))
    return [path.stem if path.is_file() else path.name, path.name, model] if path.exists() else [model]
