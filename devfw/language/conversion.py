"""From a model's origin to the Program that `stored` describes, one weight at a time."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from devfw.errors import ProgramError
from devfw.ir.dtypes import Array
from devfw.language import stored
from devfw.language.export import export_model
from devfw.language.origins import Origin, longest_context
from devfw.program import Program, dfw
from devfw.program.quantize import packed_one_by_one
from devfw.support import progress


class Conversion:
    """The model is traced at once. `tokenizer` is None, or one of transformers that is built on `tokenizers`."""

    def __init__(self, origin: Origin, tokenizer: Any, weights: str | None) -> None:
        self._origin, self._weights = origin, weights
        module = origin.module()
        self._parameters = {name for name, _ in module.named_parameters()}
        traced = export_model(module, origin.weight)
        core, template = getattr(tokenizer, "backend_tokenizer", None), getattr(tokenizer, "chat_template", None)
        special = tokenizer.special_tokens_map if core else {}
        description = stored.Description(
            architecture=type(module).__name__,
            vocabulary=traced.methods[stored.METHOD].outputs[0].shape[1],  # type: ignore[arg-type]
            longest_context=longest_context(origin),
            end_tokens=origin.end_tokens,
            is_half=origin.is_half,
            chat_template=template.get("default") if isinstance(template, dict) else template,
            special_tokens={name: token for name, token in special.items() if isinstance(token, str)},
        )
        texts = {
            stored.DESCRIPTION: description.model_dump_json(),
            **({stored.TOKENIZER: core.to_str()} if core else {}),
        }
        weights_and_texts = {**traced.weights, **{name: stored.as_weight(text) for name, text in texts.items()}}
        self._outline = dataclasses.replace(traced, weights=weights_and_texts)

    def in_memory(self) -> Program:
        """It shares nothing with the origin's files, which may change."""
        return self._filled(lambda array: array if array.flags.owndata else np.array(array))

    def write(self, path: Path) -> None:
        dfw.write_one_by_one(self._outline, path, self._filled)

    def _filled(self, keep: Callable[[Array], Array]) -> Program:
        with progress.task("Converting the weights"):
            return packed_one_by_one(self._outline, self._weights, self._read, keep)

    def _read(self, name: str) -> Any:
        outlined = self._outline.weights[name]
        weight = self._origin.weight(name) if name in self._parameters else outlined
        if isinstance(weight, np.ndarray) and weight.shape != outlined.shape:
            raise ProgramError(f"the weight {name} has the shape {weight.shape}, and the config needs {outlined.shape}")
        return weight
