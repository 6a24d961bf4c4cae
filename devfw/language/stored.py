"""A language model as a Program, which a .dfw file holds like any other.

Its one method takes rows of one token each: `tokens` and `positions` of [N], `places`, which numbers the entries of a
cache, and the [N, ...] states of any recurrent layers. It gives logits of [N, vocabulary], and the next states. So it
fixes neither the context, nor the number of texts, nor the precision: `steps` does, at load. A model that cannot be
cached takes only a whole text's tokens and positions, and gives the last row. Two more weights hold JSON.
"""

from __future__ import annotations

import numpy as np
import pydantic

from devfw.errors import InputError, ProgramError
from devfw.ir.dtypes import UINT8, Array
from devfw.program import Program, dfw

METHOD = "language"
DESCRIPTION = dfw.LANGUAGE_MARK
TOKENIZER = "language:tokenizer"  # In the format of the package `tokenizers`. It may be absent.


class Chat(pydantic.BaseModel):
    """A model's template, and the special tokens by the names that it has for them, such as `bos_token`."""

    template: str | None = None
    special_tokens: dict[str, str] = {}


class Description(pydantic.BaseModel):
    """With `is_half`, the model was published in 16 bits or fewer."""

    architecture: str
    vocabulary: pydantic.PositiveInt
    longest_context: pydantic.PositiveInt | None
    end_tokens: list[int]
    is_half: bool
    chat: Chat = Chat()


def as_weight(content: bytes) -> Array:
    return np.frombuffer(content, UINT8)


def description_of(program: Program, name: str) -> Description:
    if METHOD not in program.methods or DESCRIPTION not in program.weights:
        raise InputError(
            f"{name} holds no language model. `devfw convert` makes one of a hub name, a folder or a GGUF."
        )
    try:
        description = Description.model_validate_json(program.weights[DESCRIPTION].tobytes())
    except pydantic.ValidationError as error:
        raise ProgramError(f"{name} is damaged: its description is wrong. {error.errors()[0]['msg']}") from error
    method = program.methods[METHOD]
    states = method.inputs[3:]
    is_whole = len(method.inputs) >= 2 and len(method.results) == len(method.outputs) == 1 + len(states)
    is_whole &= all(spec.shape and all(isinstance(size, int) for size in spec.shape[1:]) for spec in states)
    if not is_whole or method.outputs[0].shape[1:] != (description.vocabulary,):
        raise ProgramError(f"{name} is damaged: its method does not have the inputs and outputs of a language model")
    return description
