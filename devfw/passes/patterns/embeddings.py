"""Looking up rows of a quantized table."""

from devfw.fusion import quantized
from devfw.ir import Constant, Node, ops
from devfw.ir.dtypes import FLOAT32, INT32


def packed_rows(node: Node) -> Node | None:
    """Gather first and unpack after, so that the table stays packed, and a matmul that is tied to it shares it."""
    if node.op != "gather" or node.attrs["axis"] != 0:
        return None
    table, indices = node.inputs
    packed = quantized(ops.permute(table, (1, 0))) if isinstance(table, Constant) and table.ndim == 2 else None
    if packed is None:
        return None
    rows = ops.reshape(indices, (indices.size,))
    codes = ops.cast(ops.gather(packed.codes, rows, 0), INT32)
    if packed.bits == 4:
        codes = ops.pointwise("shr", ops.reshape(codes, (*codes.shape, 1)), ops.constant([0, 4], INT32)) & 15
    groups = (rows.size, packed.scales.shape[1])
    steps = ops.reshape(ops.cast(codes - 2 ** (packed.bits - 1), FLOAT32), (*groups, -1))
    scales = ops.reshape(ops.cast(ops.gather(packed.scales, rows, 0), FLOAT32), (*groups, 1))
    return ops.cast(ops.reshape(steps * scales, node.shape), node.dtype)
