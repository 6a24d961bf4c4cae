"""Many texts at once: which has which slot of the cache, and what the device does next."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from devfw.language.answer import Answer
from devfw.language.decoder import CHUNK, IDLE, Decoder
from devfw.runtime.overflow import Overflow

_BETWEEN_TOKENS = 256  # Of prompts, while other texts wait for their next token.


@dataclass(eq=False)
class _Slot:
    """`held` are the tokens whose keys it has, and the first `prompt` were a prompt. They outlast their `owner`."""

    held: list[int] = field(default_factory=list)
    prompt: int = 0
    owner: Answer | None = None
    is_decoding: bool = False
    last_use: int = 0


class Batch:
    """One thread at a time may call `step`. A part of another's prompt is shared in multiples of `block` tokens."""

    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self.block = decoder, 1
        self._slots = [_Slot() for _ in range(decoder.steps.slots)]
        self._clock = itertools.count(1)

    def step(self, answers: Sequence[Answer]) -> None:
        """Read a chunk's worth of prompts, and give one more token to those of `answers` that have been read.

        The first in line get the free slots. An answer that is left out may lose its slot, and is then read again.
        """
        if not self._decoder.steps.is_cached:
            for answer in answers:
                self._attempt(self._read_whole, [answer])
            return
        seated = {slot.owner: slot for slot in self._slots}
        decoding = [answer for answer in answers if answer in seated and seated[answer].is_decoding]
        if len(decoding) < len(answers):
            unread = [answer for answer in answers if answer not in decoding]
            self._read_prompts(unread, answers, seated, _BETWEEN_TOKENS if decoding else CHUNK)
            # A failure among the prompts has emptied the cache.
            decoding = [slot.owner for slot in self._slots if slot.is_decoding and slot.owner in decoding]
        if decoding:
            self._attempt(self._decode, decoding[: self._decoder.most_rows])

    def _attempt(self, work: Callable[[Sequence[Answer]], None], answers: Sequence[Answer]) -> bool:
        """After a failure nothing in the cache is certain, so every text is read again.

        That also finds the one at fault, as each is read alone.
        """
        try:
            work(answers)
            return True
        except BaseException as error:
            self._slots = [_Slot() for _ in self._slots]
            if not isinstance(error, Exception):
                raise
            is_overflow = isinstance(error, Overflow)
            if not (is_overflow and (self._decoder.recover() or len(answers) > 1)):
                for answer in answers:
                    answer.fail(error)
            return False

    def _read_whole(self, answers: Sequence[Answer]) -> None:
        (answer,) = answers
        answer.take(self._decoder.read_whole(answer.text))

    def _read_prompts(
        self, unread: list[Answer], wanted: Collection[Answer], seated: Collection[object], most: int
    ) -> None:
        """One prompt after another, so that the next finds in the cache what they have in common."""
        budget = most

        def read(answers: Sequence[Answer]) -> None:
            nonlocal budget
            slot = next((slot for slot in self._slots if slot.owner is answers[0]), None) or self._seat(
                answers[0], wanted
            )
            while slot and budget > 0 and not slot.is_decoding:
                budget -= self._read_chunk(slot, answers[0], most)

        for answer in sorted(unread, key=lambda answer: answer not in seated):
            if budget <= 0 or not self._attempt(read, [answer]):
                break

    def _seat(self, answer: Answer, wanted: Collection[Answer]) -> _Slot | None:
        """A slot that holds as much of the text as any does."""
        free = [slot for slot in self._slots if slot.owner not in wanted or (slot.owner and slot.owner.is_over)]
        if not free:
            return None
        shares = {slot: self._share(slot, answer.text) for slot in self._slots}
        best = max(shares, key=lambda slot: (shares[slot], slot in free))
        goes_on = best in free and shares[best] >= best.prompt
        slot = best if goes_on else min(free, key=lambda slot: slot.last_use)
        if shares[slot] < shares[best]:
            self._decoder.move((shares[best], self._slots.index(best), self._slots.index(slot)))
        slot.held, slot.prompt = answer.text[: shares[best]], answer.start
        slot.owner, slot.is_decoding = answer, False
        if answer.cached is None:
            answer.cached = shares[best]
        return slot

    def _share(self, slot: _Slot, text: Sequence[int]) -> int:
        """How many tokens of `text` need not be read, given `slot`. The last must be, for its logits."""
        pairs = zip(slot.held, text, strict=False)
        common = next((at for at, (a, b) in enumerate(pairs) if a != b), min(len(slot.held), len(text)))
        if self._decoder.steps.states:  # A recurrent state cannot be taken back.
            return common if common == len(slot.held) < len(text) else 0
        return min(common if common >= slot.prompt else common - common % self.block, len(text) - 1)

    def _read_chunk(self, slot: _Slot, answer: Answer, most: int) -> int:
        self._swap(0, self._slots.index(slot))
        start = len(slot.held)
        tokens = answer.text[start : start + min(self._decoder.chunk, most)]
        result = self._decoder.read(tokens, start, greedy=not answer.needs_logits)
        slot.held += tokens
        slot.last_use, slot.is_decoding = next(self._clock), len(slot.held) == len(answer.text)
        if slot.is_decoding:
            answer.take(result)
        return len(tokens)

    def _decode(self, answers: Sequence[Answer]) -> None:
        """The rows are a power of two, so that few plans serve. The texts are first moved into that many slots."""
        slots, rows = self._slots, min(1 << (len(answers) - 1).bit_length(), len(self._slots))
        for number in range(rows, len(slots)):
            if slots[number].owner in answers:
                others = (other for other in range(rows) if slots[other].owner not in answers)
                self._swap(number, min(others, key=lambda other: len(slots[other].held)))
        tokens, positions, busy = [answers[0].text[0]] * rows, [IDLE] * rows, []
        for row, slot in enumerate(slots[:rows]):
            if slot.owner is not None and slot.owner in answers:
                tokens[row], positions[row] = slot.owner.text[-1], len(slot.held)
                busy.append((row, slot, slot.owner))
        results = self._decoder.decode(tokens, positions, greedy=not any(answer.needs_logits for answer in answers))
        now = next(self._clock)
        for row, slot, answer in busy:
            slot.held.append(tokens[row])
            slot.last_use = now
            answer.take(results[row])

    def _swap(self, one: int, other: int) -> None:
        if one != other:
            slots = self._slots
            self._decoder.move((len(slots[one].held), one, other), (len(slots[other].held), other, one))
            slots[one], slots[other] = slots[other], slots[one]
