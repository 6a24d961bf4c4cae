"""Looking up rows of a quantized table, or matrices of a quantized stack."""

from devfw.ir import Constant, Node, ops
from devfw.ir.dtypes import FLOATS
from devfw.ir.packed import Quantized


def _packed_table(table: Node) -> Quantized | None:
    """The packed form of `table`, with a whole number of rows for each index of its first axis."""
    entries = table.shape[0]
    while table.ndim > 2:
        view = ops.origin(table)
        if view.op not in ("reshape", "cast") or view.dtype not in FLOATS:
            return None
        table = view.inputs[0]
    return Quantized.of(table) if table.ndim == 2 and table.shape[0] % entries == 0 else None


def packed_rows(node: Node) -> Node | None:
    """Gather first and unpack after, so that the table stays packed, and a matmul that is tied to it shares it."""
    if node.op != "gather" or node.attrs["axis"] != 0:
        return None
    table, indices = node.inputs
    packed = _packed_table(table) if isinstance(table, Constant) and table.size else None
    if packed is None:
        return None
    rows = packed.picked(table.shape[0], ops.reshape(indices, (indices.size,)))
    return ops.cast(ops.reshape(rows, node.shape), node.dtype)
