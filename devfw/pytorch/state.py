"""What a function keeps between calls, in buffers and in plain attributes.

Export follows only a buffer that is changed in place. So any other tensor that changes is lent to it as a buffer, and
each assignment becomes a write in place.
"""

import collections
import contextlib
import functools
import inspect
import sys
import types
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram

from devfw.errors import Unsupported
from devfw.pytorch import private
from devfw.pytorch.examples import Answer, Example, alike
from devfw.pytorch.functional import identity, named_arguments, storage_of
from devfw.pytorch.private import pytree

_CLOSED = {*sys.stdlib_module_names, "torch", "numpy", "devfw"}  # Their objects hold no state of a model's.
_PLAIN = (torch.Tensor, torch.nn.Parameter)  # A subclass may have no storage of its own.
_TURNS = 3  # A first call may fill a cache, so it takes two more to see whether anything goes on changing.


def _tables(value: Any) -> list[Any]:
    """The dicts and lists in which `value` holds others."""
    if isinstance(value, dict | list | collections.deque):
        return [value]
    if isinstance(value, torch.nn.Module):
        return [vars(value), *private.tables_of(value)]
    if isinstance(value, torch.Tensor | types.ModuleType) or not isinstance(getattr(value, "__dict__", None), dict):
        return []
    is_open = isinstance(value, types.SimpleNamespace) or type(value).__module__.partition(".")[0] not in _CLOSED
    return [vars(value)] if is_open else []


def _entries(table: Any) -> list[tuple[Any, Any]]:
    return list(table.items() if isinstance(table, dict) else enumerate(table))


def _holds_values(tensor: torch.Tensor) -> bool:
    return type(tensor) in _PLAIN and tensor.layout == torch.strided and not tensor.is_meta


class _Walk:
    """The `leaves` that lie under `root`, by path. Those in `replacements` give way to them until `undo`."""

    def __init__(self, root: Any, replacements: Mapping[str, Any]) -> None:
        self.leaves: dict[str, Any] = {}
        self.parameters: set[torch.Tensor] = set()
        self._replacements = replacements
        self._saved: dict[int, tuple[Any, list[tuple[Any, Any]]]] = {}
        self._visit(root, "")

    def _visit(self, value: Any, path: str) -> Any:
        if isinstance(value, tuple):
            items = [self._visit(item, f"{path}.{position}") for position, item in enumerate(value)]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if inspect.isroutine(value) or isinstance(value, functools.partial):  # Hooks and patches are made anew at will.
            return value
        if not (tables := _tables(value)):
            self.leaves[path] = self._replacements.get(path, value)
            return self.leaves[path]
        if isinstance(value, torch.nn.Module):
            self.parameters.update(filter(_holds_values, torch.nn.Module.parameters(value, recurse=False)))
        for table in tables:
            if id(table) not in self._saved:
                self._saved[id(table)] = table, _entries(table)
                for key, item in _entries(table):
                    if isinstance(value, torch.nn.Module) and private.is_bookkeeping(key):
                        self._keep_for_undo(item, tables)
                    elif (new := self._visit(item, f"{path}.{key}".removeprefix("."))) is not item:
                        table[key] = new
        return value

    def _keep_for_undo(self, item: Any, walked: Sequence[Any]) -> None:
        """Hooks are no state. But one that a first call installs must go with the flag that says it is there."""
        if isinstance(item, dict) and not any(item is table for table in walked):
            self._saved.setdefault(id(item), (item, _entries(item)))

    def undo(self) -> None:
        for table, entries in self._saved.values():
            if [(key, id(item)) for key, item in _entries(table)] != [(key, id(item)) for key, item in entries]:
                table.clear()
                if isinstance(table, dict):
                    for key, item in entries:
                        table[key] = item
                else:
                    table.extend(item for _, item in entries)


def _root(function: Callable[..., Any]) -> Any:
    if not inspect.isfunction(function):
        return getattr(function, "__self__", function)
    code = function.__code__
    variables = {name: function.__globals__.get(name) for name in code.co_names}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            variables[name] = cell.cell_contents
    return {name: value for name, value in variables.items() if _tables(value)}


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    def is_same(old: Any, new: Any) -> bool:
        return old is new or (type(old) is type(new) and isinstance(old, int | float | str) and old == new)

    return [path for path in {**before, **after} if not is_same(before.get(path, ...), after.get(path, ...))]


def _fits(old: Any, new: Any) -> bool:
    are_tensors = isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)
    return are_tensors and (old.shape, old.dtype) == (new.shape, new.dtype)


def _written_constants(exported: ExportedProgram) -> Iterator[torch.Tensor]:
    """The plain tensors that the graph writes to, directly or through views."""
    targets = exported.graph_signature.inputs_to_lifted_tensor_constants
    storages = {
        storage_of(node.meta["val"]): exported.constants[targets[node.name]]
        for node in exported.graph.find_nodes(op="placeholder")
        if node.name in targets
        and type(exported.constants[targets[node.name]]) in _PLAIN
        and node.meta["val"].layout == torch.strided
    }
    for graph in (module.graph for module in exported.graph_module.modules()) if storages else ():
        for node in (node for node in graph.nodes if isinstance(node.target, private.OpOverload)):
            pairs = zip(private.schema(node.target).arguments, named_arguments(node).values(), strict=True)
            for written in pytree.tree_leaves([value for parameter, value in pairs if parameter.is_write]):
                if written is not None and (storage := storage_of(written.meta["val"])) in storages:
                    yield storages[storage]


