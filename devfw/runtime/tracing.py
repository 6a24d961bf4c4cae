"""Looking inside a call, for the tools that check, profile and tune a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from devfw.backend import Backend
from devfw.ir import Graph
from devfw.ir.dtypes import Array
from devfw.runtime import tensors
from devfw.runtime.handle import Handle
from devfw.target import Target

if TYPE_CHECKING:
    from devfw.runtime.method import ReadyMethod


@dataclass(frozen=True)
class Execution:
    """One partition of a call. `handle` is the backend's own, and lasts until the model closes or meets new shapes."""

    backend: Backend
    target: Target
    options: object
    graph: Graph
    handle: Any
    inputs: Sequence[Array]


def trace(method: ReadyMethod, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> list[Execution]:
    """Call `method`, and give the partitions that ran, with copies of their inputs. The state is left as it was."""
    executions = []

    def watch(handle: Handle, inputs: Sequence[Any]) -> None:
        site, copies = handle.site, [tensors.host_copy(value) for value in inputs]
        executions.append(Execution(site.backend, site.target, site.options, handle.graph, handle.raw, copies))

    session = method._session
    with session.lock:
        before = {name: tensors.on_host(value) for name, value in session.state.items()}
        try:
            method._run(method._signature.bind(args, kwargs or {})[0], watch=watch)
        finally:
            session.state.update(before)
    return executions
