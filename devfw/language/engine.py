"""A language model made ready: what `LanguageModel`, the commands and the server have in common."""

from __future__ import annotations

import dataclasses
import math
import threading
import warnings
from collections.abc import Iterator, Sequence

from devfw.errors import FallbackWarning, InputError
from devfw.language.answer import Answer, Part
from devfw.language.batch import Batch
from devfw.language.decoder import Decoder, cache_type
from devfw.language.sampling import Sampling, checked_count
from devfw.language.source import Source
from devfw.language.steps import Steps
from devfw.language.text import Cut, Ending, Pieces
from devfw.program import Program
from devfw.runtime.placement import Placement

_USUAL_CONTEXT = 4096  # The cache takes its memory at once, and many models allow more than a GPU holds.
_CONTEXT_STEP = 512  # Few distinct sizes let one run reuse the kernels that another compiled.
_USUAL_SLOTS = 8
_USUAL_CACHE_BYTES = 4 << 30  # Where a device does not tell how much memory it has.
_AHEAD = 4  # A stream gets so many tokens before its reader asks, which keeps it in the batch while that is busy.


class TooLong(InputError):
    """A prompt leaves no room for an answer."""


class Engine:
    """With no number of `slots`, there are as many as memory allows, up to 8."""

    def __init__(self, source: Source, asked: Placement, context: int | None, slots: int | None) -> None:
        self.source, self.context = source, _checked_context(source, context)
        slots = None if slots is None else checked_count("slots", slots, 1)
        program, self.description = source.load()
        placement, wider = asked, None
        if asked.precision == "native" and self.description.is_half:
            # fp16 is devfw's choice and not the caller's, so it is devfw that has to mend an overflow.
            placement, wider = (dataclasses.replace(asked, precision=each) for each in ("fp16", "fp32"))
        self.slots = slots or _affordable_slots(program, self.context, placement)
        steps = Steps(program, self.context, self.slots)
        if not steps.is_cached:
            problem = (
                f"devfw has no cache for {self.description.architecture}, so each token reads the whole text again."
            )
            warnings.warn(problem, FallbackWarning, stacklevel=3)
        self.decoder = Decoder(steps, placement, wider)
        self.batch = Batch(self.decoder)
        self._streams: list[Answer] = []
        self._turn, self._is_stepping = threading.Condition(), False

    def answer(
        self, prompt: Sequence[int], sampling: Sampling, ending: Ending, *, as_text: bool, logprobs: int | None = None
    ) -> Answer:
        """All is checked here, so that a bad request never reaches a batch."""
        check_length(len(prompt), self.context)
        size = self.description.vocabulary
        for what, tokens in (("the prompt", prompt), ("logit_bias", sampling.logit_bias or ())):
            if wrong := [token for token in tokens if not 0 <= token < size]:
                raise InputError(f"the token {wrong[0]} in {what} is out of range: the model has {size}")
        ends = {*ending.ids, *(self.description.end_tokens if ending.keeps_end_tokens else ())}
        writing = None
        if as_text:
            tokenizer = self.source.tokenizer
            ends |= tokenizer.special_ids(ending.strings)
            writing = Pieces(tokenizer.text_of, prompt), Cut(ending.strings)
        logprobs = None if logprobs is None else checked_count("logprobs", logprobs, 0)
        return Answer(prompt, sampling, context=self.context, ends=ends, writing=writing, logprobs=logprobs)

    def parts(self, answer: Answer) -> Iterator[Part]:
        """Whoever waits for a part takes a step, for all the streams that are open. So no thread is needed."""
        with self._turn:
            self._streams.append(answer)
        try:
            while not answer.is_over or answer.ready:
                if answer.ready:
                    yield answer.ready.popleft()
                else:
                    self._advance(answer)
        finally:
            answer.is_over = True  # With no lock, since the collector may end a generator at any point.
        if answer.error:
            raise answer.error
        if answer.finish_reason == "length" and answer.length < answer.sampling.max_new_tokens:
            warnings.warn(f"the text ends early, because the context of {self.context} tokens is full", stacklevel=2)

    def _advance(self, answer: Answer) -> None:
        try:
            is_mine = False
            with self._turn:
                while self._is_stepping and not (answer.ready or answer.is_over):
                    self._turn.wait()
                if answer.ready or answer.is_over:
                    return
                self._is_stepping = is_mine = True
                self._streams = [each for each in self._streams if not each.is_over]
                wanted = [each for each in self._streams if len(each.ready) < _AHEAD]
            self.batch.step(wanted)
        finally:
            if is_mine:
                with self._turn:
                    self._is_stepping = False
                    self._turn.notify_all()

    def close(self) -> None:
        self.decoder.close()


def _affordable_slots(program: Program, context: int, placement: Placement) -> int:
    """The cache may take half of what the weights leave."""
    pieces = Steps(program, context, 1).pieces(cache_type(placement)).values()
    each = sum(math.prod(shape) * dtype.itemsize for shape, dtype in pieces)
    memory, weights = placement.site.target.attrs.get("memory_size"), sum(x.nbytes for x in program.weights.values())
    allowed = (memory - weights) // 2 if isinstance(memory, int) else _USUAL_CACHE_BYTES
    return int(max(1, min(_USUAL_SLOTS, allowed // max(each, 1))))


def _checked_context(source: Source, context: int | None) -> int:
    longest = source.longest_context
    if context is None:
        return min(_USUAL_CONTEXT, longest or _USUAL_CONTEXT)
    if checked_count("context", context, 2) > (longest or context):
        raise InputError(f"{source.name or 'the model'} has a context of at most {longest} tokens, not {context}")
    return int(context)


def check_length(length: int, context: int) -> None:
    if length == 0:
        raise InputError("the prompt is empty, and the model needs at least one token to go on from")
    if length >= context:
        raise TooLong(
            f"the prompt is too long: it has {length} tokens, and the context holds {context}, the answer included. "
            "Shorten the prompt."
        )


def context_for(source: Source, prompt: Sequence[int], sampling: Sampling) -> int:
    """A context that is enough for one prompt. One that is too long is refused here, before any weight is read."""
    wanted = len(prompt) + max(sampling.max_new_tokens, 1)
    wanted += -wanted % _CONTEXT_STEP
    context = min(wanted, source.longest_context or wanted)
    check_length(len(prompt), context)
    return context
