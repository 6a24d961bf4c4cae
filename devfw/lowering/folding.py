"""Keeping large constants from folding on the host, for calls whose author has asked for a device."""

from devfw.ir import Node, ops
from devfw.lowering.table import lowers

COMPUTED = "devfw.computed"  # (tensor) -> the same tensor

_MOST_FOLDED = 1 << 16  # Masks and ranges fold, and patterns can then read them. numpy takes a millisecond for these.


@lowers(COMPUTED)
def _computed(x: Node) -> Node:
    return Node("reshape", (x,), {}, x.shape, x.dtype) if ops.is_fixed(x) and x.size > _MOST_FOLDED else x
