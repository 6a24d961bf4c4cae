"""Getting an ExportedProgram from any callable, including those on which torch.export alone would stumble."""

import contextlib
import functools
import itertools
import operator
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind

from devfw.errors import Unsupported
from devfw.program import Declaration
from devfw.pytorch import branches, private, records
from devfw.pytorch.calls import ROOT
from devfw.pytorch.examples import Answer, Example, returnable
from devfw.pytorch.functional import quiet_torch
from devfw.pytorch.private import pytree
from devfw.pytorch.state import State

LENT = "_devfw_lent_"  # Begins the name of a buffer that stands for a plain attribute. Slashes part its path.


def _recurrent_shapes(x: torch.Tensor, first_state: Any, *settings: Any) -> tuple[torch.Tensor, ...]:
    states = [first_state] if isinstance(first_state, torch.Tensor) else first_state
    directions = 2 if settings[-2] else 1
    output = x.new_empty((*x.shape[:2], directions * states[0].shape[-1]))
    return output, *(state.new_empty(state.shape) for state in states)


def _one_hot_shape(indices: torch.Tensor, classes: Any = -1) -> torch.Tensor:
    """torch would insist on knowing a number of classes that comes from the data."""
    if classes == -1:
        classes = indices.new_empty(()).item()
    return indices.new_empty((*indices.shape, classes))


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
        stack.enter_context(private.traced_as([aten.one_hot.default], _one_hot_shape))
        stack.enter_context(private.unlogged_failures())
        stack.enter_context(private.pooling_of_any_size())
        yield


class _Traced(torch.nn.Module):  # type: ignore[misc]
    """Any callable as the `forward` of a module, with its own signature and its owner's weights and state."""

    def __init__(self, example: Example, state: State) -> None:
        super().__init__()
        function = example.function
        self.notes = _Notes()
        owner = getattr(function, "__self__", function)
        if isinstance(owner, torch.nn.Module):
            self.add_module(ROOT, owner)
        names = {path: LENT + path.replace(".", "/") for path in state.lent}
        for path, name in names.items():
            self.register_buffer(name, state.lent[path])

        def forward(*args: Any, **kwargs: Any) -> Any:
            lent = {path: getattr(self, name) for path, name in names.items()}
            call = functools.partial(self.notes.call, function, *records.unpacked((args, kwargs)))
            outputs, self.notes.lost = state.traced(call, lent, set(map(id, self.buffers())))
            return outputs

        forward.__signature__ = example.signature  # type: ignore[attr-defined]
        self.forward = forward


def _shapes(leaves: Sequence[Any]) -> list[Any]:
    """Without comparing symbolic sizes, which would add guards. Tracing may rename those, but keeps their values."""
    sizes = (
        (*leaf.shape, *leaf.stride())
        for leaf in leaves
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided
    )
    return [[size.node.hint if isinstance(size, torch.SymInt) else size for size in each] for each in sizes]


