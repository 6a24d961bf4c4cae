"""From tokens to more tokens, on a model made of the Program that `export_steps` gives."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from devfw.language.sampling import Sampling
from devfw.runtime import Model, overflow

# A prompt goes in chunks, which bounds memory. The last is padded, so that a backend without `resize` makes few plans.
_CHUNK = 256
_PADDING_STEP = 32

_log = logging.getLogger(__name__)


class Decoder:
    """`wider` makes the model that takes over if this one overflows in fp16. Without it, an overflow is an error."""

    def __init__(
        self,
        model: Model,
        context: int,
        *,
        cached: bool,
        one_by_one: bool = False,
        wider: Callable[[], Model] | None = None,
    ) -> None:
        self.model, self.context, self._is_cached = model, context, cached
        self._wider = wider
        self._chunk = 1 if one_by_one else _CHUNK
        self._lock = threading.Lock()
        self._text: list[int] | None = None  # The text whose first `_filled` tokens are in the cache.
        self._filled = 0

    def continuation(self, prompt: Sequence[int], sampling: Sampling) -> Iterator[int]:
        """Tokens, until there are as many as `sampling` asks for, or the context is full."""
        text, random, is_greedy = list(prompt), np.random.default_rng(sampling.seed), sampling.is_greedy
        for _ in range(min(sampling.max_new_tokens, self.context - len(text))):
            text.append(
                int(self.step("greedy", text)) if is_greedy else sampling.draw(self.step("logits", text), random)
            )
            yield text[-1]

    def step(self, method: str, text: list[int]) -> Any:
        """What `method` gives after `text`. If that list has only grown since the last step, just the rest is read.

        Texts may take turns: one that finds another in the cache is read again from its start.
        """
        with self._lock:
            try:
                return self._read(method, text)
            except overflow.Overflow:
                if self._wider is None:
                    self.model.reset()  # A backend may multiply the cache's stale entries by zero.
                    raise
            _log.warning("the model overflows in fp16, so it goes on with activations of float32, which is slower")
            self.model.close()  # First, since the device may not hold both.
            self.model, self._wider = self._wider(), None
            return self._read(method, text)

    def _read(self, method: str, text: list[int]) -> Any:
        run = self.model.method(method)
        if not self._is_cached:
            length = max(_PADDING_STEP, 1 << (len(text) - 1).bit_length())
            return overflow.or_raise(run, *_inputs(text, 0, min(length, self.context)))
        start = self._filled if text is self._text and self._filled < len(text) else 0
        self._text = None
        for first in range(start, len(text), self._chunk):
            count = min(self._chunk, len(text) - first)
            length = count if count == 1 else count + -count % _PADDING_STEP
            result = overflow.or_raise(run, *_inputs(text, first, length))
        self._text, self._filled = text, len(text)
        return result

    def close(self) -> None:
        with self._lock:
            self._wider = None  # It holds the weights.
            self.model.close()


def _inputs(text: list[int], first: int, length: int) -> tuple[Any, Any]:
    """Padding repeats the last token at its own position, so it gives the same logits, and writes the same cache."""
    tokens = text[first : first + length]
    padding = length - len(tokens)
    positions = [*range(first, first + len(tokens)), *[len(text) - 1] * padding]
    return np.array(tokens + tokens[-1:] * padding, np.int64), np.array(positions, np.int64)
