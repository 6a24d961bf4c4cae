"""Layers that carry a state of fixed size from token to token: short convolutions, Mamba and linear attention.

transformers keeps such states in its own cache object, and has a path for one more token. That path is traced, with
the object's tensors as buffers. From states of zero it gives what the path for a whole text gives.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from devfw.errors import Unsupported
from devfw.language import private
from devfw.support.wording import cause

_ARGUMENT_NAMES = ("cache", "past_key_values", "cache_params")
_KEYS_AND_VALUES = ("keys", "values", private.WINDOW_OF_A_CACHE_LAYER)


class Recurrence(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any) -> None:
        super().__init__()
        parameters = inspect.signature(model.forward).parameters
        self._argument = next((name for name in _ARGUMENT_NAMES if name in parameters), "")
        self._cache = _cache_after_one_token(model)
        self._homes = [home for layer in self._cache.layers for home in _tensor_homes(layer)]
        if not (self._argument and self._homes):
            raise Unsupported(f"{type(model).__name__} keeps its state where devfw cannot find it")
        for index, (holder, key) in enumerate(self._homes):
            dtype = torch.float32 if holder[key].is_floating_point() else holder[key].dtype
            self.register_buffer(str(index), torch.zeros(holder[key].shape, dtype=dtype))

    @contextlib.contextmanager
    def step(self, position: torch.Tensor, written: list[torch.Tensor]) -> Iterator[dict[str, Any]]:
        """The model's arguments for one token. Keys and values pass through, to be `written` by our attention."""
        passed: list[torch.Tensor] = []

        def update(keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
            passed.extend((keys, values))
            return keys, values

        self._cache.update = update
        before = [holder[key] for holder, key in self._homes]
        for (holder, key), state in zip(self._homes, self.buffers(), strict=True):
            holder[key] = torch.where(position.view(()) == 0, 0, state)  # A new text needs no reset.
        yield {self._argument: self._cache, "use_cache": True}
        if len(passed) > len(written):
            raise Unsupported("some of the model's attention does not use the function that it was given")
        for (holder, key), state, original in zip(self._homes, self.buffers(), before, strict=True):
            state.copy_(holder[key])
            holder[key] = original  # torch warns of traced tensors that are left behind.


def run_eagerly(model: Any, tokens: list[list[int]], *, use_cache: bool) -> Any:
    try:
        with torch.no_grad():
            return model(input_ids=torch.tensor(tokens), use_cache=use_cache, return_dict=True)
    except MemoryError:
        raise
    except Exception as error:
        raise Unsupported(f"{type(model).__name__} does not run in torch. {cause(error)}") from error


def _cache_after_one_token(model: Any) -> Any:
    """Only a run tells the shapes of the states."""
    for cache in run_eagerly(model, [[0]], use_cache=True).values():
        # A cache or a layer of the model's own may hold numbers that the trace would take for constants.
        if type(cache) is transformers.DynamicCache and all(map(_is_known, cache.layers)):
            return cache
    raise Unsupported(f"{type(model).__name__} has a cache of its own kind")


def _is_known(layer: Any) -> bool:
    kind = type(layer)
    return bool(kind.__module__ == transformers.DynamicCache.__module__ and "Compressed" not in kind.__name__)


def _tensor_homes(layer: Any) -> list[tuple[dict[Any, Any], Any]]:
    """The dictionary and the key of each tensor that a layer of the cache carries."""
    holders = [vars(layer), *(value for value in vars(layer).values() if isinstance(value, dict))]
    return [
        (holder, key)
        for holder in holders
        for key, value in holder.items()
        if isinstance(value, torch.Tensor) and key not in _KEYS_AND_VALUES
    ]
