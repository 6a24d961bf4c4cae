"""What the rewrites share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from devfw.ir import Graph, Node, evaluate, ops
from devfw.ir.dtypes import Array, DType


def like(node: Node, inputs: Sequence[Node], dtype: DType | None = None, **attrs: Any) -> Node:
    """`node` on other inputs. Unlike the IR's constructors, this neither checks nor folds."""
    new = Node(node.op, tuple(inputs), {**node.attrs, **attrs}, node.shape, dtype or node.dtype)
    new.source = node.source
    return new


def has_one_reader(graph: Graph, node: Node) -> bool:
    return len(graph.users[node]) == 1 and node not in graph.outputs


def value_of(fixed: Node) -> Array:
    return evaluate(Graph([], [fixed]), [])[0]


def is_within(fixed: Node, bound: float) -> bool:
    return bool((np.abs(value_of(ops.widen(fixed))) <= bound).all())
