"""A stored language model on a device, with its cache. It knows tokens and slots, but not whose they are."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from devfw.errors import Unsupported
from devfw.ir.dtypes import FLOAT16, FLOAT32, Array, DType
from devfw.language import chunks, pages
from devfw.language.steps import CACHE, MOVES, STATE, Steps
from devfw.program import Dim, Method, Program
from devfw.runtime import overflow
from devfw.runtime.growing import GrowingModel
from devfw.runtime.method import ReadyMethod
from devfw.runtime.placement import Placement

# A prompt goes in chunks, which bounds memory. The last is padded, so that a backend without `resize` makes few plans.
CHUNK = 512
_PADDING_STEP = 32
IDLE = -1

_log = logging.getLogger(__name__)


def cache_type(placement: Placement) -> DType:
    return FLOAT16 if placement.precision == "fp16" else FLOAT32


class Decoder:
    """If the model overflows in fp16, it goes on with the placement `wider`. Without that, it has to be reset.

    `read` takes up to `chunk` tokens, and `decode` `most_rows`.
    """

    def __init__(self, steps: Steps, placement: Placement, wider: Placement | None = None) -> None:
        self.steps, self._wider = steps, wider
        self.most_rows = chunks.most_rows(steps, max(CHUNK, steps.slots))
        self._closing = threading.Lock()
        self._open(placement)

    def _open(self, placement: Placement) -> None:
        steps = self.steps
        program = Program({}, steps.program.weights, steps.first_state(cache_type(placement)))
        self.model = GrowingModel(program, placement)
        with pages.let_go(steps.program.weights.values()):
            if steps.states or self.chunk == 1:
                self.model.prepare(self._for_rows(1, greedy=True))
            else:
                prompts = ([np.zeros(length, np.int64)] * 2 for length in (_PADDING_STEP, CHUNK))
                self.model.prepare(self._for_a_prompt(), prompts)

    @functools.cached_property
    def _chunked(self) -> chunks.Chunked | None:
        try:
            return chunks.Chunked(self.steps)
        except Unsupported as error:
            _log.info("prompts go token by token: %s", error)
            return None

    @property
    def chunk(self) -> int:
        if self.steps.states:
            return chunks.ROWS if self.most_rows >= chunks.ROWS and self._chunked else 1
        return min(self.most_rows, CHUNK)

    def read(self, tokens: Sequence[int], start: int, *, greedy: bool) -> Any:
        """The logits after `tokens`, which go on the text in slot 0 from the position `start`.

        A lone token is decoded, with the plan that the next ones will need.
        """
        if len(tokens) == 1:
            return self.decode(tokens, [start], greedy=greedy)[0]
        padding = -len(tokens) % min(_PADDING_STEP, self.chunk)
        positions = [*[IDLE] * padding, *range(start, start + len(tokens))]
        return _run(self._for_a_prompt(), [*[tokens[0]] * padding, *tokens], positions)[0]

    def read_whole(self, text: Sequence[int]) -> Any:
        """The logits of a model that has no cache."""
        length = min(max(_PADDING_STEP, 1 << (len(text) - 1).bit_length()), self.steps.room)
        return _run(self._for_a_prompt(), [*text, *[text[-1]] * (length - len(text))], [len(text) - 1] * length)[0]

    def decode(self, tokens: Sequence[int], positions: Sequence[int], *, greedy: bool) -> Any:
        """The logits, or with `greedy` the tokens, after one more token for each of the first slots."""
        return _run(self._for_rows(len(tokens), greedy=greedy), tokens, positions)

    def _for_a_prompt(self) -> ReadyMethod:
        def make() -> Method:
            if self.steps.states and self._chunked:
                return self._chunked.method
            example = min(_PADDING_STEP, self.chunk if self.steps.is_cached else self.steps.room)
            return self.steps.answering(Dim("length", example, min=1), apart=False, greedy=False)

        return self.model.made("logits of a prompt", make)

    def _for_rows(self, rows: int, *, greedy: bool) -> ReadyMethod:
        name = f"{'tokens' if greedy else 'logits'} of {rows} texts"
        return self.model.made(name, lambda: self.steps.answering(rows, apart=True, greedy=greedy))

    def move(self, *moves: tuple[int, int, int]) -> None:
        """Each of one or two moves copies so many tokens from one slot to another. All read before any writes."""
        steps, moves = self.steps, tuple(move for move in moves if move[0])
        if steps.states and moves:
            self._move(STATE, np.array([slots for _, *slots in moves]))
        stride = MOVES[CACHE][1] // max(len(moves), 1)
        for first in (
            range(0, max((count + steps.blank for count, *_ in moves), default=0), stride) if steps.caches else ()
        ):
            entries = [
                np.arange(first, min(first + stride, count + steps.blank))[:, None] + np.array(slots) * steps.room
                for count, *slots in moves
            ]
            self._move(CACHE, np.concatenate(entries))

    def _move(self, kind: str, pairs: Array) -> None:
        for out, entries in zip((True, False), np.resize(pairs, (MOVES[kind][1], 2)).T, strict=True):
            make = functools.partial(self.steps.moving, kind, out=out)
            _run(self.model.made(f"{kind} {'out' if out else 'in'}", make), entries)

    def recover(self) -> bool:
        """After an overflow, start from an empty cache. Says whether the same tokens will do better now."""
        with self._closing:
            if self._wider is None:
                self.model.reset()  # A backend may multiply the cache's stale entries by zero.
                return False
            _log.warning("the model overflows in fp16, so it goes on with activations of float32, which is slower")
            self.model.close()  # First, since the device may not hold both.
            wider, self._wider = self._wider, None
            self._open(wider)
            return True

    def close(self) -> None:
        with self._closing:
            self._wider = None
            self.model.close()
            self.steps.program = Program({})  # It holds the weights, and so their file.


def _run(method: ReadyMethod, *inputs: Any) -> Any:
    return overflow.or_raise(method, *[np.array(each, np.int64) for each in inputs])
