"""A Hugging Face model's files: its tokenizer and config, which load at once, and its weights, which may wait."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from devfw.errors import InputError, ProgramError, Unsupported
from devfw.language.text import decoded
from devfw.support.wording import cause

Prompt: TypeAlias = str | Sequence[Mapping[str, Any]]

_LIMIT_NAMES = ("max_position_embeddings", "max_seq_len", "context_length")


class Source:
    """`model` is a name on the Hugging Face hub, a folder, or a loaded transformers model."""

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise Unsupported("generating text needs torch and transformers: install devfw with its extra `generate`.")
        import transformers

        self._loaded = model if isinstance(model, transformers.PreTrainedModel) else None
        if self._loaded is None and not isinstance(model, str | os.PathLike):
            raise InputError(f"give a model's name, its folder or a transformers model, not a {type(model).__name__}")
        self.is_stored = self._loaded is None
        self.name = os.path.expanduser(model) if self.is_stored else str(model.name_or_path)
        if self.is_stored:
            _check_folder(self.name)
        with self._reading("config"):
            self.config = getattr(self._loaded, "config", None) or transformers.AutoConfig.from_pretrained(
                self.name, trust_remote_code=False
            )
        if self.config.is_encoder_decoder or not _is_causal(self.config):
            raise Unsupported(f"{self.name or 'this'} is a {self.config.model_type} model, not a causal language model")
        self._tokenizer = tokenizer

    @contextlib.contextmanager
    def _reading(self, part: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            raise ProgramError(f"cannot read the {part} of the model {self.name!r}. {cause(error)}") from error

    @property
    def longest_context(self) -> int | None:
        config = self.config.get_text_config()
        limits = [getattr(config, name, None) for name in _LIMIT_NAMES]
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # Beyond this its frequencies change, and the cached keys are void.
            limits.insert(0, rope.get("original_max_position_embeddings"))
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)

    @property
    def tokenizer(self) -> Any:
        import transformers

        if self._tokenizer is None:
            with self._reading("tokenizer"):
                tokenizer = transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
            # Where its files are missing, transformers makes a tokenizer that has no words.
            if len(tokenizer) <= len(tokenizer.all_special_tokens):
                raise ProgramError(f"{self.name} has no tokenizer. Save one there with its save_pretrained().")
            self._tokenizer = tokenizer
        return self._tokenizer

    def module(self) -> Any:
        """The torch model, with its weights in the type that they are stored in."""
        import transformers

        if not self.is_stored:
            return self._loaded
        with self._reading("weights"):
            module, report = transformers.AutoModelForCausalLM.from_pretrained(
                self.name, dtype="auto", trust_remote_code=False, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):
            raise ProgramError(f"{self.name} lacks weights that a causal language model needs, such as {missing[0]}")
        return module

    def encode(self, prompt: Prompt, *, raw: bool) -> list[int]:
        """Text is a user's message if the model has a chat template, unless `raw`."""
        tokenizer = self.tokenizer
        is_chat = not isinstance(prompt, str) or (bool(tokenizer.chat_template) and not raw)
        try:
            text = prompt
            if is_chat:
                messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
                text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            tokens: list[int] = tokenizer(text, add_special_tokens=not is_chat, verbose=False)["input_ids"]
        except Exception as error:
            raise InputError(f"the prompt must be valid text, or messages for a chat model. {cause(error)}") from error
        return tokens or [token for token in [tokenizer.bos_token_id] if token is not None]

    def pieces(self, prompt: Sequence[int], tokens: Iterable[int]) -> Iterator[str]:
        """The text of `tokens` as they come, without the special ones."""

        def text_of(part: list[int]) -> str:
            return str(self.tokenizer.decode(part, skip_special_tokens=True, clean_up_tokenization_spaces=False))

        return decoded(text_of, prompt, tokens)

    def special_ids(self, strings: Iterable[str]) -> set[int]:
        """The tokens that are spelled like one of `strings`, and that no text shows."""
        tokenizer = self.tokenizer
        spelled = (tokenizer(string, add_special_tokens=False)["input_ids"] for string in strings)
        singles = {ids[0] for ids in spelled if len(ids) == 1} - {tokenizer.unk_token_id}
        return {
            token
            for token in singles
            if tokenizer.decode([token]) != tokenizer.decode([token], skip_special_tokens=True)
        }


def _check_folder(name: str) -> None:
    if os.path.isfile(name):
        raise InputError(
            f"{name} is a file. Give the folder that holds the model's config.json, or its name on the hub."
        )
    if os.path.isdir(name) and not os.path.exists(os.path.join(name, "config.json")):
        raise InputError(f"the folder {name} has no config.json, so it holds no Hugging Face model")
    if not os.path.isdir(name) and (os.path.isabs(name) or name.startswith(".") or not name):
        raise InputError(f"there is no folder {name!r}")


def _is_causal(config: Any) -> bool:
    """An encoder such as BERT has a causal class too, but is causal only if its config says so."""
    import transformers

    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder
