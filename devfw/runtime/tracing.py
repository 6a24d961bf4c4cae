"""Looking inside a call, for the tools that check, profile and tune a model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from devfw.backends.bound import Backend
from devfw.ir import Graph
from devfw.ir.dtypes import Array
from devfw.target import Target


@dataclass(frozen=True)
class Execution:
    """One partition of a call. `handle` is the backend's own, and lasts until the model closes or meets new shapes."""

    backend: Backend
    target: Target
    options: object
    graph: Graph
    handle: Any
    inputs: Sequence[Array]
