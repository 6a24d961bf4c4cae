"""The conditions on sizes under which a trace stands for the model's own Python code.

torch records a guard for each branch, but not for one that it can decide by assuming that sizes are 2 or more.
"""

import contextlib
import inspect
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
_LIBRARIES = ("torch", "transformers", "devfw.language")
# torch overlooks the frames of code from `exec` or `python -c`, and ascribes their guards to what called that code.
_CALLERS = (os.path.join("modules", "module.py"), "_contextlib.py")
_STRIDES = os.path.join("_prims_common", "__init__.py")  # Where torch asks whether a tensor is contiguous.


def is_library(filename: str, names: Iterable[str] = _LIBRARIES) -> bool:
    """Whether this is code whose branches on sizes of 0 and 1 are shortcuts to the same values."""
    homes = (os.path.dirname(str(sys.modules[name].__file__)) for name in names if name in sys.modules)
    return any(filename.startswith(home + os.sep) for home in homes)


class Comparison(NamedTuple):
    """Its sides stay apart until the trace ends, for torch may yet find that two sizes are one."""

    relation: Any
    left: Any
    right: Any

    def condition(self) -> sympy.Basic:
        """Not evaluated, since sympy takes every size to be positive."""
        sides = (side.node.expr if hasattr(side, "node") else side for side in (self.left, self.right))
        return self.relation(*sides, evaluate=False)


@contextlib.contextmanager
def assumed_comparisons() -> Iterator[list[Comparison]]:
    """Collect the comparisons that the model makes meanwhile, and that torch decides without a guard."""
    found: list[Comparison] = []
    thread = threading.get_ident()

    def watched(compare: Callable[..., Any], relation: Any) -> Callable[..., Any]:
        def method(left: Any, right: Any) -> Any:
            result = compare(left, right)
            caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
            if caller.f_code.co_name == "__bool__":  # `if size:`
                caller = caller.f_back
            is_ours = threading.get_ident() == thread and not is_library(caller.f_code.co_filename)
            if is_ours and isinstance(result, bool | torch.SymBool):
                if statically_known_true(result):
                    found.append(Comparison(relation, left, right))
                elif statically_known_true(torch.sym_not(result)):
                    found.append(Comparison(type(relation(*sympy.symbols("a b")).negated), left, right))
            return result

        return method

    with contextlib.ExitStack() as stack:
        for kind in (torch.SymInt, torch.SymFloat):
            for name, relation in _RELATIONS.items():
                method = watched(getattr(kind, f"__{name}__"), relation)
                stack.enter_context(mock.patch.object(kind, f"__{name}__", method))
        yield found


def implied_comparisons(graph: torch.fx.Graph) -> Iterator[Comparison]:
    """Ops whose result has another rank or size for a small axis. The code after them was traced for a large one."""
    for node in graph.nodes:
        if str(node.target).startswith(("aten.squeeze.", "aten.slice.Tensor")):
            named, shape = named_arguments(node), node.args[0].meta["val"].shape
            axes = named.get("dim", range(len(shape)))
            for axis in ([axes] if isinstance(axes, int) else axes) if shape else ():
                if "squeeze" in str(node.target):
                    if not statically_known_true(shape[axis] == 1):
                        yield Comparison(sympy.Ne, shape[axis], 1)
                elif isinstance(size := node.meta["val"].shape[axis], int) and size == 2:
                    yield Comparison(sympy.Ge, shape[axis], size)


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
        if not (is_library(origin, ["torch"]) and (is_about_strides or _only_excludes_one(condition))):
            (others if is_library(origin) else own).append(condition)
    return own, others


def _only_excludes_one(condition: sympy.Basic) -> bool:
    """`size != 1`, or `stride * size != stride`. Lowerings work out strides and broadcasting for themselves."""
    if not isinstance(condition, sympy.Ne) or any("Mod" in type(side).__name__ for side in condition.args):
        return False
    left, right = ({*sympy.Mul.make_args(side)} - {1} for side in condition.args)
    return bool(left < right or right < left)
