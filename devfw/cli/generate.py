"""`devfw generate`."""

from __future__ import annotations

import contextlib
import sys
from typing import Annotated

import typer

from devfw.cli import language
from devfw.cli.arguments import DeviceName, Precision, Trusted, Weights
from devfw.support.wording import printable


def generate(
    model: language.ModelName,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="What to answer, or with --raw to continue.")],
    device: DeviceName = None,
    precision: Precision = None,
    weights: Weights = None,
    max_new_tokens: language.MaxNewTokens = 256,
    temperature: language.Temperature = None,
    top_k: language.TopK = None,
    top_p: language.TopP = None,
    seed: language.Seed = None,
    min_p: language.MinP = None,
    repetition_penalty: language.RepetitionPenalty = None,
    presence_penalty: language.PresencePenalty = None,
    frequency_penalty: language.FrequencyPenalty = None,
    stop: language.StopStrings = None,
    raw: Annotated[bool, typer.Option("--raw", help="Leave out the chat template.")] = False,
    trusted: Trusted = True,
) -> None:
    """Generate text with a causal language model."""
    from devfw.language.engine import Engine, context_for
    from devfw.language.sampling import Sampling
    from devfw.language.source import Source
    from devfw.language.text import Ending
    from devfw.runtime.placement import Request

    # Whatever is wrong with the options is reported before the wait for torch and for the model.
    penalties = repetition_penalty, presence_penalty, frequency_penalty
    sampling = Sampling(max_new_tokens, temperature, top_k, top_p, seed, min_p, *penalties)
    ending, placement = Ending.of(stop or None), Request(device, precision).place()
    source = Source(model, weights=weights, trusted=trusted)
    tokens = source.tokenizer.encode(prompt, raw=raw)
    with contextlib.closing(Engine(source, placement, context_for(source, tokens, sampling), 1)) as engine:
        rate = language.print_answer(engine, engine.answer(tokens, sampling, ending, as_text=True), [])
    print(printable(f"{rate} on {placement.site.target}."), file=sys.stderr)
