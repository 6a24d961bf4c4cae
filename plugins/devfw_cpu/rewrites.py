"""Changes to a kernel that suit this backend alone."""

import dataclasses

from devfw.ir import Constant, Node, ops
from devfw.ir.dtypes import FLOAT32
from devfw.kit import Buffer, Expr, Kernel, Layout, load, quantized, walk


def by_channel(factor: Expr, anchor: Node) -> Constant | None:
    """The constant that `factor` loads, if it has a float for each of the anchor's output channels."""
    channels, place = anchor.shape[-1], factor.plain
    if place is None or place.layout != Layout.of([(anchor.size // channels, 0), (channels, 1)]):
        return None
    scale = place.buffer.constant
    return scale if scale is not None and (scale.size, scale.dtype) == (channels, FLOAT32) else None


def fold_scale(kernel: Kernel) -> Kernel:
    """Move a scale for each output channel, such as a batch norm's, from a product's epilogue into its weight."""
    anchor = kernel.anchor
    if anchor is None or anchor.op not in ("conv", "matmul") or anchor.dtype != FLOAT32:
        return kernel
    x, weight = anchor.inputs
    roots = [write.value for write in kernel.writes]
    expressions = walk(roots)
    users = [expr for expr in expressions for arg in expr.args if arg.op == "result"]
    if len(users) != 1 or users[0].op != "mul" or any(root.op == "result" for root in roots):
        return kernel
    result, factor = sorted(users[0].args, key=lambda arg: arg.op != "result")
    scale = by_channel(factor, anchor)
    if scale is None or not isinstance(weight, Constant) or weight.dtype != FLOAT32 or quantized(weight):
        return kernel
    scaled = weight * ops.reshape(scale, (-1, *[1] * (weight.ndim - 1)) if anchor.op == "conv" else (-1,))
    assert isinstance(scaled, Constant)
    new = {users[0]: result}
    for expr in expressions:
        args = tuple(new[arg] for arg in expr.args)
        new.setdefault(expr, dataclasses.replace(expr, args=args) if args else expr)
    writes = [write._replace(value=new[write.value]) for write in kernel.writes]
    operands = [kernel.operands[0], load(Buffer("constant", FLOAT32, scaled.size, scaled))]
    return Kernel(kernel.size, writes, ops.rebuild(anchor, (x, scaled)), operands)
