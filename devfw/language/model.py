"""A language model made ready on a device."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from devfw.backends.names import Device
from devfw.errors import FallbackWarning, InputError
from devfw.language.decoder import Decoder
from devfw.language.sampling import Sampling, checked_count
from devfw.language.source import Prompt, Source
from devfw.language.text import Ending, Stop, cut_at
from devfw.program.quantize import checked_weights, quantize
from devfw.runtime import Model
from devfw.runtime.placement import Request
from devfw.support.wording import suggestion

_USUAL_CONTEXT = 4096  # The cache takes its memory at once, and many models allow more than a GPU holds.
_CONTEXT_STEP = 512  # Few distinct sizes let one run reuse the kernels that another compiled.
_SAMPLING = [field.name for field in dataclasses.fields(Sampling)]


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
        **unknown: Any,
    ) -> None:
        _check_keywords(unknown, _LOADING)
        checked_weights(weights)
        placement = asked = Request(device, precision, strict, options).place()
        self._source = model if isinstance(model, Source) else Source(model, tokenizer)
        self.context = _checked_context(self._source, context)
        from devfw.language.export import export_steps, has_experts, takes_one_token, with_wide_cache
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
        # Where fp16 was devfw's choice and not the caller's, it is devfw that has to mend an overflow.
        wide = dataclasses.replace(asked, precision="fp32")
        wider = None if placement is asked else lambda: Model(with_wide_cache(program), wide)
        ready = Model(program, placement)
        self._decoder = Decoder(ready, self.context, cached=bool(program.state), one_by_one=one_by_one, wider=wider)

    @property
    def device(self) -> Device:
        return self._decoder.model.device

    def generate(self, prompt: Prompt, *, raw: bool = False, stop: Stop = None, **sampling: Any) -> str:
        """The answer to `prompt`, which is text or a list of chat messages. `raw` leaves out the chat template.

        The answer ends before any string or token id in `stop`, and at the model's end tokens unless `stop` has ids
        alone. `sampling` stands for `max_new_tokens`, `temperature`, `top_k`, `top_p` and `seed`.
        """
        return "".join(self.stream(prompt, raw=raw, stop=stop, **sampling))

    def stream(self, prompt: Prompt, *, raw: bool = False, stop: Stop = None, **sampling: Any) -> Iterator[str]:
        """`generate`, piece by piece."""
        _check_keywords(sampling, ["raw", "stop", *_SAMPLING])
        ending, ids = Ending.of(stop), self._source.encode(prompt, raw=raw)
        return cut_at(ending.strings, self._source.pieces(ids, self._tokens(ids, ending, Sampling(**sampling))))

    def tokens(self, prompt: Sequence[int], *, stop: Iterable[int] | None = None, **sampling: Any) -> Iterator[int]:
        """The ids that follow the ids `prompt`, up to one in `stop`. By default those are the model's end tokens."""
        _check_keywords(sampling, ["stop", *_SAMPLING])
        ending = Ending.of(stop)
        if ending.strings:
            raise InputError(f"tokens() stops at ids, not at {ending.strings[0]!r}. generate() and stream() take text.")
        return self._tokens([checked_count("a token id", token, 0) for token in prompt], ending, Sampling(**sampling))

    def _tokens(self, prompt: list[int], ending: Ending, sampling: Sampling) -> Iterator[int]:
        _check_length(len(prompt), self.context)
        stops = {*ending.ids, *(self._stops if ending.keeps_end_tokens else ())}
        if ending.strings:
            stops |= self._source.special_ids(ending.strings)
        return itertools.takewhile(lambda token: token not in stops, self._continued(prompt, sampling))

    def _continued(self, prompt: list[int], sampling: Sampling) -> Iterator[int]:
        yield from self._decoder.continuation(prompt, sampling)
        if len(prompt) + sampling.max_new_tokens > self.context:
            warnings.warn(f"the text ends early, because the context of {self.context} tokens is full", stacklevel=2)

    def close(self) -> None:
        """Free the device."""
        self._decoder.close()

    def __enter__(self) -> LanguageModel:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


_LOADING = inspect.getfullargspec(LanguageModel.__init__).kwonlyargs


def _check_keywords(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"there is no keyword {name!r}. {suggestion(name, known)}")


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


def generate(
    model: Any, prompt: Prompt, *, raw: bool = False, stop: Stop = None, tokenizer: Any = None, **settings: Any
) -> str:
    """Load a causal language model and answer one prompt.

    It takes the keywords of `LanguageModel` and of its `generate`. For many prompts, or to stream, use that class.
    """
    _check_keywords(settings, ["raw", "stop", *_SAMPLING, *_LOADING])
    ending = Ending.of(stop)
    sampling = {name: settings.pop(name) for name in _SAMPLING if name in settings}
    source = Source(model, tokenizer)
    settings.setdefault("context", context_for(source, source.encode(prompt, raw=raw), Sampling(**sampling)))
    with LanguageModel(source, **settings) as ready:
        return ready.generate(prompt, raw=raw, stop=ending, **sampling)
