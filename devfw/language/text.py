"""From tokens to text as they come, and where that text ends."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from devfw.errors import InputError

Stop: TypeAlias = "str | int | Iterable[str | int] | Ending | None"

_BROKEN = "\N{REPLACEMENT CHARACTER}"
_LOOK_BACK = 4  # Tokens. A token's text may depend on those before it, for its leading space above all.
_LONGEST_CHARACTER = 4  # Bytes, and so tokens.


@dataclass(frozen=True)
class Ending:
    """What `stop=` asks for. Ids alone take the place of the model's end tokens."""

    strings: tuple[str, ...] = ()
    ids: frozenset[int] = frozenset()
    keeps_end_tokens: bool = True

    @staticmethod
    def of(stop: Stop) -> Ending:
        if isinstance(stop, Ending | None):
            return stop or Ending()
        given = stop.tolist() if hasattr(stop, "tolist") else stop
        items = list(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
        for item in items:
            # None is the id of a token that the tokenizer lacks, and ends nothing.
            if not isinstance(item, str | numbers.Integral | None) or item == "":
                raise InputError(f"stop takes token ids and strings that are not empty, not {item!r}")
        strings = tuple(item for item in items if isinstance(item, str))
        ids = frozenset(int(item) for item in items if isinstance(item, numbers.Integral))
        return Ending(strings, ids, keeps_end_tokens=bool(strings))


def decoded(text_of: Callable[[list[int]], str], prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
    """The text of `tokens`, piece by piece. A character that spans several of them waits for its last.

    One stray byte makes a byte-fallback tokenizer replace all the bytes around it, so what is decoded always starts
    where a character does. `tokenizers.decoders.DecodeStream` raises on such a byte, which a model is free to choose,
    cannot be flushed, and takes only one of transformers' kinds of tokenizer.
    """
    tails = (list(prompt[-count:]) for count in range(_LOOK_BACK, _LOOK_BACK + _LONGEST_CHARACTER))
    before = min(tails, key=lambda tail: text_of(tail).count(_BROKEN))
    waiting: list[int] = []

    def added() -> str:
        known, whole = text_of(before), text_of(before + waiting)
        return whole[len(known) :] if whole.startswith(known) else text_of(waiting)

    for token in tokens:
        waiting.append(token)
        if (piece := added()) and not piece.endswith(_BROKEN):
            yield piece
            before, waiting = waiting, []
    if piece := added():
        yield piece


def cut_at(stops: Collection[str], pieces: Iterable[str]) -> Iterator[str]:
    """The text before the first of `stops`. What may be the start of one is held back until that is known."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(stop) for stop in stops if stop in held]:
            held = held[: min(found)]
            break
        safe = next((at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in stops)), len(held))
        if safe:
            yield held[:safe]
            held = held[safe:]
    if held:
        yield held
