"""The half turn of rotary position embeddings."""

import numpy as np

from devfw.ir import Node, ops
from devfw.passes.patterns.matching import operand


def _half_of(part: Node | None, axis: int, which: int) -> Node | None:
    """The tensor whose first or second half along `axis` is `part`."""
    whole = operand(part, "slice")
    if part is None or whole is None or whole.shape[axis] != 2 * part.shape[axis]:
        return None
    return whole if part.attrs == {"axis": axis, "start": which * part.shape[axis], "step": 1} else None


def half_turn(node: Node) -> Node | None:
    """`concat(-x[h:], x[:h])` as a view of `x` times signs. Unlike a concat, that fuses into whatever reads it."""
    if node.op != "concat" or len(node.inputs) != 2:
        return None
    (negated, front), axis = node.inputs, node.attrs["axis"]
    x = _half_of(front, axis, 0)
    if x is None or x is not _half_of(operand(negated, "neg"), axis, 1):
        return None
    half, trailing = front.shape[axis], x.shape[axis + 1 :]
    swapped = ops.flip(ops.reshape(x, (*x.shape[:axis], 2, half, *trailing)), axis)
    signs = ops.constant(np.repeat([-1, 1], half).reshape(-1, *(1,) * len(trailing)), x.dtype)
    return ops.reshape(swapped, x.shape) * signs
