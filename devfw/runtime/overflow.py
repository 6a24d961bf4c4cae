"""Noticing that `precision="fp16"` made a value infinite.

An infinity that a heavy op reads spreads to every later one. So it is enough to add up, on the device, the halves that
the last of them read, and to look at that one number. Outputs are no guide: they may be large, an argmax hides an
infinity, and a mask or a logarithm makes one on purpose.
"""

from __future__ import annotations

import contextvars
import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from devfw.errors import Error
from devfw.ir import Constant, Graph, Node, dtypes, ops, opset
from devfw.ir.dtypes import FLOAT16, FLOAT32
from devfw.ir.node import ancestors
from devfw.passes.precision import HALF_OPERANDS
from devfw.runtime import fallbacks, tensors
from devfw.runtime.placement import Placement
from devfw.sizes import now, varies

_PROBLEM = 'a value overflowed in fp16, which ends at 65,504, so the results are wrong. Use precision="fp32".'
_SATURATING = {"tanh", "erf", "minimum", "argsort", *opset.PREDICATES}
_PICKING = {"slice", "gather", "gather_elements"}
_MOST_INNER_SUMS = 4  # Each is a kernel, and a recurrent net or one with ReLU6 saturates after every product.
_SHORT_SUM = 1 << 14  # A longer one is done in two steps, so that many threads share it.
_DEVICE_CALLS_A_LOOK = 16  # Where the results stay on the device, the sum takes a transfer of its own.

_is_fatal = contextvars.ContextVar("is_fatal", default=False)
_warned: weakref.WeakSet[Placement] = weakref.WeakSet()


class Overflow(Error):
    """What a call through `or_raise` ends in. The model's state may then hold infinities."""


def or_raise(method: Callable[..., Any], *args: Any) -> Any:
    """`method(*args)`, with an error in the place of the warning."""
    token = _is_fatal.set(True)
    try:
        return method(*args)
    finally:
        _is_fatal.reset(token)


class Guard:
    """`self.graph` is `graph`, with the sum after its results if there is anything to watch."""

    def __init__(self, graph: Graph, placement: Placement) -> None:
        self.graph, self._placement = graph, placement
        self._calls = 0
        watched = _last_readers_of_halves(graph) if placement.precision == "fp16" else []
        self._weights = [x for node in watched for x in _halves(node) if isinstance(x, Constant)]
        self._is_on = self._has_bad_weight = False
        if watched:
            total = _total([x for node in watched for x in _evidence(node)])
            added = ancestors([total], lambda node: () if node in graph.users else node.inputs)
            # A backend without sums must not be made to fall back for this one.
            self._is_on = not any(placement.site.objection(x) for x in added if x.inputs and x not in graph.users)
            self.graph = _with_result(graph, total) if self._is_on else graph

    def switch_off(self, graph: Graph) -> None:
        self.graph, self._is_on = graph, False

    def checked(self, inputs: Sequence[Any], results: list[Any]) -> list[Any]:
        """The results of `self.graph` as those of `graph`."""
        if not self._is_on:
            return results
        total, calls = results.pop(), self._calls
        self._calls += 1
        if not isinstance(total, np.ndarray):
            total = 0.0 if calls % _DEVICE_CALLS_A_LOOK else total.numpy()
        # A weight that overflowed spoils every call, so the first one tells whether it is worth looking for.
        if calls == 0 and self._weights and any(map(_is_spoiled, results)):
            self._has_bad_weight = any(_is_spoiled(weight.value) for weight in self._weights)
        if self._has_bad_weight or not math.isfinite(total):
            self._report(inputs)
        return results

    def _report(self, inputs: Sequence[Any]) -> None:
        if _is_fatal.get():
            raise Overflow(_PROBLEM)
        if self._placement not in _warned and not any(map(_brings_its_own, inputs)):
            _warned.add(self._placement)
            fallbacks.warn(_PROBLEM, RuntimeWarning)


def _is_spoiled(value: Any) -> bool:
    return value.dtype in dtypes.FLOATS and not np.isfinite(tensors.on_host(value)).all()


def _brings_its_own(value: Any) -> bool:
    """Whether an input explains the infinities. Negative ones do not: they are how masks are written."""
    return value.dtype in dtypes.FLOATS and not (tensors.on_host(value) < math.inf).all()


def _halves(node: Node) -> Sequence[Node]:
    """The operands that the precision may have rounded. Those of a pool have been widened again."""
    operands = node.inputs[: HALF_OPERANDS.get(node.op, 0)] if node.dtype == FLOAT32 else ()
    return [x for x in operands if x.dtype == FLOAT16 or node.op == "pool"]


def _saturates(node: Node, position: int) -> bool:
    """Whether an infinity in that operand gives a finite result."""
    is_position = node.op == "reduce" and node.dtype in dtypes.INTEGERS
    return node.op in _SATURATING or is_position or (node.op, position) == ("div", 1)


def _last_readers_of_halves(graph: Graph) -> list[Node]:
    """The heavy ops whose infinities no later one would be sure to meet."""
    read_again = {graph.outputs[after] for _, after in graph.state.values() if graph.users[graph.outputs[after]]}
    # The nodes from which light ops lead to an output, to a saturating op, and with no loss to a heavy op.
    returned, saturated, handed_on = set(graph.outputs) - read_again, set[Node](), set[Node]()
    readers = []
    for node in reversed(graph.nodes):
        if halves := _halves(node):
            handed_on.update(halves)
            readers.append(node)
            continue
        for position, x in enumerate(node.inputs):
            saturates = _saturates(node, position)
            if node in returned:
                returned.add(x)
            if saturates or node in saturated:
                saturated.add(x)
            if node in handed_on and not saturates and node.op not in _PICKING:
                handed_on.add(x)
    last = [node for node in readers if node not in handed_on]
    inner = [node for node in last if node in saturated and node not in returned]
    return [node for node in last if node in returned] + (inner if len(inner) <= _MOST_INNER_SUMS else [])


def _evidence(node: Node) -> list[Node]:
    """Summing the operands can run beside the op, and leaves its epilogue whole. The result may be far less to read."""
    if node.op == "pool":
        return [ops.maximum(node, 0.0) if node.attrs["kind"] == "max" else node]  # What is masked is pooled too.
    varying = [x.inputs[0] if x.op == "expand" else x for x in _halves(node) if not ops.is_fixed(x)]
    # Attention's operands may be a cache, which holds anything beyond the limit.
    return [node] if node.op == "attention" or now(sum(x.size for x in varying)) > 4 * now(node.size) else varying


def _total(parts: Sequence[Node]) -> Node:
    """No sum of finite halves is infinite in float32. Parts of one shape, such as a recurrent net's, share a kernel."""
    by_shape: dict[tuple[int, ...], Node] = {}
    for x in map(ops.widen, reversed(parts)):  # In the order of the graph.
        by_shape[x.shape] = by_shape[x.shape] + x if x.shape in by_shape else x
    return functools.reduce(operator.add, map(_sum, by_shape.values()))


def _sum(x: Node) -> Node:
    if varies(x.size) or x.size > _SHORT_SUM:
        x = ops.reduce(x, "sum", range((x.ndim + 1) // 2, x.ndim))
    return ops.reduce(x, "sum", range(x.ndim))


def _with_result(graph: Graph, result: Node) -> Graph:
    count = len(graph.outputs) - len(graph.state)
    state = {name: (before, after + 1) for name, (before, after) in graph.state.items()}
    return Graph(graph.inputs, [*graph.outputs[:count], result, *graph.outputs[count:]], state)
