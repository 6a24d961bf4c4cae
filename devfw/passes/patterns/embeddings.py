"""Looking up rows of a quantized table, or matrices of a quantized stack."""

from devfw.fusion import Quantized, quantized
from devfw.ir import Constant, Node, ops
from devfw.ir.dtypes import FLOAT32, FLOATS, INT32


def _packed_table(table: Node) -> Quantized | None:
    """The packed form of `table`, with one row for each index of its first axis."""
    entries = table.shape[0]
    while table.ndim > 2:
        view = ops.origin(table)
        if view.op not in ("reshape", "cast") or view.dtype not in FLOATS:
            return None
        table = view.inputs[0]
    packed = quantized(ops.permute(table, (1, 0))) if table.ndim == 2 and table.shape[0] % entries == 0 else None
    if packed is None:
        return None
    return Quantized(ops.reshape(packed.codes, (entries, -1)), ops.reshape(packed.scales, (entries, -1)), packed.bits)


def packed_rows(node: Node) -> Node | None:
    """Gather first and unpack after, so that the table stays packed, and a matmul that is tied to it shares it."""
    if node.op != "gather" or node.attrs["axis"] != 0:
        return None
    table, indices = node.inputs
    packed = _packed_table(table) if isinstance(table, Constant) and table.size else None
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
