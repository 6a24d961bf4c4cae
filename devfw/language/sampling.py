"""Choosing a token from logits."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass

import numpy as np

from devfw.errors import Error, InputError
from devfw.ir.dtypes import Array


def checked_count(name: str, value: object, least: int) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")
    return int(value)


@dataclass(frozen=True)
class Sampling:
    """The settings of one generation. With no temperature it is greedy, unless `top_k` or `top_p` asks for sampling."""

    max_new_tokens: int = 256
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        checked_count("max_new_tokens", self.max_new_tokens, 0)
        for name in ("top_k", "seed"):
            if (value := getattr(self, name)) is not None:
                checked_count(name, value, 0)
        temperature, top_p = self.temperature, self.top_p
        if temperature is not None and not (isinstance(temperature, numbers.Real) and 0 <= temperature < math.inf):
            raise InputError(f"temperature must be 0 or more, not {temperature!r}")
        if top_p is not None and not (isinstance(top_p, numbers.Real) and 0 < top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")

    @property
    def is_greedy(self) -> bool:
        return not (self.top_k or self.top_p) if self.temperature is None else self.temperature == 0

    def draw(self, logits: Array, random: np.random.Generator) -> int:
        """Apply the temperature, then top-k, then top-p, and pick one of the tokens that remain."""
        top = logits.max()
        if not np.isfinite(top):
            raise Error('the model gave logits that are not finite. If it overflows in fp16, use precision "fp32".')
        candidates = np.arange(len(logits))
        if self.top_k and self.top_k < len(logits):
            candidates = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[candidates] - top).astype(np.float64) / (self.temperature or 1.0))
        if self.top_p is not None and self.top_p < 1:
            kept = _nucleus(weights, self.top_p)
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
