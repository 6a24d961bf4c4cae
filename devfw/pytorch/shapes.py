"""Getting torch.export to leave sizes free, including those that are 1 in the example."""

import contextlib
import itertools
import warnings
from collections.abc import Collection, Iterator
from typing import Any

import sympy
import torch
from torch.export import Dim

from devfw.pytorch import private, records
from devfw.pytorch.branches import holds
from devfw.pytorch.examples import Example, alike
from devfw.pytorch.state import State
from devfw.pytorch.trace import Trace, trace

AUTO = "auto"
Axis = tuple[int, int]  # The position of a tensor among the example's leaves, and one of its axes.


def trace_with_shapes(example: Example, state: State, shapes: Any) -> Trace:
    if not shapes:
        return trace(example, state, None)
    found = _trace_auto(example, state) if shapes == AUTO else _trace_declared(example, state, shapes)
    found.harmless = {case for case in _small_branches(found) if _is_harmless(found, state, *case)}
    return found


def _axes(example: Example) -> dict[Axis, int]:
    tensors = ((position, leaf) for position, leaf in enumerate(example.leaves) if isinstance(leaf, torch.Tensor))
    return {(position, axis): size for position, leaf in tensors for axis, size in enumerate(leaf.shape)}


def _widened(example: Example, axes: Collection[Axis]) -> Example:
    leaves = example.leaves
    for position, axis in axes:
        leaves[position] = torch.cat([leaves[position]] * 2, axis)
    return example.with_leaves(leaves)


def _stands_for(found: Trace, example: Example, state: State) -> bool:
    """Whether the graph gives the function's own answers, for an example that it was not traced on."""

    def agrees(case: Example) -> bool:
        with state.parameters_restored():  # The graph holds the module's own.
            traced = found.answer(case)
        return alike(state.trial(case), traced)

    return all(agrees(example.varied(turn)) for turn in range(2))


def _takes(wide: Trace, example: Example, state: State) -> bool:
    """Whether the trace of a widened example would let the real one through its checks, and answer it rightly."""
    sizes = {
        size.node.expr: actual
        for traced, leaf in zip(wide.inputs, example.leaves, strict=True)
        for size, actual in zip(getattr(traced, "shape", [traced]), getattr(leaf, "shape", [leaf]), strict=True)
        if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol
    }
    broken = [
        each.free_symbols for each in wide.branches if each.free_symbols <= sizes.keys() and not holds(each, sizes)
    ]
    excused = all(len(symbols) == 1 and _is_harmless(wide, state, min(symbols), 1) for symbols in broken)
    return excused and _stands_for(wide, example, state)


def _improves(wide: Trace, narrow: Trace, example: Example, state: State) -> bool:
    """An axis must not grow at the cost of state that has its size."""
    return set(wide.notes.lost) <= set(narrow.notes.lost) and _takes(wide, example, state)


def _declared_ones(examples: Any, shapes: Any) -> list[Axis]:
    """The dynamic axes of size 1. What is malformed is passed over, for export to report."""
    ones: list[Axis] = []
    positions = itertools.count()

    def note(value: Any, sizes: Any) -> None:
        position = next(positions)
        by_axis = dict(enumerate(sizes)) if isinstance(sizes, list | tuple) else sizes
        for axis, size in enumerate(getattr(value, "shape", ())) if isinstance(by_axis, dict) else ():
            if size == 1 and not isinstance(by_axis.get(axis), int | None) and by_axis[axis] != Dim.STATIC:
                ones.append((position, axis))

    private.map_with_shapes(note, examples, shapes)
    return ones


def _trace_declared(example: Example, state: State, shapes: Any) -> Trace:
    """Left to itself, export fixes every axis that has size 1 in the example."""
    examples = list(example.by_name.values()) if isinstance(shapes, tuple | list) else example.by_name
    shapes = records.packed_shapes(examples, list(shapes) if isinstance(shapes, tuple) else shapes)
    ones = _declared_ones(examples, shapes)
    if not ones:
        return trace(example, state, shapes)
    try:
        with private.sizes_of_one_stay_dynamic():
            narrow = trace(example, state, shapes)
    except (private.user_error(), ValueError):
        # Some of torch's own ops still ask whether a size is 1. A wider example avoids that, but would also avoid a
        # branch that the model has for size 1, so the real example must confirm the graph.
        found = trace(_widened(example, ones), state, shapes)
        if not _takes(found, example, state):
            raise
        return found
    if not _free_axes(narrow).issuperset(ones):  # Export lets that pass for an axis that has no name.
        with contextlib.suppress(Exception):
            found = trace(_widened(example, ones), state, shapes)
            if _improves(found, narrow, example, state):
                return found
    return narrow


