"""A Hugging Face causal model as a Program, without a look at its weights.

The model is traced once, by its own code. Only its attention function is ours. `stored` describes the result.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from devfw import runtime
from devfw.errors import Unsupported
from devfw.ir.dtypes import Array
from devfw.language import attention, private, stored
from devfw.language.recurrence import Recurrence
from devfw.program import Call, Program, Tree, WeightRef, walk
from devfw.pytorch.values import tensor_from
from devfw.support.wording import cause

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_EXAMPLE_ROWS, _EXAMPLE_PLACES = 3, 7
_SEEDS = "seeds."

_log = logging.getLogger(__name__)


def _has_only_attention(model: Any) -> bool:
    """Whether earlier tokens reach later ones through attention alone."""
    layers = getattr(model.config.get_text_config(), "layer_types", None) or ()
    convolves = any(isinstance(module, torch.nn.Conv1d) for module in model.get_decoder().modules())
    return _ATTENTION_LAYERS.issuperset(layers) and not (convolves or private.is_stateful(model))


def _call(model: Any, parameters: Mapping[str, torch.Tensor], **inputs: Any) -> Any:
    """The model runs in float32, on `parameters` in the place of its own."""
    wide = {name: x.float() for name, x in model.named_buffers() if x.is_floating_point() and x.dtype != torch.float32}
    return torch.func.functional_call(
        model, {**parameters, **wide}, (), {"use_cache": False, "return_dict": True, **inputs}
    )


def _run_eagerly(model: Any, parameters: Mapping[str, torch.Tensor], tokens: list[list[int]], **inputs: Any) -> Any:
    try:
        with torch.no_grad():
            return _call(model, parameters, input_ids=torch.tensor(tokens), **inputs)
    except MemoryError:
        raise
    except Exception as error:
        raise Unsupported(f"{type(model).__name__} does not run in torch. {cause(error)}") from error


class _Weightless(torch.nn.Module):  # type: ignore[misc]
    """Each parameter of the model is one row of noise, repeated. So a trace of any size holds next to no memory."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.seeds = model, torch.nn.Module()
        self.shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
        random = torch.Generator().manual_seed(0)
        for number, parameter in enumerate(model.parameters()):
            noise = torch.randn(parameter.shape[-1:], generator=random, dtype=torch.float32) / 50
            self.seeds.register_buffer(str(number), noise if parameter.is_floating_point() else noise.to(parameter))

    def stand_ins(self) -> dict[str, torch.Tensor]:
        pairs = zip(self.shapes.items(), self.seeds.buffers(), strict=True)
        if not torch.compiler.is_exporting():
            return {name: seed.expand(shape) for (name, shape), seed in pairs}
        # One call each, whose result has a real parameter's strides. In a trace that takes no memory.
        return {name: seed.repeat(*shape[:-1], 1) if shape else seed.clone() for (name, shape), seed in pairs}

    def logits(self, tokens: torch.Tensor, **inputs: Any) -> torch.Tensor:
        return _call(self.model, self.stand_ins(), input_ids=tokens, **inputs).logits

    def with_parameters(self, traced: Program) -> Program:
        """`traced`, reading each parameter by its name and widening it. The arrays of those have only their shapes."""
        names = {f"{_SEEDS}{number}": name for number, name in enumerate(self.shapes)}
        weights = {name: x for name, x in traced.weights.items() if name not in names}

        def reading(call: Call) -> Call:
            seed = call.args[0] if call.args else None
            if not isinstance(seed, WeightRef) or seed.name not in names:
                return call
            name, dtype = names[seed.name], traced.weights[seed.name].dtype
            weights[name] = np.broadcast_to(np.zeros((), dtype), self.shapes[name])
            return dataclasses.replace(call, op="aten.to.dtype", args=(WeightRef(name), dtype))

        method = traced.methods["forward"]
        return Program({"forward": dataclasses.replace(method, calls=tuple(map(reading, method.calls)))}, weights)


class _WholeText(_Weightless):
    """The logits at the last of `positions`, for a model without a cache. `tokens` is all the text and some padding."""

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        return self.logits(tokens[None])[0].index_select(0, positions[-1:])


