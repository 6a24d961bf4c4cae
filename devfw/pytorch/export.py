"""From a PyTorch module to a Program, through torch.export."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from devfw.errors import Error, InputError, Unsupported
from devfw.program import Program
from devfw.pytorch.private import pytree
from devfw.pytorch.program import program_of
from devfw.pytorch.trace import trace, tracing_mode

_turn = threading.RLock()  # torch traces through global state, so threads must take turns.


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
    with _turn, _explained_failure(), tracing_mode():
        methods = {
            name: trace(function, args[name], kwargs.get(name) or {}, dynamic_shapes.get(name))
            for name, function in functions.items()
        }
        dims = [leaf for leaf in pytree.tree_leaves(dynamic_shapes) if isinstance(leaf, torch.export.Dim)]
        return program_of(methods, {dim.__name__: dim.min for dim in dims})


def from_exported(methods: Mapping[str, ExportedProgram]) -> Program:
    """A program with these methods. A tensor that several of them hold is stored once."""
    with _turn, _explained_failure():
        return program_of(methods, {})


def _method_of(module: Any, name: str) -> Callable[..., Any]:
    if isinstance(module, torch.jit.ScriptModule):
        raise Unsupported("torch.export cannot trace a TorchScript module. Give the module that it was made from.")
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
