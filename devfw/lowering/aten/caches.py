"""The two calls that mark a stored language model's attention and its output layer. They are devfw's own, not ATen's.

The model is traced on rows of one token each. `devfw.language.steps` says how the rows relate, and adds the cache.
"""

import math
from collections.abc import Sequence

from devfw.errors import Unsupported
from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32
from devfw.lowering.aten.common import iota
from devfw.lowering.aten.scatters import put_rows
from devfw.lowering.table import lowers

ATTEND = "devfw.attend.default"
SCORED = "devfw.scored.default"


@lowers(SCORED)
def scored(hidden: Node) -> Node:
    """What the output layer reads. Of a prompt, only the last row needs to go on."""
    return hidden


@lowers(ATTEND)
def attend(
    query: Node,
    key: Node,
    value: Node,
    shown: Node | None,
    sinks: Node | None,
    scale: float,
    softcap: float,
    _sizes: Sequence[int],
    caches: Sequence[Node] = (),
    positions: Node | None = None,
    room: int = 0,
    apart: bool = False,
) -> tuple[Node, ...]:
    """Attention for rows of [N, heads, 1, depth], and then the two `caches` with the rows' keys and values in them.

    A cache is [heads, slots * room, depth]. If `apart`, row n belongs to the text in slot n, and else all to that in
    slot 0. A row sees the keys up to its position, less those that `shown` hides. At position -1 it is idle: it sees
    nothing, and writes to the last entry of its slot, which no text reaches. `_sizes` are for whoever makes the caches.
    """
    if positions is None:
        raise Unsupported("this is a language model: run it with devfw.LanguageModel, or devfw generate, chat or serve")
    rows, texts = query.shape[0], query.shape[0] if apart else 1
    blank = int(sinks is not None)  # A sink's weight goes to no value. So it is the mask of a first entry of zeros.
    places = ops.where(positions < 0, room - 1, positions + blank)
    if apart:
        places = places + ops.cast(iota(rows), places.dtype) * room

    def by_text(x: Node) -> Node:
        return x if apart else ops.permute(x, (2, 1, 0, 3))

    def write(cache: Node, new: Node) -> Node:
        by_head = ops.permute(ops.reshape(new, (rows, new.shape[1], new.shape[3])), (1, 0, 2))
        return put_rows(cache, 1, places, ops.cast(by_head, cache.dtype), unique=True)

    def in_slots(cache: Node) -> Node:
        slots = ops.reshape(cache, (cache.shape[0], -1, room, cache.shape[2]))
        return ops.permute(ops.narrow(slots, 1, 0, texts), (1, 0, 2, 3))

    keys, values = map(write, caches, (key, value))
    mask = None if shown is None else ops.where(by_text(shown), ops.constant(0, FLOAT32), -math.inf)
    if sinks is not None:
        others = 0.0 if mask is None else ops.narrow(ops.pad(mask, [(0, 0)] * 3 + [(1, 0)]), 3, 0, room)
        mask = ops.where(iota(room) < 1, ops.reshape(sinks, (1, -1, 1, 1)), others)
    limit = ops.reshape(positions + (1 + blank), (texts, -1))
    queries = ops.cast(by_text(query), keys.dtype)
    mixed = ops.attention(queries, in_slots(keys), in_slots(values), scale, mask=mask, limit=limit, softcap=softcap)
    return ops.cast(by_text(mixed), query.dtype), keys, values
