"""Making the gates of a recurrent cell the epilogue of its product, so that a step is one dispatch.

A unit's gates lie a quarter or a third of the columns apart, and an epilogue sees four neighbours. So the weight's
columns are dealt out anew, with each unit's gates side by side. A "result" whose `value` is a number is that neighbour.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from devfw.ir import Constant, Node, ops
from devfw.ir.dtypes import FLOAT32
from devfw.kit import Buffer, Expr, Kernel, Layout, Place, Schedule, Write, always, load, now, quantized, reindex, walk
from devfw_vulkan.expressions import rewritten

_QUAD = 4
_MOST_PADDED_FLOPS = 1 << 28  # Three gates get a fourth of zeros. In a larger product that costs more than a dispatch.


def fuse_gates(schedule: Schedule) -> Schedule:
    readers: dict[Buffer, list[Kernel]] = defaultdict(list)
    for kernel in schedule.kernels:
        for buffer in kernel.reads():
            readers[buffer].append(kernel)
    new: dict[Kernel, Kernel | None] = {}
    for product in filter(_may_have_gates, schedule.kernels):
        gates, *others = readers[product.writes[0].place.buffer] or [product]
        if gates.anchor is None and not others and gates not in new and (cell := _cell(product, gates)):
            new[product], new[gates] = None, cell
    if not new:
        return schedule
    kernels = [kept for kernel in schedule.kernels if (kept := new.get(kernel, kernel))]
    return dataclasses.replace(schedule, levels=_in_levels(kernels))


def _may_have_gates(kernel: Kernel) -> bool:
    if kernel.anchor is None or (kernel.op, kernel.anchor.dtype, len(kernel.writes)) != ("matmul", FLOAT32, 1):
        return False
    weight, ((buffer, layout), _) = kernel.anchor.inputs[1], kernel.writes[0]
    if not isinstance(weight, Constant) or weight.ndim != 2 or quantized(weight):
        return False
    is_whole = buffer.role == "temporary" and always(buffer.size, kernel.size) and layout.is_contiguous
    return is_whole and all(read.role != "state" for read in kernel.reads())  # State may be overwritten meanwhile.


def _cell(product: Kernel, gates: Kernel) -> Kernel | None:
    """The two as one kernel, if `gates` reads the product as three or four blocks of columns and in no other way."""
    assert product.anchor is not None
    (made,), (x, weight), values = product.writes, product.anchor.inputs, [write.value for write in gates.writes]
    loads = {expr.plain for expr in walk(values) if expr.place and expr.place.buffer is made.place.buffer}
    count, columns = len(loads), weight.shape[1]
    if count not in (3, _QUAD) or columns % count or None in loads or not always(gates.size * count, product.size):
        return None
    if count < _QUAD and now(product.flops) > _MOST_PADDED_FLOPS:
        return None
    rows, units = product.size // columns, columns // count
    spread = Layout.of([(gates.size, 1), (_QUAD, 0)])  # All four neighbours work out the same unit.
    results: dict[Place | None, Expr] = {}
    for gate in range(count):
        block = Layout.of([(rows, columns), (units, 1)], gate * units)
        place, layout = Place(made.place.buffer, block), block.after(spread)
        if place not in loads or layout is None or (value := reindex([made.as_read()], layout)) is None:
            return None
        (results[place],) = rewritten(value, partial(_as_neighbour, gate))
    moved = reindex(values, spread, lambda expr: results.get(expr.plain))
    layouts = [layout for write in gates.writes if (layout := write.place.layout.after(spread))]
    if moved is None or len(layouts) < len(moved):
        return None
    writes = [
        Write(Place(old.place.buffer, layout), value)
        for old, layout, value in zip(gates.writes, layouts, moved, strict=True)
    ]
    dealt = _dealt_out(weight, count)
    anchor = ops.matmul(x, dealt)
    anchor.source = product.anchor.source
    return Kernel(
        anchor.size, writes, anchor, [product.operands[0], load(Buffer("constant", dealt.dtype, dealt.size, dealt))]
    )


def _as_neighbour(gate: int, expr: Expr) -> Expr:
    return dataclasses.replace(expr, value=gate) if expr.op == "result" else expr


def _dealt_out(weight: Node, count: int) -> Constant:
    blocks = ops.reshape(ops.permute(weight, (1, 0)), (count, -1, weight.shape[0]))
    blocks = ops.pad(blocks, [(0, _QUAD - count), (0, 0), (0, 0)])
    dealt = ops.permute(ops.reshape(ops.permute(blocks, (1, 0, 2)), (-1, weight.shape[0])), (1, 0))
    assert isinstance(dealt, Constant)
    return dealt


def _in_levels(kernels: Sequence[Kernel]) -> list[list[Kernel]]:
    """Each as early as it may run, given that they may run in this order."""
    written: dict[Buffer, int] = defaultdict(int)  # The level after its last writer.
    read: dict[Buffer, int] = defaultdict(int)
    levels: dict[int, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        targets = [write.place.buffer for write in kernel.writes]
        in_place = [buffer for buffer in targets if kernel.op == "scatter" or buffer.role == "state"]
        level = max(
            [0, *(written[buffer] for buffer in kernel.reads() + in_place), *(read[buffer] for buffer in targets)]
        )
        levels[level].append(kernel)
        for last, buffers in ((read, kernel.reads()), (written, targets)):
            last.update({buffer: max(last[buffer], level + 1) for buffer in buffers})
    return [levels[level] for level in sorted(levels)]
