"""What the commands for language models share."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING, Annotated

import typer

from devfw.support.wording import counted, printable

if TYPE_CHECKING:
    from devfw.language.answer import Answer
    from devfw.language.engine import Engine

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A .dfw or GGUF file, a folder, or a name on the Hugging Face hub.")
]
Context = Annotated[
    int | None,
    typer.Option(metavar="N", help="The most tokens of a prompt and its answer. By default the model's, up to 4096."),
]
MaxNewTokens = Annotated[int, typer.Option(metavar="N", help="Stop after this many tokens.")]
Temperature = Annotated[
    float | None, typer.Option(metavar="T", help="0 is greedy. By default 0, or 1 with --top-k, --top-p or --min-p.")
]
TopK = Annotated[int | None, typer.Option(metavar="K", help="Sample from the K likeliest tokens.")]
TopP = Annotated[
    float | None, typer.Option(metavar="P", help="Sample from the fewest tokens whose chances add up to P.")
]
MinP = Annotated[
    float | None, typer.Option(metavar="P", help="Sample from those at least P times as likely as the best.")
]
RepetitionPenalty = Annotated[float | None, typer.Option(metavar="R", help="Above 1, avoids the text's own tokens.")]
PresencePenalty = Annotated[float | None, typer.Option(metavar="X", help="Lowers the logits of the answer's tokens.")]
FrequencyPenalty = Annotated[float | None, typer.Option(metavar="X", help="The same, once for each time they came.")]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
StopStrings = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="End the answer before this text. May be repeated.")
]


def print_answer(engine: Engine, answer: Answer, pieces: list[str]) -> str:
    """Print it as it comes, add it to `pieces`, and say how long it took."""
    start, arrivals = time.perf_counter(), []
    for part in engine.parts(answer):
        if part.token is not None:
            arrivals.append(time.perf_counter())
        pieces.append(part.text)
        print(_shown(part.text), end="", flush=True)
    print(flush=True)
    cached = f" ({answer.cached} cached)" if answer.cached else ""
    counts = f"{counted(answer.start, 'token')} in{cached}, {len(arrivals)} out"
    if not arrivals:
        return counts
    # The first token waits for the prompt, so the rate counts from there, where there is more than one.
    rate = (len(arrivals) - 1) / (arrivals[-1] - arrivals[0]) if len(arrivals) > 1 else 1 / (arrivals[0] - start)
    return f"{counts}: the first after {arrivals[0] - start:.2f} s, then {rate:.1f} tokens/s"


def _shown(piece: str) -> str:
    """A model's text must not steer a terminal. A pipe gets it as it is."""
    return "\t".join(map(printable, piece.split("\t"))) if sys.stdout.isatty() else piece
