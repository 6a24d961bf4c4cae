"""A language model made ready on a device."""

from __future__ import annotations

import dataclasses
import itertools
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from devfw.backends.names import Device
from devfw.errors import FallbackWarning, InputError
from devfw.language.decoder import Decoder
from devfw.language.sampling import Sampling, checked_count
from devfw.language.source import Prompt, Source
from devfw.program.quantize import checked_weights, quantize
from devfw.runtime import Model
from devfw.runtime.placement import Request

_USUAL_CONTEXT = 4096  # The cache takes its memory at once, and many models allow more than a GPU holds.
_CONTEXT_STEP = 512  # Few distinct sizes let one run reuse the kernels that another compiled.


class LanguageModel:
    """A causal model from the Hugging Face hub, a folder or memory, ready for many prompts.

    `context` is the most tokens that a prompt and its answer may have together. The other keywords are those of
    `devfw.compile`.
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
    ) -> None:
        checked_weights(weights)
        placement = Request(device, precision, strict, options).place()
        self._source = model if isinstance(model, Source) else Source(model, tokenizer)
        self.context = _checked_context(self._source, context)
        from devfw.language.export import export_steps, has_experts, takes_one_token
        from devfw.language.traces import remembered_steps

        module = self._source.module()
        if placement.precision == "native" and module.dtype.itemsize == 2:
            placement = dataclasses.replace(placement, precision="fp16")
        # A model from memory may have been changed in ways that its config does not tell.
        steps_of = remembered_steps if self._source.is_stored else export_steps
        program = steps_of(module, self.context, half_cache=placement.precision == "fp16")
        if not program.state:
            problem = f"devfw has no cache for {type(module).__name__}, so each token reads the whole text again."
            warnings.warn(problem, FallbackWarning, stacklevel=2)
        ends = getattr(module.generation_config, "eos_token_id", None)
        self._stops = set(ends if isinstance(ends, list | tuple) else [ends])
        one_by_one = has_experts(module) or takes_one_token(program)
        del module  # So that the weights which are packed next can go.
        program = quantize(program, weights)
        ready = Model(program, placement)
        self._decoder = Decoder(ready, self.context, cached=bool(program.state), one_by_one=one_by_one)

    @property
    def device(self) -> Device:
        return self._decoder.model.device

    def generate(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> str:
        """The answer to `prompt`, which is text or a list of chat messages. `raw` leaves out the chat template.

        `sampling` stands for `max_new_tokens`, `temperature`, `top_k`, `top_p` and `seed`.
        """
        return "".join(self.stream(prompt, raw=raw, **sampling))

    def stream(self, prompt: Prompt, *, raw: bool = False, **sampling: Any) -> Iterator[str]:
        """`generate`, piece by piece."""
        tokens = self._source.encode(prompt, raw=raw)
        return self._source.pieces(tokens, self.tokens(tokens, **sampling))

    def tokens(self, prompt: Sequence[int], *, stop: Sequence[int] | None = None, **sampling: Any) -> Iterator[int]:
        """The ids that follow the ids `prompt`, up to one in `stop`. By default those are the model's end tokens."""
        ids = [checked_count("a token id", token, 0) for token in prompt]
        _check_length(len(ids), self.context)
        stops = self._stops if stop is None else set(stop)
        return itertools.takewhile(lambda token: token not in stops, self._continued(ids, Sampling(**sampling)))

    def _continued(self, prompt: list[int], sampling: Sampling) -> Iterator[int]:
        yield from self._decoder.continuation(prompt, sampling)
        if len(prompt) + sampling.max_new_tokens > self.context:
            warnings.warn(f"the text ends early, because the context of {self.context} tokens is full", stacklevel=2)

    def close(self) -> None:
        """Free the device."""
        self._decoder.model.close()

    def __enter__(self) -> LanguageModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _checked_context(source: Source, context: int | None) -> int:
    longest = source.longest_context
    if context is None:
        return min(_USUAL_CONTEXT, longest or _USUAL_CONTEXT)
    if checked_count("context", context, 2) > (longest or context):
        raise InputError(f"{source.name or 'the model'} has a context of at most {longest} tokens, not {context}")
    return int(context)


def _check_length(length: int, context: int) -> None:
    if length == 0:
        raise InputError("the prompt is empty, and the model needs at least one token to go on from")
    if length >= context:
        raise InputError(
            f"the prompt is too long: it has {length} tokens, and the context holds {context}, the answer included. "
            "Shorten the prompt."
        )


def context_for(source: Source, prompt: Sequence[int], sampling: Sampling) -> int:
    """A context that is enough for one prompt. One that is too long is refused here, before any weight is read."""
    wanted = len(prompt) + max(sampling.max_new_tokens, 1)
    wanted += -wanted % _CONTEXT_STEP
    context = min(wanted, source.longest_context or wanted)
    _check_length(len(prompt), context)
    return context


def generate(model: Any, prompt: Prompt, *, raw: bool = False, tokenizer: Any = None, **settings: Any) -> str:
    """Load a causal language model and answer one prompt.

    It takes the keywords of `LanguageModel` and of its `generate`. For many prompts, or to stream, use that class.
    """
    sampling = {
        field.name: settings.pop(field.name) for field in dataclasses.fields(Sampling) if field.name in settings
    }
    source = Source(model, tokenizer)
    settings.setdefault("context", context_for(source, source.encode(prompt, raw=raw), Sampling(**sampling)))
    with LanguageModel(source, **settings) as ready:
        return ready.generate(prompt, raw=raw, **sampling)
