"""`devfw generate`."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from typing import Annotated

import typer

from devfw.cli.arguments import DeviceName, Precision, Weights
from devfw.support.wording import counted, printable


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")],
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What to answer, or with --raw to continue.")],
    device: DeviceName = None,
    precision: Precision = None,
    weights: Weights = None,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", help="Stop after this many tokens.")] = 256,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="0 is greedy. By default 0, or 1 with --top-k or --top-p.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Sample from the K likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Sample from the fewest tokens whose chances add up to P.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End the answer before this text. May be repeated.")
    ] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Leave out the chat template.")] = False,
) -> None:
    """Generate text with a Hugging Face causal language model."""
    from devfw.language.model import LanguageModel, context_for
    from devfw.language.sampling import Sampling
    from devfw.language.source import Source
    from devfw.language.text import Ending, cut_at
    from devfw.program.quantize import checked_weights
    from devfw.runtime.placement import Request

    # Whatever is wrong with the options is reported before the wait for torch and for the model.
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, seed)
    ending = Ending.of(stop or None)
    checked_weights(weights)
    target = Request(device, precision).place().site.target
    source = Source(model)
    tokens = source.encode(prompt, raw=raw)
    context = context_for(source, tokens, sampling)
    with LanguageModel(source, context=context, weights=weights, device=target, precision=precision) as ready:
        times = [time.perf_counter()]
        answer = _timed(ready._tokens(tokens, ending, sampling), times)
        for piece in cut_at(ending.strings, source.pieces(tokens, answer)):
            print(_shown(piece), end="", flush=True)
        print(flush=True)
    print(printable(f"{_rate(len(tokens), times)} on {target}."), file=sys.stderr)


def _timed(tokens: Iterable[int], times: list[float]) -> Iterator[int]:
    for token in tokens:
        times.append(time.perf_counter())
        yield token


def _shown(piece: str) -> str:
    """A model's text must not steer a terminal. A pipe gets it as it is."""
    return "\t".join(map(printable, piece.split("\t"))) if sys.stdout.isatty() else piece


def _rate(prompt_length: int, times: list[float]) -> str:
    """The first token waits for the prompt, so the rate counts from there, where there is more than one."""
    start, *arrivals = times
    counts = f"{counted(prompt_length, 'token')} in, {len(arrivals)} out"
    if not arrivals:
        return counts
    rate = (len(arrivals) - 1) / (arrivals[-1] - arrivals[0]) if len(arrivals) > 1 else 1 / (arrivals[0] - start)
    return f"{counts}: the first after {arrivals[0] - start:.2f} s, then {rate:.1f} tokens/s"
