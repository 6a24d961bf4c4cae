"""One answer while it is made."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from devfw.language.sampling import Sampling, Score
from devfw.language.text import Cut, Pieces


class Part(NamedTuple):
    """A token, and the text that became certain with it. The text that was held back to the end has no token."""

    text: str
    token: int | None = None
    score: Score | None = None


class Answer:
    """`text` is the prompt and all that has been chosen. Whoever waits for the answer takes its parts from `ready`.

    It ends before a token of `ends`, when `cut` finds a stop string, or when the context is full. `is_over` is set
    after the last part is added, and by a reader who leaves. `cached` counts the prompt's tokens that were not read.
    """

    def __init__(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        *,
        context: int,
        ends: Collection[int],
        writing: tuple[Pieces, Cut] | None = None,
        logprobs: int | None = None,
    ) -> None:
        self.text, self.start, self.sampling = list(prompt), len(prompt), sampling
        self._ends, self._writing, self.logprobs = ends, writing, logprobs
        self._longest = min(len(prompt) + sampling.max_new_tokens, context)
        self._random = np.random.default_rng(sampling.seed)
        self.needs_logits = not sampling.is_greedy or sampling.adjusts or logprobs is not None
        self.ready: deque[Part] = deque()
        self.is_over = len(prompt) == self._longest
        self.finish_reason: Literal["stop", "length"] = "length"
        self.error: Exception | None = None
        self.cached: int | None = None

    @property
    def length(self) -> int:
        return len(self.text) - self.start

    def take(self, result: Any) -> None:
        """Go on with the logits after `text`, or the token that the device chose. An error ends only this answer."""
        try:
            token = self.sampling.choose(result, self.text, self.start, self._random) if result.ndim else int(result)
            if token in self._ends:
                self._finish(is_stopped=True)
            else:
                self._add(token, None if self.logprobs is None else Score.of(token, result, self.logprobs))
        except Exception as error:
            self.fail(error)

    def _add(self, token: int, score: Score | None) -> None:
        self.text.append(token)
        pieces, cut = self._writing or (None, None)
        self.ready.append(Part(cut.add(pieces.add(token)) if pieces and cut else "", token, score))
        if cut and cut.is_found:
            self.finish_reason, self.is_over = "stop", True
        elif len(self.text) == self._longest:
            self._finish(is_stopped=False)

    def _finish(self, *, is_stopped: bool) -> None:
        if self._writing:
            pieces, cut = self._writing
            self.ready.append(Part(cut.add(pieces.rest()) + cut.held))
            is_stopped |= cut.is_found
        self.finish_reason = "stop" if is_stopped else "length"
        self.is_over = True

    def fail(self, error: Exception) -> None:
        self.error = error
        self.is_over = True
