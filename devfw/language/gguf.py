"""A GGUF file as the origin of a model. transformers supplies the model's code, and the file all the rest."""

from __future__ import annotations

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from devfw.errors import ProgramError
from devfw.frontends.gguf import vocabulary
from devfw.frontends.gguf.architectures import config_of
from devfw.frontends.gguf.file import File
from devfw.frontends.gguf.parameters import Parameters
from devfw.ir.dtypes import Array
from devfw.language.origins import hollow, reading
from devfw.program.packed import Packed

_FREQUENCY_DIVISORS = "rope_freqs.weight"  # What is left of Llama 3's scaling of positions.


class Gguf:
    def __init__(self, name: str) -> None:
        self._name, self._file = name, File(Path(name))
        self._settings = config_of(self._file)
        with reading("config", name):
            self.config = transformers.AutoConfig.for_model(**copy.deepcopy(self._settings))
        self.end_tokens = vocabulary.end_tokens(self._file)
        self.is_half = any(tensor.kind != "F32" for tensor in self._file.tensors.values())

    def tokenizer(self) -> Any:
        with reading("tokenizer", self._name):
            return transformers.PreTrainedTokenizerFast(
                tokenizer_object=vocabulary.tokenizer_of(self._file),
                chat_template=self._file.metadata.get("tokenizer.chat_template"),
                **vocabulary.special_tokens(self._file),
            )

    def module(self) -> Any:
        with reading("config", self._name):
            model = hollow(self.config)
        shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        self._parameters = Parameters(self._file, self._settings, shapes)
        if _FREQUENCY_DIVISORS in self._file.tensors:
            frequencies = getattr(model.model.rotary_emb, "inv_freq", torch.empty(0))
            if frequencies.shape != self._file.shape(_FREQUENCY_DIVISORS):
                raise ProgramError(f"{self._name} is damaged: {_FREQUENCY_DIVISORS} does not fit the model's heads")
            frequencies /= torch.from_numpy(self._file.floats(_FREQUENCY_DIVISORS))
        return model

    def weight(self, name: str) -> Array | Packed:
        return self._parameters.read(name)
