"""Mixtures of experts on many tokens: a product in which each row picks its own matrix from a stack.

As it is written, a matrix is read again for each row that picks it. Sorted by expert into blocks of one size, the rows
share their matrices, and the product becomes an ordinary batched one. All shapes stay independent of the data.
"""

import numpy as np

from devfw.ir import Constant, Graph, Node, ops
from devfw.ir.dtypes import FLOATS, INT32
from devfw.sizes import bucket, optional

MOST_PICKED = 500_000_000  # Elements. In float32, a GPU with buffers of 2 GiB can still hold so many.
_LEAST_BLOCK = 8
_LEAST_SAVING = 4  # A block's matrix is copied before it is used, where a row's is read in its place.


def _blocks(rows: int, experts: int, block: int) -> int:
    """However the rows are shared out, each expert leaves less than one block empty."""
    return (rows + experts * (block - 1)) // block


def _block(rows: int, experts: int, matrix: int) -> int | None:
    """How many rows a block has, if blocks pay."""
    block = max(_LEAST_BLOCK, 1 << max(rows // experts - 1, 0).bit_length())
    while block < rows and _blocks(rows, experts, block) * matrix > MOST_PICKED:
        block *= 2
    saving = _LEAST_SAVING if rows * matrix <= MOST_PICKED else 1
    return block if saving * _blocks(rows, experts, block) <= rows else None


def picked_elements(rows: int, experts: int, matrix: int) -> int:
    """How much of a stack of `experts` matrices, of `matrix` elements each, is gathered for so many rows."""
    block = _block(rows, experts, matrix)
    return matrix * (rows if block is None else _blocks(rows, experts, block))


def picking(x: Node) -> Node | None:
    """The gather behind `x`, if that picks matrices from a constant stack."""
    while x.op == "cast" and x.dtype in FLOATS:
        x = x.inputs[0]
    is_stack = x.op == "gather" and x.attrs["axis"] == 0 and isinstance(x.inputs[0], Constant) and x.inputs[0].ndim == 3
    return x if is_stack and x.ndim == 3 else None


@optional
def _in_blocks(node: Node) -> Node | None:
    if node.op != "matmul" or node.ndim != 3:
        return None
    left, right = node.inputs
    is_column = node.shape[2] == 1 and picking(left) is not None
    x, gather = (right, picking(left)) if is_column else (left, picking(right) if node.shape[1] == 1 else None)
    if gather is None or x.ndim != 3:
        return None
    (stack, chosen), rows = gather.inputs, node.shape[0]
    experts = stack.shape[0]
    if (block := _block(bucket(rows), experts, stack.size // experts)) is None:
        return None
    blocks = _blocks(rows, experts, block)
    places = _places(chosen, experts, block)
    numbers = ops.table((rows,), INT32, np.arange, rows)
    sources = ops.scatter(ops.full((blocks * block,), 0, INT32), places, numbers, 0, unique=True)
    # A block that is in use has its first row filled. The others repeat row 0, and nothing reads their results.
    owners = ops.gather(chosen, ops.reshape(ops.narrow(ops.reshape(sources, (blocks, block)), 1, 0, 1), (blocks,)), 0)
    sorted_rows = ops.reshape(ops.gather(ops.reshape(x, (rows, -1)), sources, 0), (blocks, block, -1))
    matrices = ops.cast(ops.gather(stack, owners, 0), x.dtype)
    product = ops.matmul(sorted_rows, ops.move_axis(matrices, 1, 2) if is_column else matrices)
    return ops.reshape(ops.gather(ops.reshape(product, (blocks * block, -1)), places, 0), node.shape)


def _places(chosen: Node, experts: int, block: int) -> Node:
    """Where each row goes, if each expert's rows begin a new block."""
    is_own = ops.pointwise("eq", ops.cast(chosen, INT32), ops.constant(np.arange(experts)[:, None], INT32))
    ranks = ops.scan(ops.cast(is_own, INT32), "sum", 1)
    taken = _shifted(ops.narrow(ranks, 1, chosen.size - 1, 1) + (block - 1), block) * block
    by_expert = ops.scan(taken, "sum", 0) - taken + ranks - 1
    return ops.reshape(ops.gather_elements(by_expert, ops.reshape(chosen, (1, -1)), 0), (-1,))


def _shifted(x: Node, power_of_two: int) -> Node:
    return ops.pointwise("shr", x, power_of_two.bit_length() - 1)


def in_blocks(graph: Graph) -> Graph:
    if not any(node.op == "gather" and picking(node) is not None for node in graph.nodes):
        return graph

    def rule(old: Node, inputs: tuple[Node, ...]) -> Node:
        node = ops.rebuild(old, inputs)
        return node if (found := _in_blocks(node)) is None else found

    return graph.rewrite(rule)
