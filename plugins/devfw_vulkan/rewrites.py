"""Spelling out the nodes that no shader takes as they are, and joining those that one shader does together."""

import math

import numpy as np

from devfw.ir import Graph, Node, dtypes, ops
from devfw.kit import decomposed, sum_single_columns, varies
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.kernels import attention, matvec, packed, rows
from devfw_vulkan.scatters import parallel_scatters

# One workgroup has a row, so a longer one is done in pieces: for parallelism, and because Mesa bounds loops.
_LONG_ROW = 1 << 14
_PIECE = 1 << 10
_NORM_REACH = 10  # Casts, reshapes and gains between a norm and a product.


def legalize(graph: Graph, device: Capabilities, *, fuse: bool) -> Graph:
    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        node = ops.rebuild(node, inputs)
        if node.op == "matmul" and node.dtype in dtypes.INTEGERS:
            return _integer_matmul(node)
        if node.op == "matmul" and fuse and matvec.suits(node):
            return _absorb_rms_norm(node)
        if node.op == "reduce" and inputs[0].shape[-1] > _LONG_ROW:
            return _reduce(inputs[0], node.attrs["kind"])
        if node.op == "scan" and node.shape[-1] > _LONG_ROW:
            return _scan(inputs[0], node.attrs["kind"])
        return node

    def is_too_wide(node: Node) -> bool:
        return not (
            attention.fits(node, device) if node.op == "attention" else rows.fits_in_registers(node.shape[-1], device)
        )

    graph = packed.share_tied_scales(parallel_scatters(graph, device))
    return decomposed(sum_single_columns(graph), is_too_wide).rewrite(rule)


def _absorb_rms_norm(matmul: Node) -> Node:
    """`(norm(x) * gain) @ w` is `(x * gain) @ w` over x's RMS, which matvec.comp finds as it reads x.

    That saves two of a language model's launches a layer. The roundings to half precision on the way are dropped.
    """
    if (found := _norm_behind(matmul.inputs[0], _NORM_REACH)) is None:
        return matmul
    x, *gains = found
    scaled = raw = x.inputs[0]
    for gain in gains:
        scaled = scaled * ops.reshape(gain, (-1,))
    return Node("normed_matmul", (scaled, matmul.inputs[1], raw), {"eps": x.attrs["eps"]}, matmul.shape, matmul.dtype)


def _norm_behind(x: Node, reach: int) -> list[Node] | None:
    """An RMS norm and the gains, alike for every row, whose product `x` is."""
    if x.op == "norm":
        return None if x.attrs["center"] else [x]
    for at, operand in enumerate(x.inputs if reach and x.op in ("cast", "mul", "reshape") else ()):
        gains = [*x.inputs[:at], *x.inputs[at + 1 :]]
        passable = operand.dtype in dtypes.FLOATS and (operand.size, operand.shape[-1:]) == (x.size, x.shape[-1:])
        if (
            passable
            and all(gain.size in (1, *gain.shape[-1:]) for gain in gains)
            and (found := _norm_behind(operand, reach - 1))
        ):
            return found + gains
    return None


def _identity(kind: str, x: Node) -> float:
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if x.dtype in dtypes.FLOATS:
        return -math.inf if kind == "max" else math.inf
    return int(np.iinfo(x.dtype).min if kind == "max" else np.iinfo(x.dtype).max)


def _in_pieces(x: Node, kind: str) -> Node:
    """[..., n] as [..., pieces, length], padded only if no length near the usual one divides n."""
    if varies(count := x.shape[-1]):  # Padding of 0 or 1 would be a plan of its own.
        length, padding = _PIECE, -(count + 2) % _PIECE + 2
    else:
        length = next((size for size in range(_PIECE, 8 * _PIECE) if count % size == 0), _PIECE)
        padding = -count % length
    x = ops.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, padding)], _identity(kind, x))
    return ops.reshape(x, (*x.shape[:-1], -1, length))


def _reduce(x: Node, kind: str) -> Node:
    if x.shape[-1] <= _LONG_ROW:
        return ops.reduce(x, kind, [-1], keep=True)
    extreme = kind.removeprefix("arg")
    pieces = _in_pieces(x, extreme)
    best_piece = _reduce(ops.reduce(pieces, extreme, [-1]), kind)
    if kind == extreme:
        return best_piece
    return best_piece * pieces.shape[-1] + ops.gather_elements(ops.reduce(pieces, kind, [-1]), best_piece, -1)


def _scan(x: Node, kind: str) -> Node:
    if x.shape[-1] <= _LONG_ROW:
        return ops.scan(x, kind, -1)
    within = ops.scan(_in_pieces(x, kind), kind, -1)
    totals = ops.reshape(ops.narrow(within, -1, within.shape[-1] - 1, 1), within.shape[:-1])
    running = _scan(ops.narrow(totals, -1, 0, totals.shape[-1] - 1), kind)
    before = ops.pad(running, [(0, 0)] * (x.ndim - 1) + [(1, 0)], _identity(kind, x))
    combine = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}[kind]
    whole = ops.pointwise(combine, within, ops.reshape(before, (*before.shape, 1)))
    return ops.narrow(ops.reshape(whole, (*x.shape[:-1], -1)), -1, 0, x.shape[-1])


def _integer_matmul(node: Node) -> Node:
    a, b = map(ops.widen, node.inputs)
    columns = ops.move_axis(b, -1, -2)
    products = ops.reshape(a, (*a.shape[:-1], 1, -1)) * ops.reshape(columns, (*b.shape[:-2], 1, *columns.shape[-2:]))
    return ops.reshape(_reduce(products, "sum"), node.shape)
