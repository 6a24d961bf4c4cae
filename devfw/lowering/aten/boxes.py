"""Non-maximum suppression.

With the boxes in order of score, one is kept if no kept box before it overlaps it. Each turn of a loop takes the first
boxes that are still open, settles what it can among those, and closes all that the kept ones overlap. So memory grows
with the number of boxes and not with its square, and boxes that are already closed cost no turn.
"""

from collections.abc import Sequence

from devfw.ir import Node, ops
from devfw.ir.dtypes import BOOL
from devfw.lowering.aten.common import along, clip, equal, iota, require, select
from devfw.lowering.aten.counted import ranks, true_first
from devfw.lowering.deferred import WHILE, written_as
from devfw.lowering.table import lowers
from devfw.program import Argument, Ref
from devfw.program.builder import Builder

_BATCH = 256
_ROUNDS = 4  # In a turn. Each keeps one box at least, and as a rule most of those that it will keep.


def _any(x: Node) -> Node:
    """Along the last axis."""
    return ops.reduce(x, "max", [-1]) if x.shape[-1] else ops.full(x.shape[:-1], False, BOOL)


def _overlaps(rows: Node, columns: Node, threshold: float) -> Node:
    """For each pair of boxes, whether their intersection over their union is above the threshold.

    Where boxes have a fifth number, that is their class, and only those of one class overlap.
    """
    a = [along(select(rows, 1, corner), 0, 2) for corner in range(4)]
    b = [along(select(columns, 1, corner), 1, 2) for corner in range(4)]
    width, height = (ops.minimum(a[i + 2], b[i + 2]) - ops.maximum(a[i], b[i]) for i in range(2))
    common = ops.maximum(width, 0) * ops.maximum(height, 0)
    area_a, area_b = ((right - left) * (bottom - top) for left, top, right, bottom in (a, b))
    is_close = common / (area_a + area_b - common) > threshold
    return is_close if rows.shape[1] == 4 else is_close & equal(ops.narrow(rows, 1, 4, 1), select(columns, 1, 4))


@lowers("devfw.nms_start")
def start(boxes: Node, scores: Node) -> list[Node]:
    """The order of the scores and the boxes in it, whether any is open, which are open, and which are kept."""
    fits = scores.ndim == 1 and boxes.shape in ((scores.size, 4), (scores.size, 5))
    require(fits, f"the boxes {boxes} do not fit the scores {scores}")
    order = ops.argsort(scores, 0, descending=True)
    is_open, is_kept = (ops.full(scores.shape, value, BOOL) for value in (True, False))
    return [order, ops.widen(ops.gather(boxes, order, 0)), _any(is_open), is_open, is_kept]


@lowers("devfw.nms_turn")
def turn(boxes: Node, threshold: float, is_open: Node, is_kept: Node) -> list[Node]:
    count, places = true_first(is_open)
    slot = iota(_BATCH)
    batch = ops.gather(boxes, ops.gather(places, ops.minimum(slot, places.size - 1), 0), 0)
    yields_to = _overlaps(batch, batch, threshold) & (slot < along(slot, 0, 2))
    waiting, kept = slot < count, ops.full((_BATCH,), False, BOOL)
    for _ in range(_ROUNDS):
        kept = kept | (waiting & ~_any(yields_to & waiting))
        waiting = waiting & ~kept & ~_any(yields_to & kept)
    slots = ranks(is_open) - 1
    newly_kept = is_open & (slots < _BATCH) & ops.gather(kept, clip(slots, 0, _BATCH - 1), 0)
    # No open box overlaps a kept one that comes after it, so their order need not be compared.
    is_open = is_open & ~newly_kept & ~_any(_overlaps(boxes, batch, threshold) & kept)
    return [_any(is_open), is_open, is_kept | newly_kept]


@written_as("torchvision.nms.default")
def nms(builder: Builder, _op: str, boxes: Ref, scores: Ref, threshold: Argument) -> list[Ref]:
    order, ranked, any_open, *marks = builder.call_for(5, "devfw.nms_start", boxes, scores)

    def one_turn(given: Sequence[Ref]) -> Sequence[Ref]:
        return builder.call_for(3, "devfw.nms_turn", ranked, threshold, *given)

    _, is_kept = builder.call_for(2, WHILE, any_open, tuple(marks), builder.body(2, one_turn))
    return [builder.call("aten.masked_select.default", order, is_kept)]
