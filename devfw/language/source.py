"""A language model before it is on a device. Its tokenizer and its limits load at once, and its weights may wait."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from devfw.errors import Error, InputError, ProgramError, Unsupported
from devfw.language import shelf, stored
from devfw.language.tokenizer import StoredTokenizer, Tokenizer, TransformersTokenizer, storable
from devfw.program import Program
from devfw.program.quantize import checked_weights, quantize

if TYPE_CHECKING:
    from devfw.language.conversion import Conversion
    from devfw.language.origins import Origin


class Source:
    """`model` is a .dfw file, a GGUF file, a folder, a name on the Hugging Face hub, or a loaded transformers model.

    Only a model that has to be converted needs torch and transformers. `tokenizer` takes the place of the model's own.
    """

    def __init__(self, model: Any, tokenizer: Any = None, weights: str | None = None, *, trusted: bool = True) -> None:
        self._weights, self._given_tokenizer = checked_weights(weights), tokenizer
        is_named = isinstance(model, str | os.PathLike)
        self.name = os.path.expanduser(model) if is_named else str(getattr(model, "name_or_path", ""))
        self._model = self.name if is_named else model
        self._is_file = is_named and _is_converted(self.name)
        self._entry = shelf.Entry(self.name, weights) if is_named and not self._is_file else None
        self._program = self._entry.read() if self._entry else None
        if self._is_file:
            self._program = Program.read(self.name, trusted=trusted)
        self._description = stored.description_of(self._program, self.name) if self._program else None
        self._stored_tokenizer = self._program.weights.get(stored.TOKENIZER) if self._program else None
        if self._description:
            self.longest_context = self._description.longest_context
        else:
            origin = self._origin
            from devfw.language.origins import longest_context

            self.longest_context = longest_context(origin)

    @functools.cached_property
    def _origin(self) -> Origin:
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise Unsupported(
                "a model that is no .dfw file needs torch and transformers: install devfw with its extra `generate`."
            )
        if isinstance(self._model, str) and is_gguf(self._model):
            if not importlib.util.find_spec("gguf"):
                raise Unsupported("a GGUF file needs the package gguf: install devfw with its extra `generate`.")
            from devfw.language.gguf import Gguf

            return Gguf(self._model)
        from devfw.language.origins import origin_of

        return origin_of(self._model)

    @functools.cached_property
    def _own_tokenizer(self) -> Tokenizer:
        if self._stored_tokenizer is not None and self._description:
            return StoredTokenizer(self._stored_tokenizer.tobytes(), self._description.chat)
        if self._is_file or not self.name:
            raise ProgramError(f"{self.name or 'the model'} has no tokenizer. Give tokenizer=, or work with token ids.")
        return storable(self._origin.tokenizer())

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self._own_tokenizer if self._given_tokenizer is None else TransformersTokenizer(self._given_tokenizer)

    def conversion(self, on_no_tokenizer: Callable[[Error], None] = lambda _: None) -> Conversion:
        """Token ids need no tokenizer, so its lack is no error before someone wants text."""
        origin, tokenizer = self._origin, None
        from devfw.language.conversion import Conversion

        try:
            tokenizer = self._own_tokenizer if isinstance(self._model, str) else None
        except (ProgramError, Unsupported) as error:
            on_no_tokenizer(error)
        if isinstance(tokenizer, TransformersTokenizer):
            on_no_tokenizer(Unsupported("the model's own is not built on the package tokenizers"))
        return Conversion(origin, tokenizer if isinstance(tokenizer, StoredTokenizer) else None, self._weights)

    def load(self) -> tuple[Program, stored.Description]:
        """Call it once: the source lets go of the weights, so that they can go with the model."""
        if self._program is None:
            conversion = self.conversion()
            program = (self._entry.write(conversion.write) if self._entry else None) or conversion.in_memory()
        else:
            program = quantize(self._program, self._weights) if self._is_file else self._program
        self._model, self._program = self.name, None
        self._stored_tokenizer = None if self._stored_tokenizer is None else self._stored_tokenizer.copy()
        vars(self).pop("_origin", None)
        return program, self._description or stored.description_of(program, self.name or "the model")


def is_gguf(name: str) -> bool:
    with contextlib.suppress(OSError), open(name, "rb") as file:
        return file.read(4) == b"GGUF" or name.lower().endswith(".gguf")
    return False  # Its reader says why it cannot be read.


def _is_converted(name: str) -> bool:
    """Whether `name` is a file that needs no conversion. What can be no model at all is refused."""
    suffix = Path(name).suffix.lower()
    if os.path.isfile(name):
        if suffix in (".json", ".safetensors", ".bin"):
            raise InputError(
                f"{name} is a file. Give the folder that holds the model's config.json, or its name on the hub."
            )
        return not is_gguf(name)
    if os.path.isdir(name) and not os.path.exists(os.path.join(name, "config.json")):
        raise InputError(f"the folder {name} has no config.json, so it holds no Hugging Face model")
    if not os.path.isdir(name) and suffix in (".dfw", ".gguf"):
        raise InputError(f"there is no file {name!r}")
    if not os.path.isdir(name) and (os.path.isabs(name) or name.startswith(".") or not name):
        raise InputError(f"there is no folder {name!r}")
    return False
