"""Affine quantization: a float is `(integer - zero_point) * scale`. Every scheme is this, with its own blocks."""

from collections.abc import Sequence

from devfw.ir import Constant, Node, ops
from devfw.ir.dtypes import FLOAT32, FLOAT64, INT8, INT32, UINT8, DType
from devfw.ir.packed import from_bytes
from devfw.lowering.aten.common import Operand, clip, require


def as_float(x: Operand) -> Node:
    """Files widen the scales that they compute to float64, which few GPUs have. This undoes it."""
    if not isinstance(x, Node):
        return ops.constant(x, FLOAT32)
    return ops.cast(x.inputs[0] if x.op == "cast" and x.dtype == FLOAT64 else x, FLOAT32)


def split_blocks(x: Node, block: Sequence[int]) -> Node:
    """`x` with each axis as two: which block, and where in it."""
    fits = len(block) == x.ndim and all(
        extent > 0 and size % extent == 0 for size, extent in zip(x.shape, block, strict=True)
    )
    require(fits, f"blocks of {list(block)} do not divide {x}")
    return ops.reshape(
        x, [part for size, extent in zip(x.shape, block, strict=True) for part in (size // extent, extent)]
    )


def _per_block(parameter: Operand, blocks: Node) -> Node:
    values = as_float(parameter)
    shape = [1 if axis % 2 else size for axis, size in enumerate(blocks.shape)]
    return ops.reshape(values, () if values.size == 1 else shape)


def channel_block(x: Node, axis: int) -> list[int]:
    return [1 if other == axis % x.ndim else size for other, size in enumerate(x.shape)]


def token_block(x: Node) -> list[int]:
    return [1] * (x.ndim - 1) + [x.shape[-1]]


def steps(x: Node, scale: Operand, zero_point: Operand | None, low: float, high: float) -> Node:
    """The quantized values, as floats. The parameters broadcast against `x`."""
    rounded = ops.pointwise("round", ops.cast(x, FLOAT32) * (1 / as_float(scale)))
    return clip(rounded if zero_point is None else rounded + as_float(zero_point), low, high)


def quantize(
    x: Node,
    block: Sequence[int] | None,
    scale: Operand,
    zero_point: Operand | None,
    low: float,
    high: float,
    dtype: DType | None,
) -> Node:
    """With no `block`, one scale serves the whole tensor."""
    blocks = x if block is None else split_blocks(x, block)
    zero = None if zero_point is None else _per_block(zero_point, blocks)
    values = ops.reshape(steps(blocks, _per_block(scale, blocks), zero, low, high), x.shape)
    return ops.cast(values, INT32 if dtype is None else dtype)


def dequantize(x: Node, block: Sequence[int] | None, scale: Operand, zero_point: Operand | None, bits: int = 8) -> Node:
    """The float32 values. `bits` is how many the integers need."""
    scale, zero_point = as_float(scale), None if zero_point is None or _is_zero(zero_point) else as_float(zero_point)
    parameters = [scale] if zero_point is None else [scale, zero_point]
    if x.dtype in (INT8, UINT8) and x.ndim > 1 and x.size and all(map(ops.is_fixed, (x, *parameters))):
        block = None if all(parameter.size == 1 for parameter in parameters) else block
        if (weight := _packed_weight(x, block, bits, *parameters)) is not None:
            return weight
    blocks = ops.cast(x if block is None else split_blocks(x, block), FLOAT32)
    centered = blocks if zero_point is None else blocks - _per_block(zero_point, blocks)
    return ops.reshape(centered * _per_block(scale, blocks), x.shape)


def _is_zero(zero_point: Operand) -> bool:
    if isinstance(zero_point, Node):
        return isinstance(zero_point, Constant) and not zero_point.value.any()
    return not zero_point


def _packed_weight(x: Node, block: Sequence[int] | None, bits: int, *parameters: Node) -> Node | None:
    """Bytes with a scale, and maybe a zero point, in the form that backends multiply by without unpacking."""

    def in_rows(rows: int) -> list[Node]:
        return [ops.reshape(parameter, (rows if parameter.size > 1 else 1, -1)) for parameter in parameters]

    if block is None and x.ndim == 2 and bits == 8:
        return None  # Either axis may be the depth. Spelled out, it is packed for the product that reads it.
    if block is not None and x.ndim == 2 and block[0] > 1 and block[1] == 1:
        flipped, *rest = (ops.permute(part, (1, 0)) for part in (x, *in_rows(x.shape[0] // block[0])))
        weight = _packed_weight(flipped, block[::-1], bits, *rest)
        return None if weight is None else ops.permute(weight, (1, 0))
    if block is not None and (block[0] != 1 or (x.ndim > 2 and tuple(block[1:]) != x.shape[1:])):
        return None
    matrix, (scales, *zeros) = ops.reshape(x, (x.shape[0], -1)), in_rows(x.shape[0])
    packed = from_bytes(matrix, scales, zeros[0] if zeros else None, 4 if bits <= 4 and matrix.shape[1] % 2 == 0 else 8)
    return ops.reshape(ops.dequantize(packed.codes, packed.scales, bits=packed.bits, offsets=packed.offsets), x.shape)


def bits_for(low: float | None, high: float | None, dtype: DType) -> int:
    least, most = (0, 15) if dtype == UINT8 else (-8, 7)
    return 4 if low is not None and high is not None and low >= least and high <= most else 8


def unpack(codes: Node, bits: int, *, high_first: bool) -> Node:
    """The int8 values in bytes that each hold several, every one raised by 2 ** (bits - 1)."""
    shifts = range(0, 8, bits)[:: -1 if high_first else 1]
    wide = ops.reshape(ops.cast(codes, INT32), (*codes.shape, 1))
    values = (ops.pointwise("shr", wide, ops.constant(list(shifts), INT32)) & (2**bits - 1)) - 2 ** (bits - 1)
    return ops.cast(ops.reshape(values, (*codes.shape[:-1], codes.shape[-1] * len(shifts))), INT8)


def choose_parameters(
    x: Node, block: Sequence[int], low: float, high: float, eps: float, *, symmetric: bool
) -> list[Node]:
    """The scale and the zero point that fit each block's range, which is widened to include zero."""
    blocks, axes = split_blocks(ops.cast(x, FLOAT32), block), range(1, 2 * x.ndim, 2)
    least, most = ops.minimum(ops.reduce(blocks, "min", axes), 0), ops.maximum(ops.reduce(blocks, "max", axes), 0)
    if symmetric:
        scale = ops.maximum(ops.maximum(-least, most) / ((high - low) / 2), eps)
        return [scale, ops.full(scale.shape, int((high + low + 1) / 2), INT32)]
    scale = ops.maximum((most - least) / (high - low), eps)
    return [scale, ops.cast(clip(low - ops.pointwise("round", least / scale), low, high), INT32)]
