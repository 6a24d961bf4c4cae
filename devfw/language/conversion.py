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
from devfw.language.tokenizer import StoredTokenizer
from devfw.program import Program, dfw
from devfw.program.quantize import packed_one_by_one
from devfw.support import progress


class Conversion:
    """The model is traced at once, and its weights are read when it is written."""

    def __init__(self, origin: Origin, tokenizer: StoredTokenizer | None, weights: str | None) -> None:
        self._origin, self._weights = origin, weights
        module = origin.module()
        self._parameters = {name for name, _ in module.named_parameters()}
        traced = export_model(module, origin.weight)
        description = stored.Description(
            architecture=type(module).__name__,
            vocabulary=traced.methods[stored.METHOD].outputs[0].shape[1],  # type: ignore[arg-type]
            longest_context=longest_context(origin),
            end_tokens=origin.end_tokens,
            is_half=origin.is_half,
            chat=tokenizer.chat if tokenizer else stored.Chat(),
        )
        more = {stored.DESCRIPTION: stored.as_weight(description.model_dump_json().encode())}
        if tokenizer:
            more[stored.TOKENIZER] = stored.as_weight(tokenizer.serialized)
        self._outline = dataclasses.replace(traced, weights={**traced.weights, **more})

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
