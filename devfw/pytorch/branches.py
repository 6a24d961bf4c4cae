"""The conditions on sizes under which a trace stands for the model's own Python code.

torch records a guard for each branch, but not for one that it can decide by assuming that sizes are 2 or more.
"""

import contextlib
import functools
import inspect
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from unittest import mock

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from devfw.pytorch.functional import named_arguments

_RELATIONS = {"eq": sympy.Eq, "ne": sympy.Ne, "lt": sympy.Lt, "le": sympy.Le, "gt": sympy.Gt, "ge": sympy.Ge}
_EXTREMES = ("sym_max", "sym_min")
_AT_LEAST = {kind: kind.__ge__ for kind in (torch.SymInt, torch.SymFloat)}
_LIBRARIES = ("torch", "transformers", "devfw.language")
# torch overlooks the frames of code from `exec` or `python -c`, and ascribes their guards to what called that code.
_CALLERS = (os.path.join("modules", "module.py"), "_contextlib.py")
_STRIDES = os.path.join("_prims_common", "__init__.py")  # Where torch asks whether a tensor is contiguous.


@functools.cache
def _home(package: str) -> str:
    return os.path.dirname(str(sys.modules[package].__file__)) + os.sep


def is_library(filename: str, names: Iterable[str] = _LIBRARIES) -> bool:
    """Whether this is code whose branches on sizes of 0 and 1 are shortcuts to the same values."""
    return filename.startswith(tuple(_home(name) for name in names if name in sys.modules))


class Comparison(NamedTuple):
    """Its sides stay apart until the trace ends, for torch may yet find that two sizes are one."""

    relation: Any
    left: Any
    right: Any

    def condition(self) -> sympy.Basic:
        """Not evaluated, since sympy takes every size to be positive."""
        sides = (side.node.expr if hasattr(side, "node") else side for side in (self.left, self.right))
        return self.relation(*sides, evaluate=False)


def _asker(frame: Any, name: str) -> str:
    """The file that asked for the method `name`, through `frame`. `if size:` and `max(size, 1)` pass torch."""
    outer, entry = frame, ""
    while is_library(outer.f_code.co_filename, ["torch"]) and (name in _EXTREMES or outer is frame) and outer.f_back:
        outer, entry = outer.f_back, outer.f_code.co_name
    return str((outer if entry in ("__bool__", "_tensor_min_max", name) else frame).f_code.co_filename)


def _decided(name: str, left: Any, right: Any, result: Any) -> Comparison | None:
    """What torch took for granted in giving `result` for the method `name`, if anything."""
    if name in _EXTREMES:
        name, result = "ge", _AT_LEAST[type(left)](left, right)
    if not isinstance(result, bool | torch.SymBool):
        return None
    relation = _RELATIONS[name]
    if statically_known_true(torch.sym_not(result)):
        return Comparison(type(relation(*sympy.symbols("a b")).negated), left, right)
    return Comparison(relation, left, right) if statically_known_true(result) else None


@contextlib.contextmanager
def assumed_comparisons() -> Iterator[list[Comparison]]:
    """Collect the comparisons that the model makes meanwhile, and that torch decides without a guard."""
    found: list[Comparison] = []
    thread = threading.get_ident()

    def watched(compare: Callable[..., Any], name: str) -> Callable[..., Any]:
        def method(left: Any, right: Any) -> Any:
            result = compare(left, right)
            caller = inspect.currentframe().f_back  # type: ignore[union-attr]
            is_ours = threading.get_ident() == thread and not is_library(_asker(caller, name))
            if is_ours and (comparison := _decided(name, left, right, result)):
                found.append(comparison)
            return result

        return method

    with contextlib.ExitStack() as stack:
        for kind, name in itertools.product(_AT_LEAST, (*_RELATIONS, *_EXTREMES)):
            stack.enter_context(mock.patch.object(kind, f"__{name}__", watched(getattr(kind, f"__{name}__"), name)))
        yield found


def implied_comparisons(graph: torch.fx.Graph) -> Iterator[Comparison]:
    """Ops whose result has another rank or size for a small axis. The code after them was traced for a large one."""
    numbers = {str(value) for node in graph.nodes if isinstance(value := node.meta.get("val"), torch.SymInt)}
    for node in graph.nodes:
        if str(node.target).startswith(("aten.squeeze.", "aten.slice.Tensor")):
            shape = node.args[0].meta["val"].shape
            axes = named_arguments(node).get("dim", range(len(shape)))
            for axis in ([axes] if isinstance(axes, int) else axes) if shape else ():
                if "squeeze" in str(node.target):
                    if not statically_known_true(shape[axis] == 1):
                        yield Comparison(sympy.Ne, shape[axis], 1)
                elif str(size := node.meta["val"].shape[axis]) == "2":
                    yield Comparison(sympy.Ge, shape[axis], 2)
                elif str(size) in numbers and str(size) != str(shape[axis]):
                    yield Comparison(sympy.Ge, size, 0)


def holds(condition: sympy.Basic, sizes: int | Mapping[sympy.Symbol, int]) -> bool:
    """Whether a condition is true of these sizes. One number stands for all of its symbols."""
    values = dict.fromkeys(condition.free_symbols, sizes) if isinstance(sizes, int) else sizes
    try:
        return condition.xreplace({symbol: sympy.Integer(size) for symbol, size in values.items()}) is sympy.true
    except (ArithmeticError, AssertionError):  # torch asserts that it takes no remainder of a negative size.
        return False


def guards(inputs: Iterable[Any]) -> tuple[list[sympy.Basic], list[sympy.Basic]]:
    """torch's guards on these traced inputs: those of the model's own code, and those of libraries."""
    sizes = (size for value in inputs for size in getattr(value, "shape", [value]))
    shapes: Any = next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)
    own: list[sympy.Basic] = []
    others: list[sympy.Basic] = []
    for guard in shapes.guards if shapes else ():
        origin = getattr(guard.sloc.framework_loc, "filename", "")
        if origin.endswith(_CALLERS):
            origin = "<string>"
        condition = guard.expr.xreplace(shapes.replacements)
        is_about_strides = origin.endswith(_STRIDES) and not isinstance(condition, sympy.Eq)
        if not (is_library(origin, ["torch"]) and (is_about_strides or only_excludes_one(condition))):
            (others if is_library(origin) else own).append(condition)
    return own, others


def only_excludes_one(condition: sympy.Basic) -> bool:
    """`size != 1`, or `stride * size != stride`. Lowerings work out strides and broadcasting for themselves."""
    if not isinstance(condition, sympy.Ne) or any("Mod" in type(side).__name__ for side in condition.args):
        return False
    left, right = ({*sympy.Mul.make_args(side)} - {1} for side in condition.args)
    return bool(left < right or right < left)
