"""A Hugging Face causal model as a Program, with its keys and values as state.

The model is traced once, by its own code. Only its attention function is ours, and that is where the cache lives.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import inspect
import logging
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional

from devfw import runtime
from devfw.errors import Unsupported
from devfw.frontends.torch_calls import without_dead_calls
from devfw.ir.dtypes import FLOAT16, FLOAT32, INT64
from devfw.program import Argument, Call, Dim, Method, Program, Ref, Spec, StateRef, Tree

_IMPLEMENTATION = "devfw"
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_EXAMPLE_LENGTH = 3

_log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Cache:
    """What one traced step knows of the cache. `written` collects each layer's keys, then its values."""

    positions: torch.Tensor
    context: int
    dtype: torch.dtype
    written: list[torch.Tensor] = dataclasses.field(default_factory=list)

    def write(self, new: torch.Tensor) -> torch.Tensor:
        # The zeros stand in for the state, which keeps the trace free of mutation and of tensors as large as a cache.
        earlier = torch.zeros(1, new.shape[1], self.context, new.shape[3], dtype=self.dtype)
        self.written.append(earlier.index_copy(2, self.positions, new.to(self.dtype)))
        # Even a cast that changes nothing would take the place of the write among the traced results.
        return self.written[-1] if new.dtype == self.dtype else self.written[-1].to(new.dtype)


_cache: contextvars.ContextVar[_Cache] = contextvars.ContextVar("cache")


def _mask(mask_function: Callable[..., torch.Tensor], **_: Any) -> torch.Tensor:
    """The model's own rule of which keys a query sees, for the real positions. A pass finds the `limit` in it."""
    cache, first = _cache.get(), torch.zeros((), dtype=torch.int64)
    return mask_function(first, first, cache.positions.view(1, 1, -1, 1), torch.arange(cache.context).view(1, 1, 1, -1))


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
    keys, values = cache.write(key), cache.write(value)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    if softcap is None and s_aux is None:
        mixed = functional.scaled_dot_product_attention(
            query, keys, values, attention_mask, scale=scale, enable_gqa=True
        )
    else:
        grouped = query.unflatten(1, (keys.shape[1], -1))
        scores = (grouped.flatten(2, 3) @ keys.transpose(2, 3) * scale).view(*query.shape[:3], -1)
        weights = _attention_weights(scores, attention_mask, softcap, s_aux)
        mixed = (weights.reshape(1, keys.shape[1], -1, cache.context) @ values).view(*query.shape[:3], -1)
    return mixed.transpose(1, 2).contiguous(), None


def _attention_weights(
    scores: torch.Tensor, shown: torch.Tensor, softcap: float | None, sinks: torch.Tensor | None
) -> torch.Tensor:
    """A sink is one more score for each head, whose weight goes to no value."""
    if softcap is not None:
        scores = torch.tanh(scores / softcap) * softcap
    scores = scores.masked_fill(~shown, -math.inf)
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], -1).softmax(-1)[..., :-1]


transformers.AttentionInterface.register(_IMPLEMENTATION, _attention)
transformers.AttentionMaskInterface.register(_IMPLEMENTATION, _mask)


def _can_cache(model: Any) -> bool:
    """Whether earlier tokens reach later ones through the replaceable attention function alone."""
    layers = getattr(model.config.get_text_config(), "layer_types", None) or ()
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    convolves = any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
    is_plain = _ATTENTION_LAYERS.issuperset(layers) and not (convolves or getattr(model, "_is_stateful", False))
    return takes_positions and is_plain and bool(model._can_set_attn_implementation())


def has_experts(model: Any) -> bool:
    """Whether each token gathers the weights of its own experts, so that many at once would not fit in memory."""
    return bool(model._can_set_experts_implementation())


