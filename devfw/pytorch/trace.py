"""Getting an ExportedProgram from any callable, including those on which torch.export alone would stumble."""

import contextlib
import inspect
import operator
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram

from devfw.errors import InputError
from devfw.pytorch import private
from devfw.pytorch.calls import ROOT
from devfw.pytorch.functional import quiet_torch
from devfw.pytorch.private import pytree
from devfw.pytorch.values import tensor_from


def _recurrent_shapes(x: torch.Tensor, first_state: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
    states = [first_state] if isinstance(first_state, torch.Tensor) else first_state
    directions = 2 if settings[-2] else 1
    output = x.new_empty((*x.shape[:2], directions * states[0].shape[-1]))
    return output, *(state.new_empty(state.shape) for state in states)


@contextlib.contextmanager
def tracing_mode() -> Iterator[None]:
    """Trace for inference, and without torch's fused transformer ops.

    Recurrent layers stay whole, so tracing needs only their shapes. torch would unroll them, and so fix their length.
    """
    aten = torch.ops.aten
    recurrent = (aten.lstm.input, aten.gru.input, aten.rnn_tanh.input, aten.rnn_relu.input)
    with contextlib.ExitStack() as stack, torch.no_grad(), quiet_torch():
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.enter_context(private.traced_as(recurrent, _recurrent_shapes))
        warnings.filterwarnings("ignore", message=r"The tensor attributes? .*\._flat_weights")
        yield


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except ValueError:  # A function written in C.
        return inspect.signature(lambda *args, **kwargs: None)


def _unless_cache(value: Any) -> Any:
    """A Hugging Face cache of keys and values is no container that export can return."""
    return None if any(kind.__name__.endswith("Cache") for kind in type(value).__mro__) else value


class _Traced(torch.nn.Module):  # type: ignore[misc]
    """Any callable as the `forward` of a module, with its own signature and its owner's weights."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        owner = getattr(function, "__self__", function)
        if isinstance(owner, torch.nn.Module):
            self.add_module(ROOT, owner)

        def forward(*args: Any, **kwargs: Any) -> Any:
            buffers = [(module, *entry) for module in self.modules() for entry in private.own_buffers(module).items()]
            return _with_buffers_kept(buffers, pytree.tree_map(_unless_cache, function(*args, **kwargs)))

        forward.__signature__ = _signature(function)  # type: ignore[attr-defined]
        self.forward = forward


def _with_buffers_kept(buffers: list[tuple[torch.nn.Module, str, Any]], outputs: Any) -> Any:
    """Turn each `self.buffer = value` into a write in place. Below the root module, export would lose it."""
    writes = []
    for module, name, old in buffers:
        new = private.own_buffers(module).get(name)
        if new is old or new is None or old is None:
            continue
        private.own_buffers(module)[name] = old
        if (new.shape, new.dtype) == (old.shape, old.dtype):
            writes.append((old, new.clone()))
        else:
            warnings.warn(f"the buffer {name!r} gets a new shape or type, so later calls will not see it", stacklevel=1)
    if writes:
        outputs = pytree.tree_map_only(torch.Tensor, torch.clone, outputs)
    for old, new in writes:
        old.copy_(new)
    return outputs


def _own_tensor(value: Any) -> Any:
    """Export would take one tensor that is given twice for one input."""
    if isinstance(value, np.ndarray):
        return tensor_from(value)
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _widened(value: Any, sizes: Any) -> Any:
    """An example with each dynamic axis of size 1 repeated."""
    if isinstance(value, torch.Tensor) and sizes is not None:
        for axis, size in sizes.items() if isinstance(sizes, dict) else enumerate(sizes):
            is_dynamic = size is not None and not isinstance(size, int) and size != torch.export.Dim.STATIC
            if is_dynamic and value.shape[axis] == 1:
                value = torch.cat([value, value], axis)
    return value


def _answers_alike(module: torch.nn.Module, exported: ExportedProgram, args: Any, kwargs: Any) -> bool:
    answers = []
    for run in (module, exported.module(check_guards=False)):
        saved = [(buffer, buffer.clone()) for buffer in module.buffers()]
        try:
            answer = pytree.tree_leaves(run(*pytree.tree_map(_own_tensor, args), **kwargs))
            answers.append([torch.as_tensor(leaf).clone() for leaf in answer if leaf is not None])
        finally:
            for buffer, value in saved:
                buffer.copy_(value)
    return len(answers[0]) == len(answers[1]) and all(
        a.shape == b.shape and torch.allclose(a, b, 1e-3, 1e-3, equal_nan=True) for a, b in zip(*answers, strict=True)
    )


def _export_dynamic(module: _Traced, given: inspect.BoundArguments, args: Any, kwargs: Any, shapes: Any) -> Any:
    """Left to itself, export fixes every axis that has size 1 in the example."""
    by_position = list(shapes) if isinstance(shapes, tuple | list) else None
    examples = given.arguments if by_position is None else list(given.arguments.values())
    wide = private.map_with_shapes(_widened, examples, by_position or shapes)
    if all(map(operator.is_, pytree.tree_leaves(wide), pytree.tree_leaves(examples))):
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    try:
        with private.sizes_of_one_stay_dynamic():
            return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, strict=False)
    except (private.user_error(), ValueError):
        # Some of torch's own ops still ask whether a size is 1. A wider example avoids that, but would also avoid a
        # branch that the model has for size 1, so the real example must confirm the graph.
        replacements = dict(zip(map(id, pytree.tree_leaves(examples)), pytree.tree_leaves(wide), strict=True))
        wide_args, wide_kwargs = pytree.tree_map(lambda leaf: replacements[id(leaf)], (args, kwargs))
        exported = torch.export.export(module, wide_args, wide_kwargs, dynamic_shapes=shapes, strict=False)
        if not _answers_alike(module, exported, args, kwargs):
            raise
        return exported


def trace(function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], dynamic_shapes: Any) -> ExportedProgram:
    """Call this within `tracing_mode`."""
    module, signature = _Traced(function), _signature(function)
    args = tuple(args) if isinstance(args, tuple | list) else () if args is None else (args,)
    # Keywords in the order of the signature can also be given by position later.
    kwargs = {name: kwargs[name] for name in (*signature.parameters, *kwargs) if name in kwargs}
    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    args, kwargs = pytree.tree_map(_own_tensor, (args, kwargs))
    try:
        given = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"the example arguments do not fit the model: {error}") from error
    if not dynamic_shapes:
        return torch.export.export(module, args, kwargs, strict=False)
    return _export_dynamic(module, given, args, kwargs, dynamic_shapes)
