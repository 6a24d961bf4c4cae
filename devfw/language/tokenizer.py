"""Between text and tokens, by the tokenizer in a .dfw file or by one of transformers."""

from __future__ import annotations

import abc
import importlib.util
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from devfw.errors import InputError, ProgramError, Unsupported
from devfw.language.stored import Chat
from devfw.support.wording import cause

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]
Messages: TypeAlias = Sequence[Mapping[str, Any]]

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's. A decoder drops it at the start of a text.
# Byte-level vocabularies spell a byte as its Latin-1 letter, or else as one of the letters that follow those.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _VISIBLE}
_BYTES |= {chr(256 + number): byte for number, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))}


class Tokenizer(abc.ABC):
    has_template: bool
    _start: int | None
    _unknown: int | None

    @abc.abstractmethod
    def _ids(self, text: str, *, add_special_tokens: bool) -> list[int]: ...

    @abc.abstractmethod
    def _rendered(self, messages: Messages) -> str: ...

    @abc.abstractmethod
    def text_of(self, tokens: list[int], *, skip_special_tokens: bool = True) -> str: ...

    @abc.abstractmethod
    def _spelling(self, token: int) -> str:
        """The token as the vocabulary has it."""

    def encode(self, prompt: Prompt, *, raw: bool) -> list[int]:
        """Text is a user's message if the model has a chat template, unless `raw`."""
        if isinstance(prompt, str) and self.has_template and not raw:
            prompt = [{"role": "user", "content": prompt}]
        try:
            text = prompt if isinstance(prompt, str) else self._rendered(list(prompt))
            tokens = self._ids(text, add_special_tokens=isinstance(prompt, str))
        except Exception as error:
            raise InputError(f"the prompt must be valid text, or messages for a chat model. {cause(error)}") from error
        return tokens or [token for token in [self._start] if token is not None]

    def bytes_of(self, token: int) -> bytes:
        """What a token adds to a text, which may be a part of a character."""
        text, spelling = self.text_of([token], skip_special_tokens=False), self._spelling(token)
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(byte[1])
        if "\N{REPLACEMENT CHARACTER}" in text and _BYTES.keys() >= set(spelling):
            return bytes(_BYTES[letter] for letter in spelling)
        return (spelling.replace(_SPACE, " ") if spelling.startswith(_SPACE) else text).encode()

    def special_ids(self, strings: Iterable[str]) -> set[int]:
        """The tokens that are spelled like one of `strings`, and that no text shows."""
        try:
            spelled = [self._ids(string, add_special_tokens=False) for string in strings]
        except (TypeError, ValueError) as error:
            raise InputError(f"stop takes valid text. {cause(error)}") from error
        singles = {ids[0] for ids in spelled if len(ids) == 1} - {self._unknown}
        return {token for token in singles if self.text_of([token]) != self.text_of([token], skip_special_tokens=False)}


class StoredTokenizer(Tokenizer):
    """It needs no transformers, and any thread may use it."""

    def __init__(self, serialized: bytes, chat: Chat) -> None:
        if not all(map(importlib.util.find_spec, ("jinja2", "tokenizers"))):
            raise Unsupported("text needs the packages tokenizers and jinja2: install devfw with its extra `chat`.")
        import tokenizers

        try:
            self._core = tokenizers.Tokenizer.from_buffer(serialized)
        except Exception as error:
            raise ProgramError(f"the model's tokenizer is damaged, or too new for this tokenizers. {error}") from error
        self._core.no_truncation()
        self._core.no_padding()
        self.serialized, self.chat = serialized, chat
        special = chat.special_tokens
        self.has_template = bool(chat.template)
        self._start, self._unknown = (
            self._core.token_to_id(special[name]) if name in special else None for name in ("bos_token", "unk_token")
        )

    def _ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Only the form for batches lets other threads run meanwhile.
        return list(self._core.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def _rendered(self, messages: Messages) -> str:
        from devfw.language.template import render

        if not self.chat.template:
            raise ValueError("the model has no chat template")
        return render(self.chat.template, messages, self.chat.special_tokens)

    def text_of(self, tokens: list[int], *, skip_special_tokens: bool = True) -> str:
        return str(self._core.decode(tokens, skip_special_tokens=skip_special_tokens))

    def _spelling(self, token: int) -> str:
        return self._core.id_to_token(token) or ""


class TransformersTokenizer(Tokenizer):
    def __init__(self, tokenizer: Any) -> None:
        self._own, self.has_template = tokenizer, bool(tokenizer.chat_template)
        self._start, self._unknown = tokenizer.bos_token_id, tokenizer.unk_token_id

    def _ids(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self._own(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])

    def _rendered(self, messages: Messages) -> str:
        return str(self._own.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))

    def text_of(self, tokens: list[int], *, skip_special_tokens: bool = True) -> str:
        options = {"skip_special_tokens": skip_special_tokens, "clean_up_tokenization_spaces": False}
        return str(self._own.decode(tokens, **options))

    def _spelling(self, token: int) -> str:
        return self._own.convert_ids_to_tokens(token) or ""


def storable(tokenizer: Any) -> Tokenizer:
    """A tokenizer of transformers as a file would hold it, if it can, so that a first start is like any other."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return TransformersTokenizer(tokenizer)
    template = tokenizer.chat_template
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    chat = Chat(template=template.get("default") if isinstance(template, dict) else template, special_tokens=special)
    return StoredTokenizer(tokenizer.backend_tokenizer.to_str().encode(), chat)
