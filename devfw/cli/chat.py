"""`devfw chat`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from devfw.cli import language
from devfw.cli.arguments import DeviceName, Precision, Trusted, Weights
from devfw.errors import InputError
from devfw.support.wording import printable

_HELP = "/clear starts anew, Ctrl-C cuts an answer short, and /exit or Ctrl-D ends."


def chat(
    model: language.ModelName,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system message.")] = None,
    device: DeviceName = None,
    precision: Precision = None,
    weights: Weights = None,
    context: language.Context = None,
    max_new_tokens: language.MaxNewTokens = 1024,
    temperature: language.Temperature = None,
    top_k: language.TopK = None,
    top_p: language.TopP = None,
    seed: language.Seed = None,
    min_p: language.MinP = None,
    repetition_penalty: language.RepetitionPenalty = None,
    presence_penalty: language.PresencePenalty = None,
    frequency_penalty: language.FrequencyPenalty = None,
    stop: language.StopStrings = None,
    trusted: Trusted = True,
) -> None:
    """Talk with a language model. Each line of the input is a message."""
    from devfw.language.engine import Engine
    from devfw.language.sampling import Sampling
    from devfw.language.source import Source
    from devfw.language.text import Ending
    from devfw.runtime.placement import Request

    penalties = repetition_penalty, presence_penalty, frequency_penalty
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, seed, min_p, *penalties)
    ending, placement = Ending.of(stop or None), Request(device, precision).place()
    source = Source(model, weights=weights, trusted=trusted)
    if not source.tokenizer.has_template:
        raise InputError(f"{source.name} has no chat template. `devfw generate` continues a text with it.")
    opening, turns = [{"role": "system", "content": system}] if system else [], list[dict[str, str]]()
    with contextlib.closing(Engine(source, placement, context, 1)) as engine:
        _note(f"On {placement.site.target}. {_HELP}")
        room = engine.context - min(max(max_new_tokens, 1), -(-engine.context // 4))
        for line in _lines():
            if line == "/clear":
                turns = []
                continue
            asked, pieces = [*turns, {"role": "user", "content": line}], list[str]()
            try:
                while len(tokens := source.tokenizer.encode(opening + asked, raw=False)) > room and len(asked) > 1:
                    del asked[:2]
                answer = engine.answer(tokens, sampling, ending, as_text=True)
                if len(asked) <= len(turns):
                    _note("The context is full, so the oldest turns are forgotten.")
                _note(f"({language.print_answer(engine, answer, pieces)})")
            except InputError as error:
                _note(f"error: {error}")
                continue
            except KeyboardInterrupt:
                print(flush=True)
            turns = [*asked, {"role": "assistant", "content": "".join(pieces)}]


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (gives `input` its editing and history)
    with contextlib.suppress(EOFError):
        while (line := input("> " if is_terminal else "").strip()) != "/exit":
            if line:
                yield line
