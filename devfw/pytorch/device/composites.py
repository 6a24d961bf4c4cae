"""Ops that torch would take apart above the device, and that are cheaper to record whole. Batch norm, which lies."""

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


KERNELS: dict[Any, Kernel] = {op: Recorder(op, str(op)) for op in _WHOLE}
KERNELS |= {_ATTENTION: _attention, aten.native_batch_norm.default: _batch_norm}


def _whole_unless_watched(whole: Kernel, in_parts: Kernel, keys: Any, *args: Any, **kwargs: Any) -> Any:
    needs_gradients = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)
    return (in_parts if needs_gradients or private.is_watched(keys) else whole)(*args, **kwargs)


def above_autograd() -> Iterator[tuple[Any, Kernel]]:
    """Each takes the dispatcher's keys first."""
    for op in _WHOLE:
        yield op, functools.partial(_whole_unless_watched, KERNELS[op], functools.partial(private.in_parts, op))
    yield _ATTENTION, functools.partial(_whole_unless_watched, _attention, _attention_in_parts)
