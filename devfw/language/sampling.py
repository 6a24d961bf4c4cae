"""Choosing a token from logits."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from devfw.errors import Error, InputError
from devfw.ir.dtypes import Array


def checked_count(name: str, value: object, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


def _check_number(name: str, value: object, wanted: str, fits: Callable[[Any], bool]) -> None:
    if value is not None and not (isinstance(value, numbers.Real) and fits(value)):
        raise InputError(f"{name} must be {wanted}, not {value!r}")


@dataclass(frozen=True)
class Sampling:
    """The settings of one generation. With no temperature it is greedy, unless a cut such as `top_k` is given."""

    max_new_tokens: int = 256
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None

    def __post_init__(self) -> None:
        checked_count("max_new_tokens", self.max_new_tokens, 0)
        for name in ("top_k", "seed"):
            if (value := getattr(self, name)) is not None:
                checked_count(name, value, 0)
        _check_number("temperature", self.temperature, "0 or more", lambda x: 0 <= x < math.inf)
        _check_number("top_p", self.top_p, "above 0 and at most 1", lambda x: 0 < x <= 1)
        _check_number("min_p", self.min_p, "from 0 to 1", lambda x: 0 <= x <= 1)
        _check_number("repetition_penalty", self.repetition_penalty, "above 0", lambda x: 0 < x < math.inf)
        for name in ("presence_penalty", "frequency_penalty"):
            _check_number(name, getattr(self, name), "a finite number", math.isfinite)
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError(f"logit_bias must be a dict from token ids to numbers, not {self.logit_bias!r}")
        for token, bias in (self.logit_bias or {}).items():
            checked_count("a token id in logit_bias", token, 0)
            _check_number(
                "a value in logit_bias", math.nan if bias is None else bias, "a number", lambda x: x < math.inf
            )

    @property
    def is_greedy(self) -> bool:
        return not (self.top_k or self.top_p or self.min_p) if self.temperature is None else self.temperature == 0

    @property
    def adjusts(self) -> bool:
        repeats = self.repetition_penalty not in (None, 1)
        return bool(repeats or self.presence_penalty or self.frequency_penalty or self.logit_bias)

    def choose(self, logits: Array, text: Sequence[int], start: int, random: np.random.Generator) -> int:
        """The token after `text`, whose answer begins at `start`."""
        if not np.isfinite(logits.max()):
            raise Error('the model gave logits that are not finite. If it overflows in fp16, use precision "fp32".')
        if self.adjusts:
            with np.errstate(over="ignore", invalid="ignore"):
                logits = self._adjusted(logits.astype(np.float64), text, start)
            if not np.isfinite(logits.max()):
                raise InputError("the penalties and logit_bias leave no token with a finite score")
        return int(logits.argmax()) if self.is_greedy else self.draw(logits, random)

    def _adjusted(self, logits: Array, text: Sequence[int], start: int) -> Array:
        """The repetition penalty is transformers', and counts the prompt. The others are OpenAI's, and do not."""
        if penalty := self.repetition_penalty:
            seen = np.array(text)
            logits[seen] = np.where(logits[seen] > 0, logits[seen] / penalty, logits[seen] * penalty)
        if self.presence_penalty or self.frequency_penalty:
            seen, counts = np.unique(np.array(text[start:], np.int64), return_counts=True)
            logits[seen] -= (self.presence_penalty or 0) + (self.frequency_penalty or 0) * counts
        if self.logit_bias:
            logits[list(self.logit_bias)] += list(self.logit_bias.values())
        return logits

    def draw(self, logits: Array, random: np.random.Generator) -> int:
        """Apply the temperature, then top-k, top-p and min-p, and pick one of the tokens that remain."""
        top, candidates = logits.max(), np.arange(len(logits))
        if self.top_k and self.top_k < len(logits):
            candidates = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[candidates] - top).astype(np.float64) / (self.temperature or 1.0))
        if self.top_p is not None and self.top_p < 1:
            kept = _nucleus(weights, self.top_p)
            candidates, weights = candidates[kept], weights[kept]
        if self.min_p:
            kept = weights >= self.min_p  # The likeliest weighs 1.
            candidates, weights = candidates[kept], weights[kept]
        running = np.cumsum(weights)
        return int(candidates[np.searchsorted(running[:-1], random.random() * running[-1], side="right")])


def _nucleus(weights: Array, share: float) -> Array:
    """The positions of the fewest weights that make up `share` of the total."""
    total = weights.sum()
    # All that lie below this weigh less than the rest may, so most of a vocabulary need not be sorted.
    likely = np.flatnonzero(weights >= (1 - share) * total / len(weights))
    ranked = likely[np.argsort(-weights[likely], kind="stable")]
    return ranked[: np.searchsorted(np.cumsum(weights[ranked]), share * total) + 1]


class Score(NamedTuple):
    """The log-probability of a chosen token, and the `top` tokens with theirs, the likeliest first.

    They are the model's own: no penalty, bias or temperature has a part in them.
    """

    token: int
    logprob: float
    top: dict[int, float]

    @staticmethod
    def of(token: int, logits: Array, count: int) -> Score:
        shifted = logits - logits.max()
        logprobs = shifted - math.log(np.exp(shifted).sum(dtype=np.float64))
        best = np.argpartition(logits, -count)[-count:] if 0 < count < len(logits) else np.arange(len(logits))[:count]
        ranked = sorted(best.tolist(), key=lambda each: (-logits[each], each))
        return Score(token, float(logprobs[token]), {each: float(logprobs[each]) for each in ranked})