class _Step(torch.nn.Module):  # type: ignore[misc]
    """The logits after the last of `tokens`. Without a cache, `tokens` is the whole text and some padding."""

    def __init__(self, model: Any, context: int, cache_dtype: torch.dtype | None) -> None:
        super().__init__()
        self.model, self._context, self._cache_dtype = model, context, cache_dtype

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self._cache_dtype is None:
            return (self._logits(input_ids=tokens[None])[0].index_select(0, positions[-1:])[0],)
        cache = _Cache(positions, self._context, self._cache_dtype)
        token = _cache.set(cache)
        try:
            # With no mask at all, transformers would take a repeated position for the start of another text.
            shown = torch.ones_like(tokens)[None]
            logits = self._logits(
                input_ids=tokens[None], position_ids=positions[None], attention_mask=shown, logits_to_keep=1
            )
        finally:
            _cache.reset(token)
        if not cache.written:
            raise Unsupported(f"{type(self.model).__name__} does not use the attention function that it was given")
        return (logits[0, -1], *cache.written)

    def _logits(self, **inputs: Any) -> torch.Tensor:
        """The model runs in float32. The widening is a part of the trace, so no weight is ever held that wide."""
        stored = (*self.model.named_parameters(), *self.model.named_buffers())
        wide = {name: x.float() for name, x in stored if x.is_floating_point() and x.dtype != torch.float32}
        return torch.func.functional_call(
            self.model, wide, (), {**inputs, "use_cache": False, "return_dict": True}
        ).logits


@contextlib.contextmanager
def _for_tracing(model: Any, *, cached: bool) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    implementation, experts = model.config._attn_implementation, model.config._experts_implementation
    # These branch on the positions, to stretch beyond the length that they were trained on. No context reaches there.
    ropes = {
        module: module.rope_type for module in modes if getattr(module, "rope_type", "") in ("dynamic", "longrope")
    }
    try:
        model.eval()
        for module in ropes:
            module.rope_type = "default"
        if cached:
            model.set_attn_implementation(_IMPLEMENTATION)
        if has_experts(model):
            model.set_experts_implementation("batched_mm")  # The others have shapes that depend on the data.
        yield
    finally:
        if has_experts(model):
            model.set_experts_implementation(experts)
        if cached:
            model.set_attn_implementation(implementation)
        for module, mode in modes.items():
            module.training = mode
        for module, rope_type in ropes.items():
            module.rope_type = rope_type


def export_steps(model: Any, context: int, *, half_cache: bool) -> Program:
    """The methods "logits" and "greedy". Each takes tokens and their positions, and answers for the last token.

    The program has no state if the model's attention cannot be cached. The model is left as it was.
    """
    if _can_cache(model):
        try:
            return _export(model, context, cached=True, half_cache=half_cache)
        except Unsupported as error:
            _log.info("tracing again without a cache: %s", error)
    return _export(model, context, cached=False, half_cache=half_cache)


def _export(model: Any, context: int, *, cached: bool, half_cache: bool) -> Program:
    step = _Step(model, context, (torch.float16 if half_cache else torch.float32) if cached else None)
    examples = (torch.zeros(_EXAMPLE_LENGTH, dtype=torch.int64), torch.arange(_EXAMPLE_LENGTH))
    with _for_tracing(model, cached=cached):
        traced = runtime.export(step, examples, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 2)
    method = traced.methods["forward"]
    pieces = {
        f"cache.{index // 2}.{('keys', 'values')[index % 2]}": np.zeros(
            [size for size in spec.shape if isinstance(size, int)], FLOAT16 if half_cache else FLOAT32
        )
        for index, spec in enumerate(method.outputs[1:])
    }
    logits = _with_state(method, list(pieces), Dim("length", example=1, min=1))
    return Program({"greedy": _with_argmax(logits), "logits": logits}, traced.weights, pieces)


def _with_state(traced: Method, names: list[str], length: Dim) -> Method:
    """Every result but the first is a written cache. It becomes the update of the state that it now starts from."""
    updates: dict[str, Argument] = dict(zip(names, traced.results[1:], strict=True))
    starts = {result: StateRef(name) for name, result in updates.items()}
    calls = [
        dataclasses.replace(call, args=(starts[Ref(call.results[0])], *call.args[1:]))
        if call.results and Ref(call.results[0]) in starts
        else call
        for call in traced.calls
    ]
    return dataclasses.replace(
        traced,
        name="logits",
        inputs=tuple(dataclasses.replace(spec, shape=(length,)) for spec in traced.inputs),
        outputs=(dataclasses.replace(traced.outputs[0], name="logits"),),
        returns=Tree("leaf"),
        calls=without_dead_calls(calls, traced.results),
        results=traced.results[:1],
        updates=updates,
    )


def _with_argmax(logits: Method) -> Method:
    """Choosing on the device spares the copy of the logits to the host."""
    number = 1 + max(result for call in logits.calls for result in call.results)
    argmax = Call("aten.argmax.default", (logits.results[0], 0, False), (number,), "greedy")
    return dataclasses.replace(
        logits,
        name="greedy",
        outputs=(Spec("token", INT64, ()),),
        calls=(*logits.calls, argmax),
        results=(Ref(number),),
    )
