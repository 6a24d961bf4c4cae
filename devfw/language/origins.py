"""Where a model comes from before it is converted: a hub name, a folder, a GGUF file or memory."""

from __future__ import annotations

import contextlib
import copy
import functools
import json
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import safetensors
import torch
import transformers

from devfw.errors import Error, InputError, ProgramError, Unsupported
from devfw.ir.dtypes import Array
from devfw.language import hub, private
from devfw.pytorch.values import snapshot, tensor_from
from devfw.runtime.tensors import from_torch
from devfw.support.wording import cause

_LIMIT_NAMES = ("max_position_embeddings", "max_seq_len", "context_length")
_WEIGHTS = "model.safetensors"


class Origin(Protocol):
    """`config` and `tokenizer` are those of transformers. `end_tokens` and `is_half` may wait for `module`."""

    config: Any
    end_tokens: list[int]
    is_half: bool

    def tokenizer(self) -> Any: ...

    def module(self) -> Any:
        """The torch model. Its parameters need have no data."""

    def weight(self, name: str) -> Any:
        """A parameter of `module`, as an array or packed. Nothing of it is kept."""


@contextlib.contextmanager
def reading(part: str, name: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise ProgramError(f"cannot read the {part} of the model {name!r}. {cause(error)}") from error


def _pretrained_tokenizer(name: str) -> Any:
    with reading("tokenizer", name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # Where its files are missing, transformers makes a tokenizer that has no words.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ProgramError(f"{name} has no tokenizer. Save one there with its save_pretrained().")
    return tokenizer


def _end_tokens(generation_config: Any) -> list[int]:
    ends = getattr(generation_config, "eos_token_id", None)
    return [token for token in (ends if isinstance(ends, list | tuple) else [ends]) if token is not None]


def hollow(config: Any) -> Any:
    """A model whose parameters are on the meta device. Its buffers and other tensors are real."""
    thread = threading.get_ident()

    def emptied(_module: Any, _name: str, parameter: Any) -> Any:
        is_kept = threading.get_ident() != thread or parameter is None or parameter.is_meta
        return None if is_kept else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(emptied), torch.random.fork_rng([]):
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32, trust_remote_code=False
        ).eval()


class Loaded:
    """A model in memory."""

    def __init__(self, model: Any) -> None:
        if not isinstance(model, transformers.PreTrainedModel):
            raise InputError(f"give a model's name, its folder or a transformers model, not a {type(model).__name__}")
        self._model, self.config = model, model.config
        self.end_tokens = _end_tokens(getattr(model, "generation_config", None))
        self.is_half: bool = model.dtype.itemsize == 2

    def tokenizer(self) -> Any:
        return _pretrained_tokenizer(str(self._model.name_or_path))

    def module(self) -> Any:
        return self._model

    def weight(self, name: str) -> Array:
        return snapshot(self._model.get_parameter(name))


class Checkpoint:
    """A hub name or a folder. Safetensors files are read one tensor at a time, and any others by transformers."""

    def __init__(self, name: str) -> None:
        self._name = name
        with reading("config", name):
            self.config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        self.end_tokens: list[int] = []
        self.is_half = False
        self._whole: Loaded | None = None
        self._files: dict[str, str] = {}
        self._recipes: dict[str, tuple[str, private.Recipe]] = {}

    def tokenizer(self) -> Any:
        return _pretrained_tokenizer(self._name)

    def module(self) -> Any:
        with reading("weights", self._name):
            self._files = {} if getattr(self.config, "quantization_config", None) else self._files_by_key()
            if self._files and self._finds_all_of(model := hollow(self.config)):
                return self._begin(model)
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                self._name, dtype="auto", trust_remote_code=False, output_loading_info=True
            )
        if missing := sorted(report["missing_keys"]):
            raise ProgramError(f"{self._name} lacks weights that a causal language model needs, such as {missing[0]}")
        self._whole = Loaded(model)
        self.end_tokens, self.is_half = self._whole.end_tokens, self._whole.is_half
        return model

    def _files_by_key(self) -> dict[str, str]:
        names = [_WEIGHTS] if hub.file(self._name, _WEIGHTS) else []
        if not names and (index := hub.file(self._name, f"{_WEIGHTS}.index.json")):
            with open(index, encoding="utf-8") as file:
                names = sorted(set(json.load(file)["weight_map"].values()))
        files: dict[str, str] = {}
        for name in names:
            if not (path := hub.file(self._name, name)):
                raise ProgramError(f"{self._name} lacks the file {name}, which its index names")
            with safetensors.safe_open(path, "pt") as file:
                files.update(dict.fromkeys(file.keys(), path))
        return files

    def _finds_all_of(self, model: Any) -> bool:
        """Whether each tensor, tied or not, has just one source. What else may be meant is for transformers to say."""
        recipes, aliases = private.recipes(model, self._files), dict[int, list[str]]()
        for name, tensor in model.state_dict(keep_vars=True).items():
            aliases.setdefault(id(tensor), []).append(name)
        for names in aliases.values():
            if len(found := [name for name in names if name in recipes]) != 1:
                return False
            self._recipes[names[0]] = found[0], recipes[found[0]]
        return True

    def _begin(self, model: Any) -> Any:
        self._convert = functools.partial(private.converted, model, read=self._tensor)
        for name, buffer in model.named_buffers():
            if name in self._recipes:
                buffer.copy_(tensor_from(self.weight(name)))
        stored_type = (
            self.config.dtype or self._tensor(self._recipes[next(model.named_parameters())[0]][1].keys[0][0]).dtype
        )
        self.is_half = stored_type.itemsize == 2
        has_own = hub.file(self._name, "generation_config.json")
        generation = transformers.GenerationConfig.from_pretrained(self._name) if has_own else model.generation_config
        self.end_tokens = _end_tokens(generation)
        return model

    def _tensor(self, key: str) -> torch.Tensor:
        """Each has a mapping of the file to itself, so the pages that were read leave with it."""
        with safetensors.safe_open(self._files[key], "pt") as file:
            return file.get_tensor(key)

    def weight(self, name: str) -> Array:
        if self._whole:
            return self._whole.weight(name)
        with reading("weights", self._name):
            return from_torch(self._convert(*self._recipes[name]))


def origin_of(model: Any) -> Origin:
    """`model` is the name of a model on the hub or of a folder, or else a transformers model."""
    origin: Origin = Checkpoint(model) if isinstance(model, str) else Loaded(model)
    config = origin.config
    # An encoder such as BERT has a causal class too, but is causal only if its config says so.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if config.is_encoder_decoder or is_encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        name = model if isinstance(model, str) else model.name_or_path
        raise Unsupported(f"{name or 'this'} is a {config.model_type} model, not a causal language model")
    return origin


def longest_context(origin: Origin) -> int | None:
    config = origin.config.get_text_config()
    limits = [getattr(config, name, None) for name in _LIMIT_NAMES]
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # Beyond this its frequencies change, and the cached keys are void.
        limits.insert(0, rope.get("original_max_position_embeddings"))
    return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
