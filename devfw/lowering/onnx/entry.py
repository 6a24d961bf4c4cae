"""How an ONNX operator enters the table.

Its call is named `onnx.Conv` or `onnx.com.microsoft.Attention`. The arguments are the node's inputs, and then one list
of (name, value) pairs with its attributes. Both bind to the parameters of a Python function, so a parameter that one
opset has as an attribute and another as an input needs no further word.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple, TypeAlias

from devfw.ir import Node
from devfw.lowering.aten.common import require
from devfw.lowering.aten.views import flatten, unbind
from devfw.lowering.deferred import ITEM, AlwaysDeferred, Deferred
from devfw.lowering.onnx import host
from devfw.lowering.table import Lowering, lowers
from devfw.program import Argument, Ref
from devfw.program.builder import Builder

MICROSOFT = "com.microsoft."

# A parameter of one of these types gets Python numbers for a tensor. If they depend on data, they are read back.
Numbers: TypeAlias = Annotated[Sequence[Any], "on the host"]
Number: TypeAlias = Annotated[Any, "on the host, and one"]
_ON_HOST = {Numbers: False, Numbers | None: False, Number: True}
_MOST_READ = 1024


class Operator(NamedTuple):
    """What a node may have. The reader drops the attributes in `ignores`, and refuses others that are not in `takes`.

    The reader itself gives `outputs`, the number of the node's outputs, and `opset`, the version that the node is of.
    """

    signature: inspect.Signature
    takes: frozenset[str]
    ignores: tuple[str, ...]
    most_inputs: float


OPERATORS: dict[str, Operator] = {}


def _operator(function: Callable[..., Any], ignores: tuple[str, ...], also: Any) -> Operator:
    owners = [function, *(also if isinstance(also, tuple) else [also] if also else [])]
    takes = frozenset(name for owner in owners for name in inspect.signature(owner).parameters)
    signature = inspect.signature(function)
    room: dict[object, float] = {inspect.Parameter.POSITIONAL_OR_KEYWORD: 1, inspect.Parameter.VAR_POSITIONAL: math.inf}
    return Operator(signature, takes, ignores, sum(room.get(one.kind, 0) for one in signature.parameters.values()))


def onnx(*names: str, ignores: tuple[str, ...] = (), also: Any = None) -> Callable[[Lowering], Lowering]:
    """Enter a function as the meaning of these operators. It hands its `**attributes` on to `also`."""

    def enter(function: Lowering) -> Lowering:
        operator = _operator(function, ignores, also)
        parameters = list(operator.signature.parameters.values())
        on_host = {at: _ON_HOST[one.annotation] for at, one in enumerate(parameters) if one.annotation in _ON_HOST}

        def lower(*args: Any) -> Any:
            inputs = list(args[:-1])
            tensors = {at: x for at, x in enumerate(inputs) if at in on_host and isinstance(x, Node)}
            known = {at: host.numbers(x) for at, x in tensors.items()}
            if unknown := {at: int(tensors[at].size) for at, values in known.items() if values is None}:
                raise Deferred(functools.partial(_reading_back, unknown))
            for at, x in enumerate(inputs):
                values = known.get(at, x)
                if on_host.get(at) and isinstance(values, tuple):
                    require(len(values) <= 1, f"{parameters[at].name} must be one number")
                    values = values[0] if values else None
                inputs[at] = values
            return function(*inputs, **dict(args[-1]))

        OPERATORS.update(dict.fromkeys(names, operator))
        lowers(*(f"onnx.{name}" for name in names))(lower)
        return function

    return enter


def written(*names: str, ignores: tuple[str, ...] = (), also: Any = None) -> Callable[[Lowering], Lowering]:
    """Likewise for an operator that is no single graph. The function gets a builder first, and writes calls."""

    def enter(function: Lowering) -> Lowering:
        OPERATORS.update(dict.fromkeys(names, _operator(functools.partial(function, None), ignores, also)))
        entry = AlwaysDeferred(lambda builder, _op, *args: function(builder, *args[:-1], **dict(args[-1])))
        lowers(*(f"onnx.{name}" for name in names))(entry)
        return function

    return enter


def call(builder: Builder, name: str, *inputs: Argument, **attributes: Argument) -> Ref:
    """Write a call of an operator with one result."""
    return builder.call(f"onnx.{name}", *inputs, tuple(attributes.items()))


@lowers("devfw.elements")
def elements(x: Node, count: int) -> list[Node]:
    require(x.size == count, f"{x} gives sizes or axes, and had {count} of them in an earlier call")
    return unbind(flatten(x))


def _reading_back(counts: dict[int, int], builder: Builder, op: str, *args: Argument) -> Sequence[Ref]:
    inputs = list(args)
    for at, count in counts.items():
        require(count <= _MOST_READ, f"{count} sizes or axes are more than the limit of {_MOST_READ}")
        inputs[at] = tuple(builder.call(ITEM, x) for x in builder.call_for(count, "devfw.elements", args[at], count))
    attributes: Any = args[-1]
    return builder.call_for(dict(attributes).get("outputs", 1), op, *inputs)
