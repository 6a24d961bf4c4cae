"""Quantized weights as the shaders read them."""

from devfw.ir import Constant, Node, ops
from devfw.ir.dtypes import FLOAT16, FLOAT32
from devfw.kit import Buffer, Expr, Layout, Place, Quantized, load
from devfw_vulkan.expressions import Codes
from devfw_vulkan.kernels.operands import constant_buffer
from devfw_vulkan.launch import Launch

_SINGLES, _HALVES, _CODED = 1, 2, 3


def _as_floats(numbers: Node) -> Node:
    return numbers if numbers.dtype == FLOAT16 else ops.cast(numbers, FLOAT32)


def _in_fours(matrix: Node) -> Buffer:
    """[N, G] as [N / 4, G, 4]. numpy joins four slices several times as fast as it copies a transposition."""
    fours = ops.reshape(ops.pad(matrix, [(0, -matrix.shape[0] % 4), (0, 0)]), (-1, 4, matrix.shape[1], 1))
    return constant_buffer(ops.concat([ops.narrow(fours, 1, column, 1) for column in range(4)], 3))


def describe(launch: Launch, weight: Quantized) -> None:
    """Give shaders/lib/packed.glsl its constants and parameters."""
    launch.constants |= {"CODE_BITS": weight.bits, "GROUP": weight.group, "BLOCK": weight.block or 1}
    launch.addresses(codes=constant_buffer(weight.codes))
    if weight.high is not None:
        launch.addresses(high_bits=constant_buffer(weight.high))
    launch.sizes(groups=weight.scales.shape[1])
    for name, numbers in (("scales", weight.scales), ("offsets", weight.offsets)):
        if weight.block and (inner := Quantized.of(numbers)):
            launch.constants[name.upper()] = _CODED
            steps = ops.cast(inner.scales, FLOAT32)
            launch.addresses(**{name: _in_fours(inner.codes), f"{name}_steps": _in_fours(steps)})
        elif numbers is not None:
            launch.constants[name.upper()] = _HALVES if numbers.dtype == FLOAT16 else _SINGLES
            launch.addresses(**{name: _in_fours(_as_floats(numbers))})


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
