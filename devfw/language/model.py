"""A language model as a Python program meets it."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from devfw.backends.names import Device
from devfw.errors import InputError
from devfw.language.answer import Answer
from devfw.language.engine import Engine, context_for
from devfw.language.sampling import Sampling, Score, checked_count
from devfw.language.source import Source
from devfw.language.text import Ending, Stop
from devfw.language.tokenizer import Prompt
from devfw.program.quantize import checked_weights
from devfw.runtime.placement import Request
from devfw.support.wording import suggestion

_SAMPLING = [field.name for field in dataclasses.fields(Sampling)]


@dataclasses.dataclass(frozen=True)
class Completion:
    """What `LanguageModel.complete` gives. `logprobs` has an entry for each of `tokens`, if it was asked for.

    `finish_reason` is "stop" or "length". Of the `prompt_tokens`, `cached_tokens` were found in the cache.
    """

    text: str
    tokens: list[int]
    logprobs: list[Score] | None
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int


class LanguageModel:
    """A causal model from the Hugging Face hub, a folder, a .dfw or GGUF file, or memory, ready for many prompts.

    `context` is the most tokens that a prompt and its answer may have together. The cache holds `slots` texts, and that
    many streams, in one thread or several, are decoded together. The other keywords are those of `devfw.load`.
    """

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        context: int | None = None,
        weights: str | None = None,
        device: Any = None,
        precision: str | None = None,
        strict: bool | None = None,
        options: Mapping[str, Any] | None = None,
        slots: int = 1,
        trusted: bool = True,
        **unknown: Any,
    ) -> None:
        _check_keywords(unknown, _LOADING)
        checked_weights(weights)
        placement = Request(device, precision, strict, options).place()
        source = model if isinstance(model, Source) else Source(model, tokenizer, weights, trusted=trusted)
        self._engine = Engine(source, placement, context, checked_count("slots", slots, 1))
        self.context = self._engine.context

    @property
    def device(self) -> Device:
        return self._engine.decoder.model.device

    def generate(self, prompt: Prompt, *, raw: bool = False, stop: Stop = None, **sampling: Any) -> str:
        """The answer to `prompt`, which is text or a list of chat messages. `raw` leaves out the chat template.

        The answer ends before any string or token id in `stop`, and at the model's end tokens unless `stop` has ids
        alone. `sampling` stands for `max_new_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `seed`,
        `repetition_penalty`, `presence_penalty`, `frequency_penalty` and `logit_bias`.
        """
        return "".join(self.stream(prompt, raw=raw, stop=stop, **sampling))

    def stream(self, prompt: Prompt, *, raw: bool = False, stop: Stop = None, **sampling: Any) -> Iterator[str]:
        """`generate`, piece by piece."""
        answer = self._answer(prompt, raw, stop, None, sampling)
        return (part.text for part in self._engine.parts(answer) if part.text)

    def complete(
        self, prompt: Prompt, *, raw: bool = False, stop: Stop = None, logprobs: int | None = None, **sampling: Any
    ) -> Completion:
        """`generate`, with the details. `logprobs` asks for each token's, and for so many of the likeliest too."""
        answer = self._answer(prompt, raw, stop, logprobs, sampling)
        parts = list(self._engine.parts(answer))
        scores = None if logprobs is None else [part.score for part in parts if part.score]
        text, tokens = "".join(part.text for part in parts), answer.text[answer.start :]
        return Completion(text, tokens, scores, answer.finish_reason, answer.start, answer.cached or 0)

    def _answer(self, prompt: Prompt, raw: bool, stop: Stop, logprobs: int | None, sampling: dict[str, Any]) -> Answer:
        _check_keywords(sampling, ["raw", "stop", *_SAMPLING])
        ending, ids = Ending.of(stop), self._engine.source.tokenizer.encode(prompt, raw=raw)
        return self._engine.answer(ids, Sampling(**sampling), ending, as_text=True, logprobs=logprobs)

    def tokens(self, prompt: Sequence[int], *, stop: Iterable[int] | None = None, **sampling: Any) -> Iterator[int]:
        """The ids that follow the ids `prompt`, up to one in `stop`. By default those are the model's end tokens."""
        _check_keywords(sampling, ["stop", *_SAMPLING])
        ending = Ending.of(stop)
        if ending.strings:
            raise InputError(f"tokens() stops at ids, not at {ending.strings[0]!r}. generate() and stream() take text.")
        ids = [checked_count("a token id", token, 0) for token in prompt]
        answer = self._engine.answer(ids, Sampling(**sampling), ending, as_text=False)
        return (part.token for part in self._engine.parts(answer) if part.token is not None)

    def close(self) -> None:
        """Free the device."""
        self._engine.close()

    def __enter__(self) -> LanguageModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_LOADING = inspect.getfullargspec(LanguageModel.__init__).kwonlyargs


def _check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"there is no keyword {name!r}. {suggestion(name, known)}")


def generate(
    model: Any, prompt: Prompt, *, raw: bool = False, stop: Stop = None, tokenizer: Any = None, **settings: Any
) -> str:
    """Load a causal language model and answer one prompt.

    It takes the keywords of `LanguageModel` and of its `generate`. For many prompts, or to stream, use that class.
    """
    _check_keywords(settings, ["raw", "stop", *_SAMPLING, *_LOADING])
    ending = Ending.of(stop)
    sampling = {name: settings.pop(name) for name in _SAMPLING if name in settings}
    source = Source(model, tokenizer, settings.get("weights"), trusted=settings.get("trusted", True))
    tokens = source.tokenizer.encode(prompt, raw=raw)
    settings.setdefault("context", context_for(source, tokens, Sampling(**sampling)))
    with LanguageModel(source, **settings) as ready:
        return ready.generate(prompt, raw=raw, stop=ending, **sampling)
