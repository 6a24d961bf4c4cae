"""Small questions about a node's origin. Each gives None where the answer is no, and takes None likewise."""

import math

from devfw.ir import Node, ops


def operand(node: Node | None, op: str) -> Node | None:
    """What `op` was applied to."""
    return node.inputs[0] if node is not None and node.op == op else None


def with_number(node: Node | None, op: str) -> tuple[Node, float] | None:
    """`x` and `c` of `x op c`, where `c` is one number. It may come first only if the order makes no difference."""
    if node is None or node.op != op:
        return None
    for x, other in (node.inputs, node.inputs[::-1])[: 2 if op in ("add", "mul", "eq") else 1]:
        if (number := ops.scalar_value(other)) is not None and x.shape == node.shape:
            return x, number
    return None


def scaled(node: Node | None) -> tuple[Node, float] | None:
    """`x` and the positive factor that it is multiplied by, or divided by the inverse of."""
    found = with_number(node, "mul") or with_number(node, "div")
    if node is None or found is None or not 0 < found[1] < math.inf:
        return None
    return found if node.op == "mul" else (found[0], 1 / found[1])


def quotient(node: Node) -> tuple[Node, Node] | None:
    """`a` and `b` of `a / b` or `a * (1 / b)`."""
    if node.op == "div":
        return node.inputs[0], node.inputs[1]
    if node.op == "mul":
        for x, factor in (node.inputs, node.inputs[::-1]):
            if factor.op == "div" and ops.scalar_value(factor.inputs[0]) == 1:
                return x, factor.inputs[1]
    return None


def reduced_rows(node: Node | None, kind: str) -> Node | None:
    """The rows that a reduction combined to give `node`."""
    if node is not None and node.op == "reshape":
        node = node.inputs[0]
    return node.inputs[0] if node is not None and node.op == "reduce" and node.attrs["kind"] == kind else None


def reduced_axis(node: Node | None, kind: str, x: Node) -> int | None:
    """The axis along which `node` is that reduction of `x`, with the axis kept."""
    rows = reduced_rows(node, kind)
    if node is None or rows is None or node.ndim != x.ndim:
        return None
    axes = [axis for axis in range(x.ndim) if node.shape[axis] != x.shape[axis]]
    if len(axes) != 1 or node.shape[axes[0]] != 1:
        return None
    wanted = ops.move_axis(x, axes[0], -1)
    same_view = rows.op == wanted.op == "permute" and rows.inputs[0] is wanted.inputs[0] and rows.attrs == wanted.attrs
    return axes[0] if rows is wanted or same_view else None