class _Step(_Weightless):
    """The logits after each of `tokens`, and the next value of each of the recurrent `states`."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        self.tuned = set(filter(attention.tunes_temperature, model.modules()))
        self.recurrence = None
        if not _has_only_attention(model):
            output = _run_eagerly(model, self.stand_ins(), [[0]] * _EXAMPLE_ROWS, use_cache=True)
            self.recurrence = Recurrence(model, output, _EXAMPLE_ROWS)

    def forward(
        self, tokens: torch.Tensor, positions: torch.Tensor, places: torch.Tensor, states: list[torch.Tensor]
    ) -> tuple[torch.Tensor, ...]:
        inputs = {"position_ids": positions[:, None]} if self.takes_positions else {}
        run = functools.partial(self.logits, tokens[:, None], **inputs)
        rows = attention.Rows(positions, places, self.tuned)
        with rows.in_use():
            if self.recurrence:
                logits, *states = self.recurrence.step(run, states, rows)
            else:  # With no mask at all, transformers would search the positions for the starts of texts.
                logits = run(attention_mask=torch.ones_like(tokens)[:, None])
        if not (rows.attentions or self.recurrence):
            raise Unsupported(f"{type(self.model).__name__} does not use the attention function that it was given")
        return (logits[:, 0], *states)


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
        if private.can_set_experts(model):
            model.set_experts_implementation("batched_mm")  # The others have shapes that depend on the data.
        # These branch on the positions, to stretch beyond the length that they were trained on. No context gets there.
        ropes = [module for module in modes if getattr(module, "rope_type", "") in ("dynamic", "longrope")]
        # The caller's autocast would be traced too, and a trace outlives the call.
        with _changed(ropes, "rope_type", "default"), torch.autocast("cpu", enabled=False):
            yield
    finally:
        if private.can_set_experts(model):
            model.set_experts_implementation(experts)
        if private.attention_implementation(model) != implementation:
            model.set_attn_implementation(implementation)
        for module, mode in modes.items():
            module.training = mode


def export_model(model: Any, weight: Callable[[str], Array]) -> Program:
    """The model's parameters may be hollow, and are mere shapes in the result. The model is left as it was.

    `weight` gives a parameter by its name. It is asked only where a run must show that the model is causal.
    """
    is_doubtful = any(getattr(module, "is_causal", True) is False for module in model.modules())
    if is_doubtful:
        _refuse_unless_causal(model, weight)
    try:
        with _for_tracing(model):
            return _with_cache(model)
    except Unsupported as error:
        _log.info("tracing again without a cache: %s", error)
    if not is_doubtful:  # A doubtful model has passed above.
        _refuse_unless_causal(model, weight)
    try:
        with _for_tracing(model):
            return _export(_WholeText(model), _tokens_and_positions(), [{0: torch.export.Dim.DYNAMIC}] * 2)
    except Unsupported as error:
        reason = cause(error.__cause__ or error)
        raise Unsupported(
            f"devfw can neither cache {type(model).__name__} nor trace it for any length. {reason}"
        ) from error


def _refuse_unless_causal(model: Any, weight: Callable[[str], Array]) -> None:
    """Some models with a causal class let a token see later ones, where a cache or padding would change the answer."""
    parameters = {name: tensor_from(weight(name)).float() for name, _ in model.named_parameters()}
    with _for_tracing(model):
        one, other = _run_eagerly(model, parameters, [[3, 4], [3, 5]]).logits[:, 0]
    if (one - other).norm() > 1e-3 * one.norm():
        raise Unsupported(f"{type(model).__name__} is not a causal language model: its tokens see later ones")


def _tokens_and_positions() -> tuple[torch.Tensor, torch.Tensor]:
    return torch.zeros(_EXAMPLE_ROWS, dtype=torch.int64), torch.arange(_EXAMPLE_ROWS)


def _with_cache(model: Any) -> Program:
    step = _Step(model)
    if private.can_set_attention(model) and step.takes_positions:
        model.set_attn_implementation(attention.IMPLEMENTATION)
    elif not step.recurrence:
        raise Unsupported(f"{type(model).__name__} takes no positions, or has attention of its own")
    states, counters = (step.recurrence.examples, step.recurrence.counters) if step.recurrence else ([], [])
    examples = (*_tokens_and_positions(), torch.arange(_EXAMPLE_PLACES), [*states, *counters])
    any_length = {0: torch.export.Dim.DYNAMIC}
    axes = [*[any_length] * 3, [any_length] * len(states) + [None] * len(counters)]
    with _changed(step.tuned, "attn_temperature_tuning", False), contextlib.ExitStack() as hooks:
        if (scorer := model.get_output_embeddings()) is not None:
            hooks.enter_context(scorer.register_forward_pre_hook(attention.mark_scored))
        return _export(step, examples, axes, unused=len(counters))


def _export(step: _Weightless, examples: tuple[Any, ...], axes: list[Any], unused: int = 0) -> Program:
    """The last `unused` inputs must make no difference, and are left out."""
    traced = runtime.export(step, examples, dynamic_shapes=axes)
    if traced.state:
        raise Unsupported(f"it changes its buffer {min(traced.state)}, which would carry one text into the next")
    program = step.with_parameters(traced)
    method = program.methods["forward"]
    inputs = method.inputs[: len(method.inputs) - unused]
    if any(len(inputs) <= ref.id < len(method.inputs) for ref in walk.references(walk.body(method))):
        raise Unsupported("it counts its tokens itself")
    parameters = Tree("dict", (Tree("leaf"),) * len(inputs), tuple(spec.name for spec in inputs))
    method = dataclasses.replace(method, name=stored.METHOD, inputs=inputs, parameters=parameters, declaration=None)
    return Program({stored.METHOD: method}, program.weights)
