"""Quantized weights as the shaders read them."""

from collections.abc import Iterator

import numpy as np

from devfw.ir import Constant, Graph, Node, ops
from devfw.ir.dtypes import FLOAT16, FLOAT32, INT32, UINT8, DType
from devfw.kit import Expr, Layout, Place, Quantized, load, quantized
from devfw_vulkan.expressions import Codes
from devfw_vulkan.kernels.operands import constant_buffer
from devfw_vulkan.launch import Launch

_FORMS = {FLOAT32: 1, FLOAT16: 2, UINT8: 3}


def _as_floats(numbers: Node) -> Node:
    return numbers if numbers.dtype == FLOAT16 else ops.cast(numbers, FLOAT32)


def _in_fours(matrix: Node) -> Node:
    """[N, G] as [N / 4, G, 4]. numpy joins four slices several times as fast as it copies a transposition."""
    fours = ops.reshape(ops.pad(matrix, [(0, -matrix.shape[0] % 4), (0, 0)]), (-1, 4, matrix.shape[1], 1))
    return ops.reshape(ops.concat([ops.narrow(fours, 1, column, 1) for column in range(4)], 3), (-1,))


def _tables(weight: Quantized) -> Iterator[tuple[str, Node, DType]]:
    """The matrices behind the scales and offsets, each with its name and its type in shaders/lib/packed.glsl."""
    for name, numbers in (("scales", weight.scales), ("offsets", weight.offsets)):
        if weight.block and (inner := Quantized.of(numbers)):
            yield name, inner.codes, UINT8
            yield f"{name}_steps", inner.scales, FLOAT32
        elif numbers is not None:
            yield name, numbers, _as_floats(numbers).dtype


def describe(launch: Launch, weight: Quantized) -> None:
    """Give shaders/lib/packed.glsl its constants and parameters."""
    launch.constants |= {"CODE_BITS": weight.bits, "GROUP": weight.group, "BLOCK": weight.block or 1}
    launch.addresses(codes=constant_buffer(weight.codes))
    if weight.high is not None:
        launch.addresses(high_bits=constant_buffer(weight.high))
    launch.sizes(groups=weight.scales.shape[1])
    for name, matrix, dtype in _tables(weight):
        launch.addresses(**{name: constant_buffer(_in_fours(ops.cast(matrix, dtype)))})
        if not name.endswith("_steps"):
            launch.constants[name.upper()] = _FORMS[dtype]


def share_tied_scales(graph: Graph) -> Graph:
    """Let an embedding read its scales in the layout of the product that is tied to it, and not from a second copy."""
    weights = (quantized(node.inputs[1]) for node in graph.nodes if node.op == "matmul")
    tables = (table for weight in weights if weight for table in _tables(weight))
    types = {matrix.key: dtype for _, matrix, dtype in tables if isinstance(matrix, Constant)}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        matrix = inputs[0] if node.op == "gather" and node.attrs["axis"] == 0 else None
        if not isinstance(matrix, Constant) or matrix.key not in types:
            return ops.rebuild(node, inputs)
        count, groups = matrix.shape
        rows = ops.reshape(ops.cast(inputs[1], INT32), (*inputs[1].shape, 1))
        rows = ops.minimum(ops.maximum(rows, 0), count - 1)  # The gather of the codes reports a wrong one.
        places = (rows & -4) * groups + (rows & 3) + ops.constant(np.arange(groups) * 4, INT32)
        return ops.cast(ops.gather(_in_fours(ops.cast(matrix, types[matrix.key])), places, 0), node.dtype)

    return graph.rewrite(rule) if types else graph


def one_by_one(weight: Quantized) -> Expr:
    """The values by the index of [N, K], for groups so odd that a load would straddle two."""
    assert isinstance(weight.codes, Constant) and weight.high is None

    def by_code(numbers: Node) -> Expr:
        return load(constant_buffer(_as_floats(numbers)), Layout.of([(numbers.size, 1), (weight.group, 0)]))

    codes = Codes("constant", weight.codes.dtype, weight.codes.size, weight.codes, weight.bits)
    steps = Expr("load", FLOAT32, place=Place(codes, Layout.contiguous(weight.scales.size * weight.group)))
    values = Expr("mul", FLOAT32, (steps, by_code(weight.scales)))
    if weight.offsets is None:
        return values
    middles = ops.cast(weight.offsets, FLOAT32) + ops.cast(weight.scales, FLOAT32) * (1 << weight.bits - 1)
    return Expr("add", FLOAT32, (values, by_code(middles)))
