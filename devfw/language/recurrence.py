"""Layers that carry a state of fixed size from token to token: short convolutions, Mamba and linear attention.

transformers keeps such states in its own cache object, and has a path for one more token. That path is traced, with
the object's tensors as inputs and outputs. From states of zero it gives what the path for a whole text gives.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import transformers

from devfw.errors import Unsupported
from devfw.language import attention, private

_ARGUMENT_NAMES = ("cache", "past_key_values", "cache_params")
_KEYS_AND_VALUES = ("keys", "values", private.WINDOW_OF_A_CACHE_LAYER)


class Recurrence:
    """`output` is what `model` gave for `rows` texts of one token. Only a run tells the shapes of the states.

    `examples` has a tensor for each state. `counters` has the cache's other tensors, which count the tokens of a batch.
    """

    def __init__(self, model: Any, output: Any, rows: int) -> None:
        parameters = inspect.signature(model.forward).parameters
        self._argument = next((name for name in _ARGUMENT_NAMES if name in parameters), "")
        # A cache or a layer of the model's own may hold numbers that the trace would take for constants.
        caches = [cache for cache in output.values() if type(cache) is transformers.DynamicCache]
        if not (caches and all(map(_is_known, caches[0].layers))):
            raise Unsupported(f"{type(model).__name__} has a cache of its own kind")
        self._cache = caches[0]
        homes = [home for layer in self._cache.layers for home in _tensor_homes(layer)]
        states = [(holder, key) for holder, key in homes if holder[key].shape[:1] == (rows,)]
        others = [(holder, key) for holder, key in homes if holder[key].shape[:1] != (rows,)]
        if not (self._argument and states):
            raise Unsupported(f"{type(model).__name__} keeps its state where devfw cannot find it")
        self._homes = [*states, *others]
        self.examples, self.counters = ([_zeros_like(holder[key]) for holder, key in part] for part in (states, others))

    def step(
        self, run: Callable[..., torch.Tensor], given: Sequence[torch.Tensor], rows: attention.Rows
    ) -> tuple[torch.Tensor, ...]:
        """The logits of `run`, then the next value of each state. `given` stands for `examples` and `counters`."""
        passed = []

        def update(keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
            passed.append(keys)  # Our attention is to keep them.
            return keys, values

        self._cache.update = update
        with self._holding([tensor.clone() for tensor in given]):
            logits = run(**{self._argument: self._cache}, use_cache=True)
            states = [holder[key] for holder, key in self._homes[: len(self.examples)]]
        if len(passed) > rows.attentions:
            raise Unsupported("some of the model's attention does not use the function that it was given")
        return (logits, *states)

    @contextlib.contextmanager
    def _holding(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        before = [holder[key] for holder, key in self._homes]
        try:
            for (holder, key), tensor in zip(self._homes, tensors, strict=True):
                holder[key] = tensor
            yield
        finally:
            for (holder, key), tensor in zip(self._homes, before, strict=True):
                holder[key] = tensor  # torch warns of traced tensors that are left behind.


def _zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros(tensor.shape, dtype=torch.float32 if tensor.is_floating_point() else tensor.dtype)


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
