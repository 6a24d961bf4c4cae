"""From a PyTorch module to a Program, through torch.export."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from devfw.errors import Error, InputError, Unsupported
from devfw.frontends.torch_calls import ROOT
from devfw.frontends.torch_functional import quiet_torch
from devfw.frontends.torch_program import program_of
from devfw.frontends.torch_values import tensor_from
from devfw.program import Program


def export(module: Any, args: Any, kwargs: Any = None, *, dynamic_shapes: Any = None) -> Program:
    """Trace a module, one of its methods or a plain function on example arguments, and copy its weights.

    To get several methods that share weights and state, give `args` as a dict from method name to examples. `kwargs`
    and `dynamic_shapes` are then such dicts too.
    """
    if isinstance(module, ExportedProgram):
        return from_exported({"forward": module})
    if not isinstance(args, Mapping):
        args, kwargs, dynamic_shapes = ({"forward": part} for part in (args, kwargs, dynamic_shapes))
    kwargs, dynamic_shapes = kwargs or {}, dynamic_shapes or {}
    if not args or not all(
        isinstance(part, Mapping) and part.keys() <= args.keys() for part in (kwargs, dynamic_shapes)
    ):
        raise InputError("with a dict of methods as args, kwargs and dynamic_shapes must be dicts by method name too")
    functions = {name: _method_of(module, name) for name in args}
    with _explained_failure(), _tracing_mode(oblivious=any(shapes is not None for shapes in dynamic_shapes.values())):
        methods = {
            name: _trace(function, args[name], kwargs.get(name) or {}, dynamic_shapes.get(name))
            for name, function in functions.items()
        }
        dims = [leaf for leaf in pytree.tree_leaves(dynamic_shapes) if isinstance(leaf, torch.export.Dim)]
        return program_of(methods, {dim.__name__: dim.min for dim in dims})


def from_exported(methods: Mapping[str, ExportedProgram]) -> Program:
    """A program with these methods. A tensor that several of them hold is stored once."""
    with _explained_failure():
        return program_of(methods, {})


def _method_of(module: Any, name: str) -> Callable[..., Any]:
    function = module if name == "forward" else getattr(module, str(name), None)
    if not callable(function):
        raise InputError(
            f"{type(module).__name__} has no method {name!r} to export. Give a module and a tuple of example "
            "arguments, with keyword arguments in kwargs. A dict as args names several methods."
        )
    return function  # type: ignore[no-any-return]


@contextlib.contextmanager
def _explained_failure() -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:
        raise Unsupported(
            f"torch.export cannot trace the model with these arguments. If the model branches on data, "
            f'try torch.compile(model, backend="devfw").\n{type(error).__name__}: {error}'
        ) from error


@contextlib.contextmanager
def _tracing_mode(*, oblivious: bool) -> Iterator[None]:
    """`oblivious` lets a size that is 1 in the example stay dynamic. torch's fused transformer ops are opaque."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with torch.no_grad(), shape_config.patch(backed_size_oblivious=oblivious), quiet_torch():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)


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
            return pytree.tree_map(_unless_cache, function(*args, **kwargs))

        forward.__signature__ = _signature(function)  # type: ignore[attr-defined]
        self.forward = forward


def _own_tensor(value: Any) -> Any:
    """Export would take one tensor that is given twice for one input."""
    if isinstance(value, np.ndarray):
        return tensor_from(value)
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _trace(function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any], dynamic_shapes: Any) -> ExportedProgram:
    module, signature = _Traced(function), _signature(function)
    args = tuple(args) if isinstance(args, tuple | list) else () if args is None else (args,)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise InputError(f"the example arguments do not fit the model: {error}") from error
    # Keywords in the order of the signature can also be given by position later.
    kwargs = {name: kwargs[name] for name in (*signature.parameters, *kwargs) if name in kwargs}
    if isinstance(dynamic_shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        dynamic_shapes = dynamic_shapes.dynamic_shapes(module, args, kwargs)
    args, kwargs = pytree.tree_map(_own_tensor, (args, kwargs))
    return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
