"""The attention function that a model is traced with. It is where the cache of keys and values lives."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch
import transformers
from torch.nn import functional

from devfw.errors import Unsupported

IMPLEMENTATION = "devfw"


@dataclasses.dataclass
class Cache:
    """What one traced step knows of the cache. `written` collects each layer's keys, then its values.

    `tuned` holds the layers that `tunes_temperature` found, and that leave it to us for the time of the trace.
    """

    positions: torch.Tensor
    context: int
    dtype: torch.dtype
    tuned: Container[torch.nn.Module]
    written: list[torch.Tensor] = dataclasses.field(default_factory=list)

    def write(self, new: torch.Tensor, *, after_blank: bool) -> torch.Tensor:
        """The whole cache with `new` in it. It may start with one more entry, which stays zero."""
        # The zeros stand in for the state, which keeps the trace free of mutation and of tensors as large as a cache.
        earlier = torch.zeros(1, new.shape[1], self.context + after_blank, new.shape[3], dtype=self.dtype)
        positions = self.positions + 1 if after_blank else self.positions
        self.written.append(earlier.index_copy(2, positions, new.to(self.dtype)))
        # Even a cast that changes nothing would take the place of the write among the traced results.
        return self.written[-1] if new.dtype == self.dtype else self.written[-1].to(new.dtype)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = _cache.set(self)
        try:
            yield
        finally:
            _cache.reset(token)


_cache: contextvars.ContextVar[Cache] = contextvars.ContextVar("cache")


def _mask(mask_function: Callable[..., torch.Tensor], **_: Any) -> torch.Tensor:
    """The model's own rule of which keys a query sees, for the real positions. A pass finds the `limit` in it."""
    cache = _cache.get()
    first = torch.zeros(1, 1, 1, 1, dtype=torch.int64)  # With no axes, an index would be read back as a number.
    return mask_function(first, first, cache.positions.view(1, 1, -1, 1), torch.arange(cache.context).view(1, 1, 1, -1))


def _with_sinks(shown: torch.Tensor, sinks: torch.Tensor, cache: Cache) -> torch.Tensor:
    """A sink is a score for each head whose weight goes to no value. So it is the mask of a blank first entry."""
    entries = torch.arange(cache.context + 1)
    others = functional.pad(torch.where(shown, 0.0, -math.inf), (1, 0))
    bias = torch.where(entries == 0, sinks.view(1, -1, 1, 1), others)
    return torch.where(entries <= cache.positions.view(-1, 1) + 1, bias, -math.inf)


def tunes_temperature(module: Any) -> bool:
    """Llama 4 scales some layers' queries by their positions, which it counts itself, from 0 in every call."""
    return bool(getattr(module, "attn_temperature_tuning", False)) and not getattr(module, "use_rope", True)


def _temperatures(module: Any, positions: torch.Tensor) -> torch.Tensor:
    stretches = torch.div(positions + 1, module.floor_scale, rounding_mode="floor")
    return (1 + module.attn_scale * stretches.float().log1p()).view(-1, 1)


def _capped(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, scale: float, softcap: float
) -> torch.Tensor:
    """torch has no op for this. A pass makes one kernel of it again."""
    keys, values = (x[:, :, None].expand(-1, -1, query.shape[1] // x.shape[1], -1, -1) for x in (keys, values))
    scores = torch.tanh(query @ keys.flatten(1, 2).transpose(2, 3) * (scale / softcap)) * softcap
    bias = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
    return (scores + bias).softmax(-1) @ values.flatten(1, 2)


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    cache = _cache.get()
    if attention_mask is None or attention_mask.dtype != torch.bool or position_bias is not None:
        raise Unsupported(f"{type(module).__name__} masks or biases its attention in a way that devfw cannot cache")
    if module in cache.tuned:
        query = query * _temperatures(module, cache.positions)
    keys, values = (cache.write(x, after_blank=s_aux is not None) for x in (key, value))
    mask = attention_mask if s_aux is None else _with_sinks(attention_mask, s_aux, cache)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if softcap:
        mixed = _capped(query, keys, values, mask, scale, softcap)
    else:
        mixed = functional.scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True)
    return mixed.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
