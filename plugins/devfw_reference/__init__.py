"""The `reference` backend: every op in plain numpy. It is slow, it runs everything, and the others must agree with it.

It is also a very small backend, and so the place to start when writing one.
"""

from collections.abc import Sequence

import devfw
from devfw.ir import Graph, evaluate, opset
from devfw.ir.dtypes import Array

INTERFACE_VERSION = 1
OPSET_VERSION = opset.VERSION  # `evaluate` defines the op set, so it is never behind.


@devfw.hookimpl
def is_available() -> bool:
    return True


@devfw.hookimpl
def targets() -> list[devfw.Target]:
    return [devfw.Target("reference:0", {"name": "numpy"})]


@devfw.hookimpl
def init(graph: Graph) -> Graph:
    """A real backend compiles here. The handle may be any object, and this one needs no more than the graph."""
    return graph


@devfw.hookimpl
def execute(handle: Graph, inputs: Sequence[Array]) -> list[Array]:
    return evaluate(handle, inputs)


@devfw.hookimpl
def destroy(handle: Graph) -> None:
    """There is nothing to free."""


@devfw.hookimpl
def resize(handle: Graph) -> None:
    """`evaluate` reads each size as it goes, so one graph serves them all."""