class _Notes:
    """What a call does that leaves no mark in its graph."""

    def __init__(self) -> None:
        self.comparisons: list[branches.Comparison] = []
        self.changes_containers = False
        self.lost: list[str] = []  # The attributes whose changes are not kept as state.

    def call(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        before, structure = pytree.tree_flatten(records.packed((args, kwargs)))
        shapes = _shapes(before)
        try:
            with branches.assumed_comparisons() as self.comparisons:
                result = function(*args, **kwargs)
        except private.data_errors() as error:  # On its way out through torch, it would have the graph printed.
            frames = traceback.extract_tb(error.__traceback__)
            last = next(frame for frame in reversed(frames) if not branches.is_library(frame.filename, ["torch"]))
            raise Unsupported(
                f"torch.export cannot trace the model, because it branches on data, at {last.filename}:{last.lineno}:\n"
                f'  {last.line}\nUse torch.cond there, or torch.compile(model, backend="devfw").'
            ) from error
        if _shapes(before) != shapes:
            raise Unsupported(
                "the model changes the shape of an input in place. Write `x = x.t()` for `x.t_()`, and so on."
            )
        after, new_structure = pytree.tree_flatten(records.packed((args, kwargs)))
        self.changes_containers = structure != new_structure or any(map(operator.is_not, before, after))
        return returnable(result)


@dataclass
class Trace:
    """One exported method. It stands for its function at the sizes where its conditions hold.

    `branches` are the conditions of the model's own code, and `guards` those of libraries. `harmless` lists the sizes
    of 0 and 1 at which a branch may fail.
    """

    exported: ExportedProgram
    example: Any = None
    notes: _Notes = field(default_factory=_Notes)
    harmless: set[tuple[sympy.Symbol, int]] = field(default_factory=set)
    declaration: Declaration | None = None

    @property
    def inputs(self) -> list[Any]:
        """The traced value of each leaf of the arguments."""
        nodes = self.exported.graph.find_nodes(op="placeholder")
        return [
            spec.arg.value if isinstance(spec.arg, ConstantArgument) else node.meta.get("val")
            for spec, node in zip(self.exported.graph_signature.input_specs, nodes, strict=True)
            if spec.kind == InputKind.USER_INPUT
        ]

    @functools.cached_property
    def branches(self) -> Sequence[sympy.Basic]:
        comparisons = itertools.chain(self.notes.comparisons, branches.implied_comparisons(self.exported.graph))
        unguarded = [comparison.condition() for comparison in comparisons] if self.example else self._saved_guards()
        return [condition for condition in (*branches.guards(self.inputs)[0], *unguarded) if condition.free_symbols]

    def _saved_guards(self) -> list[sympy.Basic]:
        """Those of a program that was loaded, and so has forgotten whose they were."""
        if any(branches.guards(self.inputs)):
            return []
        args, kwargs = pytree.tree_unflatten(self.inputs, self.exported.call_spec.in_spec)
        names = self.exported.module_call_graph[0].signature.forward_arg_names or ()
        values = private.saved_guards(self.exported, dict(zip(names, args, strict=False)) | kwargs)
        conditions = [value.node.expr for value in values if isinstance(value, torch.SymBool)]
        return [condition for condition in conditions if not branches.only_excludes_one(condition)]

    @property
    def guards(self) -> Sequence[sympy.Basic]:
        return branches.guards(self.inputs)[1]

    @property
    def symbols(self) -> dict[sympy.Symbol, int]:
        """The sizes that vary, each with its value in the example."""
        sizes = (size for value in self.inputs for size in getattr(value, "shape", ()))
        nodes = (size.node for size in sizes if isinstance(size, torch.SymInt))
        return {node.expr: node.hint for node in nodes if node.expr.is_Symbol}

    @property
    def pinned(self) -> set[sympy.Symbol]:
        """The sizes that cannot grow from the example's 1, and that torch has left symbolic all the same."""
        values, conditions = self.symbols, (*self.branches, *self.guards)
        known = [condition for condition in conditions if condition.free_symbols <= values.keys()]
        ones = [symbol for symbol, size in values.items() if size == 1]

        def can_grow(symbols: list[sympy.Symbol]) -> bool:
            return any(all(branches.holds(each, values | dict.fromkeys(symbols, n)) for each in known) for n in (2, 3))

        equal = [each.free_symbols for each in known if isinstance(each, sympy.Eq)]
        return {one for one in ones if not can_grow([s for s in ones if s == one or {s, one} in equal])}

    def answer(self, example: Example) -> Answer:
        """What the graph gives in torch, with no check of sizes, and on copies of its state."""
        module = self.exported.module(check_guards=False)
        module.validate_inputs = False
        for part in module.modules():
            for name, value in (*part.named_buffers(recurse=False), *vars(part).items()):
                if type(value) is torch.Tensor:
                    setattr(part, name, value.clone())
        return example.answer(module)


def trace(example: Example, state: State, dynamic_shapes: Any) -> Trace:
    """Call this within `tracing_mode`."""
    module = _Traced(example, state)
    exported = torch.export.export(module, example.args, example.kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    return Trace(exported, example, module.notes)