class State:
    """`lent` holds the plain tensors that are state, by path. It grows as traces show more of them."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.lent: dict[str, torch.Tensor] = {}
        self._root = _root(function)
        self._assigned: dict[str, torch.Tensor] = {}

    @contextlib.contextmanager
    def _holding(self, values: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        walk = _Walk(self._root, values)
        try:
            yield walk.leaves
        finally:
            walk.undo()

    @contextlib.contextmanager
    def parameters_restored(self) -> Iterator[None]:
        """A real call may write to them, as RWKV's first one does."""
        saved = [(parameter, parameter.detach().clone()) for parameter in _Walk(self._root, {}).parameters]
        try:
            yield
        finally:
            for parameter, value in saved:
                if not torch.equal(parameter, value):
                    parameter.data = value

    def _leaves(self) -> dict[str, Any]:
        return _Walk(self._root, {}).leaves

    def _copies(self) -> dict[str, torch.Tensor]:
        tensors = {path: leaf for path, leaf in self._leaves().items() if type(leaf) is torch.Tensor}
        copies = {id(tensor): tensor.clone() for tensor in tensors.values()}
        return {path: copies[id(tensor)] for path, tensor in tensors.items()}

    def trial(self, example: Example) -> Answer:
        """The function's answer to a first call, which leaves no mark on it."""
        with self.parameters_restored(), self._holding(self._copies()):
            return example.answer()

    def traced(
        self, call: Callable[[], Any], lent: Mapping[str, torch.Tensor], buffers: Collection[int]
    ) -> tuple[Any, list[str]]:
        """Make `call` within a trace, and give its outputs with the paths of the changes that no buffer can hold.

        `lent` has the stand-ins for `self.lent`, and `buffers` the ids of all that the trace has for buffers.
        """
        writes, lost = [], []
        with self._holding(lent) as before:
            outputs, after = call(), self._leaves()
        for path in _changes(before, after):
            old, new = before.get(path), after.get(path)
            if not _fits(old, new):
                lost.append(path)
            elif id(old) in buffers:
                writes.append((old, new.clone()))  # type: ignore[union-attr]
            else:
                self._assigned[path] = old
        if writes:
            outputs = pytree.tree_map_only(torch.Tensor, torch.clone, outputs)
        for old, new in writes:
            old.copy_(new)  # type: ignore[union-attr]
        return outputs, lost

    def lend_more(self, traces: Collection[ExportedProgram]) -> bool:
        """Whether these traces took some state for a constant. What none of them reads, as in weight_norm, is none."""
        constants = [value for exported in traces for value in exported.constants.values()]
        read = {identity(tensor) for tensor in constants if type(tensor) in _PLAIN}
        found = {path: old.detach().clone() for path, old in self._assigned.items() if identity(old) in read}
        if written := {identity(tensor) for exported in traces for tensor in _written_constants(exported)}:
            tensors = {path: leaf for path, leaf in self._leaves().items() if isinstance(leaf, torch.Tensor)}
            found = {path: tensor for path, tensor in tensors.items() if identity(tensor) in written} | found
        count = len(self.lent)
        self.lent = found | self.lent
        return len(self.lent) > count

    def check_lost(self, examples: Sequence[Example], lost: Sequence[str]) -> None:
        """Refuse if answers depend on a change that is not kept. Many such changes only fill a cache, or keep a log."""
        if not lost:
            return
        names = ", ".join(map(repr, list(dict.fromkeys(lost))[:4]))
        calls = [example.varied(turn) for turn in range(_TURNS) for example in examples]
        with self.parameters_restored(), self._holding(self._copies()):
            history = [(call.answer(), self._leaves()) for call in calls]
        values, is_certain = self._copies(), True
        with self.parameters_restored():
            for call, (expected, _) in zip(calls, history, strict=True):
                with self._holding(values):
                    answer, now = call.answer(), self._leaves()
                if answer is not None and not alike(answer, expected):
                    raise Unsupported(
                        f"the model keeps state in {names}, which devfw cannot follow. State must be a tensor from "
                        "the start, and keep its shape and type: give it such a first value, or make it an argument. "
                        "If only a first call changes it, call the model once beforehand."
                    )
                is_certain &= answer is not None
                values = {path: old if path in lost else now.get(path, old) for path, old in values.items()}
        earlier, last = history[-1 - len(examples)][1], history[-1][1]
        if not is_certain or any(not _fits(earlier.get(path), last.get(path)) for path in _changes(earlier, last)):
            message = f"the model changes {names} when it is called, but the compiled one will not."
            warnings.warn(message, stacklevel=4)