def _freeing(example: Example, axes: Collection[Axis], integers: Collection[int] = ()) -> Any:
    """The `dynamic_shapes` that free these axes, and the integers at these positions, if the model allows it."""
    positions = itertools.count()

    def entry(value: Any) -> Any:
        position = next(positions)
        if isinstance(value, torch.Tensor):
            return {axis: Dim.AUTO for axis in range(value.ndim) if (position, axis) in axes}
        return Dim.AUTO if position in integers else None

    return private.map_with_shapes(entry, example.by_name)


def _trace_large(example: Example, state: State) -> Trace:
    return trace(example, state, _freeing(example, [axis for axis, size in _axes(example).items() if size > 1]))


def _free_axes(found: Trace) -> set[Axis]:
    pinned = found.pinned
    return {
        (position, axis)
        for position, value in enumerate(found.inputs)
        for axis, size in enumerate(getattr(value, "shape", ()))
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols and size.node.expr not in pinned
    }


def _trace_auto(example: Example, state: State) -> Trace:
    """An axis of size 1 may be a batch, a single channel or a broadcast. Only trying tells which."""
    sizes = _axes(example)
    ones = {axis for axis, size in sizes.items() if size == 1}
    best = None
    if ones:
        with contextlib.suppress(Exception), private.sizes_of_one_stay_dynamic():
            best = trace(example, state, _freeing(example, [axis for axis, size in sizes.items() if size]))
    best = best or _trace_large(example, state)
    stuck = sorted(ones - _free_axes(best))
    # The tensors of one batch can only grow together.
    together = [tuple(axis for axis in stuck if axis[1] == index) for index in sorted({axis[1] for axis in stuck})]
    for group in dict.fromkeys([*together, *((axis,) for axis in stuck)]):
        free = _free_axes(best)
        if not free.issuperset(group):
            with contextlib.suppress(Exception):  # The model may raise anything for a size that it does not take.
                found = _trace_large(_widened(example, ones & free.union(group)), state)
                if _free_axes(found) >= free.union(group) and _improves(found, best, example, state):
                    best = found
    return best


def _small_branches(found: Trace) -> Iterator[tuple[sympy.Symbol, int]]:
    """Each size of 0 or 1 for which the model takes another way than it does for 2."""
    conditions = [condition for condition in found.branches if len(condition.free_symbols) == 1]
    for symbol in found.symbols:
        about = [condition for condition in conditions if symbol in condition.free_symbols]
        if all(holds(condition, 2) for condition in about):
            yield from ((symbol, size) for size in (0, 1) if not all(holds(each, size) for each in about))


def _is_harmless(found: Trace, state: State, symbol: sympy.Symbol, size: int) -> bool:
    """Whether that other way is a shortcut, as in `if length > 1: mask = ...`, with no further branch behind it."""
    leaves = found.example.leaves
    for position, value in enumerate(found.inputs):
        for axis, extent in enumerate(getattr(value, "shape", ())):
            if isinstance(extent, torch.SymInt) and extent.node.expr.free_symbols == {symbol}:
                leaves[position] = leaves[position].narrow(axis, 0, max(int(extent.node.expr.subs(symbol, size)), 0))
    small = found.example.with_leaves(leaves)
    if not _stands_for(found, small, state):
        return False
    free = [axis for axis in _free_axes(found) if _axes(small)[axis] > 1]
    integers = [position for position, value in enumerate(found.inputs) if isinstance(value, torch.SymInt)]
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        other = trace(small, state, _freeing(small, free, integers))
        return set(map(str, other.branches)) <= set(map(str, found.branches))
    return False
