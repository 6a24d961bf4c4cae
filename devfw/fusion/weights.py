"""Finding the halves behind a weight that is widened from them."""

from devfw.ir import Constant, Node, dtypes, ops
from devfw.ir.ops.basic import make
from devfw.ir.packed import REACH


def unwidened(weight: Node) -> Node:
    """`weight` in the halves that it is stored as, if it is float32 only by a cast. Otherwise `weight` itself."""
    return _unwidened(weight, REACH)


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
