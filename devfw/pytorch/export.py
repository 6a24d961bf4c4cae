"""From a PyTorch module to a Program, through torch.export."""

import contextlib
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

from devfw.errors import Error, InputError, Unsupported
from devfw.program import Program
from devfw.pytorch.declaration import declaration_of
from devfw.pytorch.examples import Example, signature_of
from devfw.pytorch.private import pytree
from devfw.pytorch.program import program_of
from devfw.pytorch.shapes import AUTO, trace_with_shapes
from devfw.pytorch.state import State
from devfw.pytorch.trace import Trace, tracing_mode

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
    elif isinstance(dynamic_shapes, str):
        dynamic_shapes = dict.fromkeys(args, dynamic_shapes)
    kwargs, dynamic_shapes = kwargs or {}, dynamic_shapes or {}
    if not args or not all(
        isinstance(part, Mapping) and part.keys() <= args.keys() for part in (kwargs, dynamic_shapes)
    ):
        raise InputError("with a dict of methods as args, kwargs and dynamic_shapes must be dicts by method name too")
    functions = {name: _method_of(module, name) for name in args}
    with _turn, _explained_failure(), tracing_mode():
        examples = {name: Example.of(functions[name], args[name], kwargs.get(name) or {}) for name in args}
        shapes = {name: _plain(dynamic_shapes.get(name), example) for name, example in examples.items()}
        traces = _traces({name: example.copy() for name, example in examples.items()}, State(module), shapes)
        dims = [leaf for leaf in pytree.tree_leaves(dynamic_shapes) if isinstance(leaf, torch.export.Dim)]
        return program_of(traces, {dim.__name__: dim.min for dim in dims})


def _plain(shapes: Any, example: Example) -> Any:
    """`dynamic_shapes` as "auto", or nested like `example.by_name`."""
    if isinstance(shapes, torch.export.ShapesCollection | torch.export.AdditionalInputs):
        shapes = shapes.dynamic_shapes(example.function, example.args, example.kwargs)
    if isinstance(shapes, dict):
        parameters = signature_of(example.function).parameters.values()
        starred = next((each.name for each in parameters if each.kind is each.VAR_KEYWORD), None)
        if starred in shapes and starred not in example.by_name:
            return {name: entry for name, entry in shapes.items() if name != starred} | (shapes[starred] or {})
    if shapes and shapes != AUTO and not isinstance(shapes, dict | tuple | list):
        raise Unsupported(f'dynamic_shapes must be "auto", or a dict or tuple like the arguments, not {shapes!r}')
    return shapes


def _traces(examples: Mapping[str, Example], state: State, shapes: Mapping[str, Any]) -> dict[str, Trace]:
    while True:  # A trace shows which attributes are state, and the next one can then follow them.
        traces = {name: trace_with_shapes(example, state, shapes[name]) for name, example in examples.items()}
        if not state.lend_more([trace.exported for trace in traces.values()]):
            break
    state.check_lost(list(examples.values()), [path for trace in traces.values() for path in trace.notes.lost])
    for name, trace in traces.items():
        trace.declaration = declaration_of(trace, state)
        if trace.notes.changes_containers:
            message = f"{name} changes a list, dict or dataclass among its arguments, but the compiled one will not."
            warnings.warn(f"{message} It changes only tensors in place.", stacklevel=4)
    return traces


def from_exported(methods: Mapping[str, ExportedProgram]) -> Program:
    """A program with these methods. A tensor that several of them hold is stored once."""
    with _turn, _explained_failure(), tracing_mode():
        return program_of({name: Trace(exported) for name, exported in methods.items()}, {})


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
        raise Unsupported(f"{_cause(error)}\n{type(error).__name__}: {_without_advice(error)}") from error


def _cause(error: Exception) -> str:
    kind = getattr(getattr(error, "error_type", None), "name", "")
    if kind == "CONSTRAINT_VIOLATION" or isinstance(error, ConstraintViolationError):
        return 'the model, or the example, does not allow these dynamic_shapes. "auto" frees the sizes that it allows.'
    if kind == "INVALID_INPUT" and re.search("dynamic.shape", str(error)):
        return "dynamic_shapes is malformed."
    return "torch.export cannot trace the model with these arguments."


def _without_advice(error: Exception) -> str:
    """torch ends its messages by suggesting another of its own functions."""
    return str(error).partition("\n\nThe error above occurred when calling")[0]
