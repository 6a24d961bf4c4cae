"""Spelling out the nodes that no shader takes as they are, and joining those that one shader does together."""

from devfw.ir import Graph, Node, dtypes, ops
from devfw.kit import decomposed, sum_single_columns
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.kernels import attention, matvec, moments, packed, rows, windows
from devfw_vulkan.scatters import parallel_scatters
from devfw_vulkan.upsampling import convolve_in_phases

_NORM_REACH = 10  # Casts, reshapes and gains between a norm and a product.


def legalize(graph: Graph, device: Capabilities, *, fuse: bool) -> Graph:
    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        node = ops.rebuild(node, inputs)
        if node.op == "matmul" and node.dtype in dtypes.INTEGERS:
            return _integer_matmul(node)
        if node.op == "matmul" and fuse and matvec.suits(node):
            return _absorb_rms_norm(node)
        return windows.upright(node) if node.op == "conv" else node

    def is_too_wide(node: Node) -> bool:
        return not (
            attention.fits(node, device) if node.op == "attention" else rows.fits_in_registers(node.shape[-1], device)
        )

    graph = packed.share_tied_scales(parallel_scatters(graph, device))
    if any(node.op == "norm" for node in graph.nodes):
        graph = graph.rewrite(_norm_of_pictures)
    return decomposed(sum_single_columns(convolve_in_phases(graph)), is_too_wide).rewrite(rule)


def _norm_of_pictures(node: Node, inputs: tuple[Node, ...]) -> Node:
    node = ops.rebuild(node, inputs)
    return moments.in_two_passes(node) if node.op == "norm" else node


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


def _integer_matmul(node: Node) -> Node:
    a, b = map(ops.widen, node.inputs)
    columns = ops.move_axis(b, -1, -2)
    products = ops.reshape(a, (*a.shape[:-1], 1, -1)) * ops.reshape(columns, (*b.shape[:-2], 1, *columns.shape[-2:]))
    return ops.reshape(ops.reduce(products, "sum", [-1]), node.shape)
