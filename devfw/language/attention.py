"""The attention function that a model is traced with. It leaves one call, to which a cache is given at load."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
import transformers
from transformers.masking_utils import causal_mask_function

from devfw.errors import Unsupported

IMPLEMENTATION = "devfw"


@dataclasses.dataclass
class Rows:
    """What one traced step knows of its rows, which are one token each. `places` numbers the entries of a cache.

    `tuned` holds the layers that `tunes_temperature` found, and that leave it to us for the time of the trace.
    """

    positions: torch.Tensor
    places: torch.Tensor
    tuned: Container[torch.nn.Module]
    causal_masks: list[torch.Tensor] = dataclasses.field(default_factory=list)
    attentions: int = 0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = _rows.set(self)
        try:
            yield
        finally:
            _rows.reset(token)


_rows: contextvars.ContextVar[Rows] = contextvars.ContextVar("rows")


def _without_history(query: torch.Tensor, _key: torch.Tensor, value: torch.Tensor, *_: Any) -> torch.Tensor:
    """In torch there is no cache, so each row sees only itself."""
    return value.repeat_interleave(query.shape[1] // value.shape[1], 1)


def _define(name: str, schema: str, function: Callable[..., torch.Tensor]) -> None:
    """`devfw.lowering.aten.caches` has the meaning of these ops."""
    torch.library.custom_op(f"devfw::{name}", function, mutates_args=(), schema=schema).register_fake(function)


_define("scored", "(Tensor hidden) -> Tensor", lambda hidden: hidden.clone())
_define(
    "attend",
    "(Tensor q, Tensor k, Tensor v, Tensor? shown, Tensor? sinks, float scale, float softcap, int[] sizes) -> Tensor",
    _without_history,
)


def mark_scored(_layer: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """A hook before the output layer."""
    return (torch.ops.devfw.scored(inputs[0]), *inputs[1:])


def _mask(mask_function: Callable[..., torch.Tensor], **_: Any) -> torch.Tensor:
    """The model's own rule of which keys a query sees, for the real positions."""
    rows = _rows.get()
    first = torch.zeros(1, 1, 1, 1, dtype=torch.int64)  # With no axes, an index would be read back as a number.
    shown = mask_function(first, first, rows.positions.view(-1, 1, 1, 1), rows.places.view(1, 1, 1, -1))
    if mask_function is causal_mask_function:
        rows.causal_masks.append(shown)
    return shown


def tunes_temperature(module: Any) -> bool:
    """Llama 4 scales some layers' queries by their positions, which it counts itself, from 0 in every call."""
    return bool(getattr(module, "attn_temperature_tuning", False)) and not getattr(module, "use_rope", True)


def _temperatures(module: Any, positions: torch.Tensor) -> torch.Tensor:
    stretches = torch.div(positions + 1, module.floor_scale, rounding_mode="floor")
    return (1 + module.attn_scale * stretches.float().log1p()).view(-1, 1, 1, 1)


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
    rows = _rows.get()
    if attention_mask is None or attention_mask.dtype != torch.bool or position_bias is not None or key.shape[2] != 1:
        raise Unsupported(f"{type(module).__name__} masks or biases its attention in a way that devfw cannot cache")
    if module in rows.tuned:
        query = query * _temperatures(module, rows.positions)
    rows.attentions += 1
    shown = None if any(attention_mask is mask for mask in rows.causal_masks) else attention_mask
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    sizes = [int(size) for size in (key.shape[1], key.shape[3], value.shape[3])]
    mixed = torch.ops.devfw.attend(query, key, value, shown, s_aux, float(scale), float(softcap or 0), sizes)
    return mixed.transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register(IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(IMPLEMENTATION, _mask)
