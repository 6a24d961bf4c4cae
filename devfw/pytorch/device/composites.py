"""Ops that the device takes at another grain than torch would give them: whole where that is cheaper, or in parts."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devfw.lowering.aten.generator import DRAWING
from devfw.pytorch import private
from devfw.pytorch.device.recorder import Recorder
from devfw.pytorch.functional import bound_arguments

aten = torch.ops.aten
Kernel = Callable[..., Any]

_ATTENTION = aten.scaled_dot_product_attention.default
_FUSED_ATTENTION = private.aten("_scaled_dot_product_fused_attention_overrideable")
_WHOLE = (
    aten.linear.default,
    aten.matmul.default,
    aten.layer_norm.default,
    aten.group_norm.default,
    aten.rms_norm.default,
)

_attend, _attend_with_dropout = Recorder(_ATTENTION, str(_ATTENTION)), Recorder(_ATTENTION, DRAWING + str(_ATTENTION))


def _attention(*args: Any, **kwargs: Any) -> Any:
    return (_attend_with_dropout if len(args) > 4 and args[4] else _attend)(*args, **kwargs)


def _attention_in_parts(*args: Any, **kwargs: Any) -> Any:
    """For autograd and for tracers. The fused op keeps no matrix of scores for its backward pass."""
    query, keys, values, mask, dropout, is_causal, scale, _ = bound_arguments(_ATTENTION, args, kwargs).values()
    is_regular = all(x.ndim == 4 and x.numel() and x.shape[:2] == query.shape[:2] for x in (query, keys, values))
    is_masked_plainly = mask is None or not (is_causal or mask.requires_grad)
    if dropout or not (is_regular and is_masked_plainly) or private.is_transformed():
        return private.in_parts(_ATTENTION, *args, **kwargs)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf).to(query.dtype)
    return _FUSED_ATTENTION(query, keys, values, mask, 0.0, is_causal, False, scale=scale)[0]


def _batch_norm(x: Any, weight: Any, bias: Any, mean: Any, variance: Any, is_training: bool, *rates: float) -> Any:
    """Its schema does not say that it updates the running statistics."""
    if mean is None:
        return private.aten("_native_batch_norm_legit", "no_stats")(x, weight, bias, is_training, *rates)
    if is_training:
        return private.aten("_native_batch_norm_legit")(x, weight, bias, mean, variance, True, *rates)
    return private.aten("_native_batch_norm_legit_no_training")(x, weight, bias, mean, variance, *rates)


def _gates(inputs: Any, hidden: Any, input_bias: Any, hidden_bias: Any) -> tuple[Any, Any]:
    return (inputs, hidden) if input_bias is None else (inputs + input_bias, hidden + hidden_bias)


def _lstm_cell(inputs: Any, hidden: Any, cell: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    entering, kept, candidate, shown = torch.add(*_gates(inputs, hidden, input_bias, hidden_bias)).chunk(4, 1)
    cell = kept.sigmoid() * cell + entering.sigmoid() * candidate.tanh()
    return shown.sigmoid() * cell.tanh(), cell, None


def _gru_cell(inputs: Any, hidden: Any, state: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    ours, theirs = (gates.chunk(3, 1) for gates in _gates(inputs, hidden, input_bias, hidden_bias))
    reset, kept = (ours[0] + theirs[0]).sigmoid(), (ours[1] + theirs[1]).sigmoid()
    return torch.lerp((ours[2] + reset * theirs[2]).tanh(), state, kept), None


# torch expects a fused kernel of every device but the CPU. Autograd follows the ops of these.
_CELLS = {private.aten("_thnn_fused_lstm_cell"): _lstm_cell, private.aten("_thnn_fused_gru_cell"): _gru_cell}
KERNELS: dict[Any, Kernel] = {op: Recorder(op, str(op)) for op in _WHOLE}
KERNELS |= {_ATTENTION: _attention, aten.native_batch_norm.default: _batch_norm} | _CELLS


def _whole_unless_watched(whole: Kernel, in_parts: Kernel, keys: Any, *args: Any, **kwargs: Any) -> Any:
    needs_gradients = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)
    return (in_parts if needs_gradients or private.is_watched(keys) else whole)(*args, **kwargs)


def above_autograd() -> Iterator[tuple[Any, Kernel]]:
    """Each takes the dispatcher's keys first."""
    for op in _WHOLE:
        yield op, functools.partial(_whole_unless_watched, KERNELS[op], functools.partial(private.in_parts, op))
    yield _ATTENTION, functools.partial(_whole_unless_watched, _attention, _attention_in_parts)
    for op, cell in _CELLS.items():
        yield op, functools.partial(_whole_unless_watched, cell, cell)
