"""Answers in OpenAI's forms, whole or as chunks."""

from __future__ import annotations

import abc
import itertools
import secrets
import time
from collections.abc import Sequence
from typing import Any, TypeAlias

from devfw.language.answer import Answer, Part
from devfw.language.tokenizer import Tokenizer

Json: TypeAlias = dict[str, Any]
_IMPOSSIBLE = -9999.0  # JSON has no infinity.


class Reply(abc.ABC):
    """`opening` goes before the answer's text."""

    _PREFIX: str
    _WHOLE: str
    _CHUNK: str

    def __init__(self, answer: Answer, model: str, tokenizer: Tokenizer, opening: str = "") -> None:
        self.answer, self._tokenizer, self._opening = answer, tokenizer, opening
        self._head = {"id": f"{self._PREFIX}-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}

    def whole(self, parts: Sequence[Part]) -> Json:
        choice = self._choice(parts, self.answer.finish_reason, is_whole=True)
        return {**self._head, "object": self._WHOLE, "choices": [choice], "usage": self._usage()}

    def chunk(self, parts: Sequence[Part], finish_reason: str | None = None) -> Json:
        return {**self._head, "object": self._CHUNK, "choices": [self._choice(parts, finish_reason, is_whole=False)]}

    def usage_chunk(self) -> Json:
        return {**self._head, "object": self._CHUNK, "choices": [], "usage": self._usage()}

    def _usage(self) -> Json:
        answer = self.answer
        counts = {"prompt_tokens": answer.start, "completion_tokens": answer.length, "total_tokens": len(answer.text)}
        return {**counts, "prompt_tokens_details": {"cached_tokens": answer.cached or 0}}

    def _choice(self, parts: Sequence[Part], finish_reason: str | None, *, is_whole: bool) -> Json:
        text, self._opening = self._opening + "".join(part.text for part in parts), ""
        logprobs = None if self.answer.logprobs is None else self._logprobs(parts)
        return {"index": 0, **self._content(text, is_whole), "logprobs": logprobs, "finish_reason": finish_reason}

    def _shown(self, token: int) -> str:
        """Part of a character is spelled out, so that no two tokens look alike."""
        return self._tokenizer.bytes_of(token).decode(errors="backslashreplace")

    @abc.abstractmethod
    def _content(self, text: str, is_whole: bool) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, parts: Sequence[Part]) -> Json: ...


class ChatReply(Reply):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _has_begun = False

    def _content(self, text: str, is_whole: bool) -> Json:
        message = {"content": text} if self._has_begun else {"role": "assistant", "content": text}
        self._has_begun = True
        return {"message" if is_whole else "delta": message}

    def _logprobs(self, parts: Sequence[Part]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            spelled = {"token": self._shown(token), "bytes": list(self._tokenizer.bytes_of(token))}
            return {**spelled, "logprob": max(logprob, _IMPOSSIBLE)}

        content = [
            {**entry(score.token, score.logprob), "top_logprobs": list(itertools.starmap(entry, score.top.items()))}
            for part in parts
            if (score := part.score)
        ]
        return {"content": content}


class TextReply(Reply):
    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"
    _offset = 0

    def _content(self, text: str, is_whole: bool) -> Json:
        return {"text": text}

    def _logprobs(self, parts: Sequence[Part]) -> Json:
        scores = [part.score for part in parts if part.score]
        lengths = (len(self._tokenizer.bytes_of(score.token).decode(errors="replace")) for score in scores)
        *offsets, self._offset = itertools.accumulate(lengths, initial=self._offset)
        tops = ({**score.top, score.token: score.logprob} for score in scores)
        return {
            "tokens": [self._shown(score.token) for score in scores],
            "token_logprobs": [max(score.logprob, _IMPOSSIBLE) for score in scores],
            "top_logprobs": [{self._shown(token): max(x, _IMPOSSIBLE) for token, x in top.items()} for top in tops],
            "text_offset": offsets,
        }
