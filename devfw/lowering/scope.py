"""Specializing a Program's calls to real input shapes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import devfw.lowering.aten  # fills the table
import devfw.lowering.executorch  # fills the table
import devfw.lowering.onnx  # noqa: F401  (fills the table)
from devfw.errors import Error, ProgramError, Unsupported
from devfw.ir.dtypes import Array
from devfw.ir.graph import attribute
from devfw.lowering import pairs
from devfw.lowering.deferred import Deferred
from devfw.lowering.table import TABLE
from devfw.program import Argument, Block, Call, Ref, StateRef, WeightRef, walk

# A call that must run in torch whatever the table holds has its cause before its name: "random:aten.dropout.default".
HOST_CAUSES = {
    "random": "it draws random numbers",
    "data-dependent": "it gives a size or a Python number that depends on the data",
    "type": "devfw has no lowering for it on complex numbers, or on this type",
}


def table_name(call: Call) -> str:
    """What depends on the data runs in torch only where the table lacks it."""
    return call.op.removeprefix("data-dependent:")


def source_of(call: Call) -> str:
    return f"{table_name(call)} ({call.label})" if call.label else table_name(call)


def host_reason(call: Call) -> str | None:
    """Why `call` cannot be lowered and must run in torch, or None if it can."""
    if table_name(call) in TABLE or call.op == walk.PARAMETERS:
        return None
    cause = call.op.partition(":")[0]
    if cause in HOST_CAUSES:
        return HOST_CAUSES[cause]
    return "devfw has no lowering for it" if call.op.startswith(("aten.", "prims.")) else "it is a custom op"


@dataclass
class Branch:
    """What a lowering receives for a `Block`. Calling it on its parameters lowers it and gives its results.

    `copies` counts how often the loops that are being unrolled around it repeat it.
    """

    scope: Scope
    block: Block
    copies: int

    def __call__(self, *values: Any, copies: int = 1) -> list[Any]:
        parameters, calls = walk.opened(self.block)
        if any(map(host_reason, calls)):
            raise Deferred
        self.scope.values.update(zip(parameters, values, strict=True))
        self.scope.lower(calls, self.copies * copies)
        return [self.scope.resolve(result) for result in self.block.results]


class Scope:
    """The values of one method while it is lowered: a node for each tensor, and a Python number for each size."""

    def __init__(self, weights: Mapping[str, Array], values: Mapping[Ref | StateRef, Any]) -> None:
        self._weights = weights
        self.values: dict[Ref | StateRef | WeightRef, Any] = dict(values.items())

    def resolve(self, argument: Argument, copies: int = 1) -> Any:
        if isinstance(argument, tuple):
            return tuple(self.resolve(item, copies) for item in argument)
        if isinstance(argument, Block):
            return Branch(self, argument, copies)
        if not isinstance(argument, Ref | StateRef | WeightRef):
            return argument
        if argument not in self.values:
            if not isinstance(argument, WeightRef) or argument.name not in self._weights:
                raise ProgramError(f"the program uses {argument}, which nothing defines")
            self.values[argument] = pairs.constant(self._weights[argument.name], f"weight {argument.name}")
        return self.values[argument]

    def lower(self, calls: Iterable[Call], copies: int = 1) -> None:
        for call in calls:
            name, source = table_name(call), source_of(call)
            if name not in TABLE:
                raise Unsupported(f"devfw has no op {source}")
            try:
                args = self.resolve(call.args, copies)
                returned = pairs.lowering_of(name, args)(*args)
            except Deferred as deferred:
                deferred.call = call
                raise
            except Error as error:
                raise type(error)(f"{source}: {error}") from error
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                # Lowerings trust their schema, so arguments from a damaged file fail in them in ordinary ways.
                raise ProgramError(f"{source} has arguments that do not fit it: {error}") from error
            results = list(returned) if isinstance(returned, list | tuple) else [returned]
            if len(results) < len(call.results):
                raise ProgramError(f"{source} gives {len(results)} results, not {len(call.results)}")
            attribute(pairs.nodes_of(results), source)
            self.values.update(zip(map(Ref, call.results), results, strict=False))
