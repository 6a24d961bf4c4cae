"""From tokens to text as they come, and where that text ends."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Collection, Iterable, Sequence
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


class Pieces:
    """The text of the tokens that follow `prompt`, piece by piece. A character that spans several waits for its last.

    One stray byte makes a byte-fallback tokenizer replace all the bytes around it, so what is decoded always starts
    where a character does. `tokenizers.decoders.DecodeStream` raises on such a byte, which a model is free to choose,
    cannot be flushed, and takes only one of transformers' kinds of tokenizer.
    """

    def __init__(self, text_of: Callable[[list[int]], str], prompt: Sequence[int]) -> None:
        tails = (list(prompt[-count:]) for count in range(_LOOK_BACK, _LOOK_BACK + _LONGEST_CHARACTER))
        self._text_of, self._before = text_of, min(tails, key=lambda tail: text_of(tail).count(_BROKEN))
        self._waiting: list[int] = []

    def add(self, token: int) -> str:
        self._waiting.append(token)
        if not (piece := self.rest()) or piece.endswith(_BROKEN):
            return ""
        self._before, self._waiting = self._waiting, []
        return piece

    def rest(self) -> str:
        """The text of the tokens that still wait."""
        known, whole = self._text_of(self._before), self._text_of(self._before + self._waiting)
        return whole[len(known) :] if whole.startswith(known) else self._text_of(self._waiting)


class Cut:
    """Passes on the text before the first of `stops`. What may be the start of one is `held` until that is known."""

    def __init__(self, stops: Collection[str]) -> None:
        self._stops, self.held, self.is_found = stops, "", False

    def add(self, piece: str) -> str:
        text, stops = self.held + piece, self._stops
        if found := [text.index(stop) for stop in stops if stop in text]:
            self.held, self.is_found = "", True
            return text[: min(found)]
        safe = next((at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops)), len(text))
        self.held = text[safe:]
        return text[:safe]
