"""A Hugging Face causal model as a Program, with what it keeps of earlier tokens as state.

The model is traced once, by its own code. Only its attention function is ours.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import logging
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from devfw import runtime
from devfw.errors import Unsupported
from devfw.ir.dtypes import FLOAT16, FLOAT32, INT64
from devfw.language import attention, private
from devfw.language.recurrence import Recurrence, run_eagerly
from devfw.program import Argument, Dim, Method, Program, Ref, Spec, StateRef, Tree
from devfw.program.builder import Builder
from devfw.program.walk import substituted_method, without_dead_calls
from devfw.support.wording import cause

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_EXAMPLE_LENGTH = 3

_log = logging.getLogger(__name__)


def _has_only_attention(model: Any) -> bool:
    """Whether earlier tokens reach later ones through attention alone."""
    layers = getattr(model.config.get_text_config(), "layer_types", None) or ()
    convolves = any(isinstance(module, torch.nn.Conv1d) for module in model.get_decoder().modules())
    return _ATTENTION_LAYERS.issuperset(layers) and not (convolves or private.is_stateful(model))


def has_experts(model: Any) -> bool:
    """Whether each token gathers the weights of its own experts, so that many at once would not fit in memory."""
    return private.can_set_experts(model)


def takes_one_token(steps: Program) -> bool:
    return steps.methods["logits"].inputs[0].shape == (1,)


class _Step(torch.nn.Module):  # type: ignore[misc]
    """The logits after the last of `tokens`. Without a cache, `tokens` is the whole text and some padding."""

    def __init__(self, model: Any, context: int, cache_dtype: torch.dtype | None) -> None:
        super().__init__()
        self.model, self._context, self._cache_dtype = model, context, cache_dtype
        self.takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self.tuned = set() if cache_dtype is None else set(filter(attention.tunes_temperature, model.modules()))
        self.recurrence = None if cache_dtype is None or _has_only_attention(model) else Recurrence(model)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
        if self._cache_dtype is None:
            return (self._logits(input_ids=tokens[None])[0].index_select(0, positions[-1:])[0],)
        cache = attention.Cache(positions, self._context, self._cache_dtype, self.tuned)
        inputs = {"position_ids": positions[None]} if self.takes_positions else {}
        # With no mask at all, transformers would take a repeated position for the start of another text.
        plain = contextlib.nullcontext({"attention_mask": torch.ones_like(tokens)[None]})
        with cache.in_use(), self.recurrence.step(positions, cache.written) if self.recurrence else plain as more:
            logits = self._logits(input_ids=tokens[None], logits_to_keep=1, **inputs, **more)
        if not (cache.written or self.recurrence):
            raise Unsupported(f"{type(self.model).__name__} does not use the attention function that it was given")
        return (logits[0, -1], *cache.written)

    def _logits(self, **inputs: Any) -> torch.Tensor:
        """The model runs in float32. The widening is a part of the trace, so no weight is ever held that wide."""
        stored = (*self.model.named_parameters(), *self.model.named_buffers())
        wide = {name: x.float() for name, x in stored if x.is_floating_point() and x.dtype != torch.float32}
        return torch.func.functional_call(
            self.model, wide, (), {"use_cache": False, "return_dict": True, **inputs}
        ).logits


@contextlib.contextmanager
def _changed(modules: Iterable[Any], name: str, value: object) -> Iterator[None]:
    before = {module: getattr(module, name) for module in modules}
    try:
        for module in before:
            setattr(module, name, value)
        yield
    finally:
        for module, old in before.items():
            setattr(module, name, old)


@contextlib.contextmanager
def _for_tracing(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    implementation, experts = private.attention_implementation(model), private.experts_implementation(model)
    try:
        model.eval()
        if has_experts(model):
            model.set_experts_implementation("batched_mm")  # The others have shapes that depend on the data.
        # These branch on the positions, to stretch beyond the length that they were trained on. No context gets there.
        ropes = [module for module in modes if getattr(module, "rope_type", "") in ("dynamic", "longrope")]
        # The caller's autocast would be traced too, and a trace outlives the call.
        with _changed(ropes, "rope_type", "default"), torch.autocast(model.device.type, enabled=False):
            yield
    finally:
        if has_experts(model):
            model.set_experts_implementation(experts)
        if private.attention_implementation(model) != implementation:
            model.set_attn_implementation(implementation)
        for module, mode in modes.items():
            module.training = mode


def export_steps(model: Any, context: int, *, half_cache: bool) -> Program:
    """The methods "logits" and "greedy". Each takes tokens and their positions, and answers for the last token.

    The program has no state if the model's attention cannot be cached, and takes one token at a time if the model has
    recurrent layers. The model is left as it was.
    """
    is_doubtful = any(getattr(module, "is_causal", True) is False for module in model.modules())
    if is_doubtful:
        _refuse_unless_causal(model)
    try:
        return _export(model, context, cached=True, half_cache=half_cache)
    except Unsupported as error:
        _log.info("tracing again without a cache: %s", error)
    if not is_doubtful:  # A doubtful model has passed above.
        _refuse_unless_causal(model)
    try:
        return _export(model, context, cached=False, half_cache=half_cache)
    except Unsupported as error:
        reason = cause(error.__cause__ or error)
        raise Unsupported(
            f"devfw can neither cache {type(model).__name__} nor trace it for any length. {reason}"
        ) from error


def with_wide_cache(steps: Program) -> Program:
    """What `export_steps` would have given without `half_cache`. The cache is all that its trace rounds to halves."""

    def widened(argument: Argument) -> Argument:
        return FLOAT32 if isinstance(argument, np.dtype) and argument == FLOAT16 else argument

    methods = {name: substituted_method(method, widened) for name, method in steps.methods.items()}
    state = {name: np.zeros(x.shape, FLOAT32) if name.startswith("cache.") else x for name, x in steps.state.items()}
    return Program(methods, steps.weights, state)


def _refuse_unless_causal(model: Any) -> None:
    """Some models with a causal class let a token see later ones, where a cache or padding would change the answer."""
    with _for_tracing(model):
        one, other = run_eagerly(model, [[3, 4], [3, 5]], use_cache=False).logits[:, 0].float()
    if (one - other).norm() > max(1e-3, 16 * torch.finfo(model.dtype).eps) * one.norm():
        raise Unsupported(f"{type(model).__name__} is not a causal language model: its tokens see later ones")


def _export(model: Any, context: int, *, cached: bool, half_cache: bool) -> Program:
    with _for_tracing(model):
        step = _Step(model, context, (torch.float16 if half_cache else torch.float32) if cached else None)
        is_replaceable = private.can_set_attention(model) and step.takes_positions
        if cached and is_replaceable:
            model.set_attn_implementation(attention.IMPLEMENTATION)
        elif cached and not step.recurrence:
            raise Unsupported(f"{type(model).__name__} takes no positions, or has attention of its own")
        length = 1 if step.recurrence else _EXAMPLE_LENGTH
        examples = (torch.zeros(length, dtype=torch.int64), torch.arange(length))
        axes = None if step.recurrence else [{0: torch.export.Dim.DYNAMIC}] * 2
        with _changed(step.tuned, "attn_temperature_tuning", False):
            traced = runtime.export(step, examples, dynamic_shapes=axes)
    if changed := [name for name in traced.state if name.startswith("model.")]:
        raise Unsupported(f"it changes its buffer {changed[0]}, which would carry one text into the next")
    method = traced.methods["forward"]
    pieces = {
        f"cache.{index // 2}.{('keys', 'values')[index % 2]}": np.zeros(
            [size for size in spec.shape if isinstance(size, int)], FLOAT16 if half_cache else FLOAT32
        )
        for index, spec in enumerate(method.outputs[1:])
    }
    logits = _with_state(method, list(pieces), 1 if step.recurrence else Dim("length", example=1, min=1))
    return Program({"greedy": _with_argmax(logits), "logits": logits}, traced.weights, {**traced.state, **pieces})


def _with_state(traced: Method, names: list[str], length: Dim | int) -> Method:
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
        calls=without_dead_calls(calls, (*traced.results, *traced.updates.values())),
        results=traced.results[:1],
        updates={**traced.updates, **updates},
    )


def _with_argmax(logits: Method) -> Method:
    """Choosing on the device spares the copy of the logits to the host."""
    builder = Builder.beside(logits)
    token = builder.call("aten.argmax.default", logits.results[0], 0, False, label="greedy")
    return dataclasses.replace(
        logits,
        name="greedy",
        outputs=(Spec("token", INT64, ()),),
        calls=(*logits.calls, *builder.calls),
        results=(token,),
    )
