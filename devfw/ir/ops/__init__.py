"""The constructors of nodes. Each checks its arguments, works out the result's type, and folds what it can."""

from devfw.ir.ops.basic import constant, full, is_fixed, origin, placeholder, rebuild, scalar_value, table
from devfw.ir.ops.elementwise import cast, maximum, minimum, pointwise, where, widen
from devfw.ir.ops.heavy import attention, conv, dequantize, matmul, pool
from devfw.ir.ops.moves import concat, gather, gather_elements, pad, scatter
from devfw.ir.ops.rows import argsort, norm, reduce, scan, softmax
from devfw.ir.ops.views import broadcast_shapes, expand, flip, move_axis, narrow, permute, reshape, strided_slice

__all__ = [
    "argsort",
    "attention",
    "broadcast_shapes",
    "cast",
    "concat",
    "constant",
    "conv",
    "dequantize",
    "expand",
    "flip",
    "full",
    "gather",
    "gather_elements",
    "is_fixed",
    "matmul",
    "maximum",
    "minimum",
    "move_axis",
    "narrow",
    "norm",
    "origin",
    "pad",
    "permute",
    "placeholder",
    "pointwise",
    "pool",
    "rebuild",
    "reduce",
    "reshape",
    "scalar_value",
    "scan",
    "scatter",
    "softmax",
    "strided_slice",
    "table",
    "where",
    "widen",
]
