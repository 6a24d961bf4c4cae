"""Finding the smaller form behind a weight that is quantized, or widened from halves."""

from typing import NamedTuple

from devfw.ir import Constant, Node, dtypes, ops
from devfw.ir.ops.basic import make

_REACH = 16  # Ops to look back through. No exporter puts more between a weight and its use.


class Quantized(NamedTuple):
    """The operands of `ops.dequantize`, which describes them. Both are constants."""

    codes: Node
    scales: Node
    bits: int


def quantized(weight: Node) -> Quantized | None:
    """The packed [N, K] form of a matmul's [K, N] operand, if it has one. Casts to other floats are passed over."""
    return _packed(weight, transposed=True) if weight.ndim == 2 else None


def _packed(weight: Node, reach: int = _REACH, *, transposed: bool) -> Quantized | None:
    node = ops.origin(weight)
    if node is weight or not reach:
        return None
    if node.op == "dequantize":
        return None if transposed else Quantized(node.inputs[0], node.inputs[1], node.attrs["bits"])
    if node.op == "permute" or (node.op == "cast" and node.dtype in dtypes.FLOATS):
        return _packed(node.inputs[0], reach - 1, transposed=transposed != (node.op == "permute"))
    if node.op != "concat" or node.attrs["axis"] != int(transposed):
        return None
    parts = [part for x in node.inputs if (part := _packed(x, reach - 1, transposed=transposed))]
    if len(parts) < len(node.inputs) or len({(p.bits, p.scales.shape[1], p.scales.dtype) for p in parts}) > 1:
        return None
    codes, scales = ops.concat([p.codes for p in parts], 0), ops.concat([p.scales for p in parts], 0)
    return Quantized(codes, scales, parts[0].bits)


def unwidened(weight: Node) -> Node:
    """`weight` in the halves that it is stored as, if it is float32 only by a cast. Otherwise `weight` itself."""
    return _unwidened(weight, _REACH)


def _unwidened(weight: Node, reach: int) -> Node:
    node = ops.origin(weight)
    if node is weight or node.dtype != dtypes.FLOAT32 or not reach:
        return weight
    if node.op == "cast":
        (stored,) = node.inputs
        is_stored = isinstance(stored, Constant) and stored.recipe is None and stored.dtype in dtypes.HALVES
        return stored if is_stored else weight
    if node.op not in ("permute", "reshape", "slice", "concat"):
        return weight
    parts = [_unwidened(x, reach - 1) for x in node.inputs]
    dtype = parts[0].dtype
    is_narrow = dtype in dtypes.HALVES and all(part.dtype == dtype for part in parts)
    return make(node.op, parts, node.shape, dtype, **node.attrs) if is_narrow else weight
