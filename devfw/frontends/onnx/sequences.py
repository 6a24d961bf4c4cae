"""Sequences of tensors, as far as exporters use them inside a model. Each is taken apart while the file is read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from devfw.errors import Unsupported
from devfw.frontends.onnx.graph import Items, Rule, Use, Value
from devfw.ir.dtypes import INT64

EARLIER = "earlier"  # In the body of a loop, this stands for all that a sequence held before the turn.


class _Pieces(NamedTuple):
    """Several items, whose number only the lowering knows."""

    x: Value
    split: Value = None
    axis: int = 0
    keepdims: int = 0


def appended(sequence: Value) -> Value:
    """The one tensor that a turn of a loop has added."""
    if not isinstance(sequence, Items) or sequence.parts[:-1] != (EARLIER,) or isinstance(sequence.parts[1], _Pieces):
        raise Unsupported("a Loop that does more with a sequence than to append one tensor in each turn")
    return sequence.parts[1]


def extended(sequence: Items, rows: Value) -> Items:
    return Items((*sequence.parts, _Pieces(rows)))


def _parts(use: Use) -> list[Value]:
    if not isinstance(use.inputs[0], Items):
        raise Unsupported(f"{use.name} of a sequence that comes from outside its graph")
    return list(use.inputs[0].parts)


def _listed(use: Use) -> list[Value]:
    if any(part == EARLIER or isinstance(part, _Pieces) for part in _parts(use)):
        raise Unsupported(f"{use.name} of a sequence whose length is not fixed")
    return _parts(use)


def _position(use: Use, value: Value) -> int:
    if not isinstance(position := use.translator.known(value), int):
        raise Unsupported(f"{use.name} at a position that is no constant")
    return position


def _only_pieces(use: Use) -> _Pieces | None:
    parts = _parts(use)
    return parts[0] if len(parts) == 1 and isinstance(parts[0], _Pieces) else None


def _insert(use: Use) -> Sequence[Value]:
    parts = _parts(use) if use.input(2) is None else _listed(use)
    parts.insert(len(parts) if use.input(2) is None else _position(use, use.inputs[2]), use.inputs[1])
    return [Items(tuple(parts))]


def _erase(use: Use) -> Sequence[Value]:
    parts = _listed(use)
    del parts[-1 if use.input(1) is None else _position(use, use.inputs[1])]
    return [Items(tuple(parts))]


def _at(use: Use) -> Sequence[Value]:
    if cut := _only_pieces(use):
        return [
            use.entry("SequenceAt", cut.x, use.inputs[1], cut.split, cut.split, axis=cut.axis, keepdims=cut.keepdims)
        ]
    if use.translator.known(use.inputs[1]) is None:
        stacked = use.call("aten.stack.default", tuple(_listed(use)))
        return [use.entry("Gather", stacked, use.inputs[1])]
    return [_listed(use)[_position(use, use.inputs[1])]]


def _length(use: Use) -> Sequence[Value]:
    if cut := _only_pieces(use):
        return [use.entry("SequenceLength", cut.x, cut.split, cut.split, axis=cut.axis)]
    return [use.translator.constant(np.array(len(_listed(use)), INT64))]


def _concat(use: Use) -> Sequence[Value]:
    axis, is_new = use.attributes["axis"], use.attributes.get("new_axis", 0)

    def joined(part: Value) -> Value:
        if part == EARLIER or (isinstance(part, _Pieces) and part.split is not None):
            raise Unsupported("ConcatFromSequence inside a loop, or of pieces with sizes of their own")
        if not isinstance(part, _Pieces):
            return use.entry("Unsqueeze", part, (axis,)) if is_new else part
        rows = use.call("devfw.move_axis", part.x, part.axis, 0)
        rows = use.entry("Unsqueeze", rows, (part.axis + (part.axis >= 0),)) if part.keepdims else rows
        return use.entry("ConcatFromSequence", rows, axis=axis, new_axis=is_new)

    return [use.entry("Concat", *map(joined, _parts(use)), axis=axis)]


def _split(use: Use) -> Sequence[Value]:
    return [
        Items((_Pieces(use.inputs[0], use.input(1), use.attributes.get("axis", 0), use.attributes.get("keepdims", 1)),))
    ]


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ("SequenceEmpty", "SequenceConstruct"), lambda use: [Items(tuple(map(use.translator.tensor, use.inputs)))]
    ),
    "SplitToSequence": _split,
    "SequenceInsert": _insert,
    "SequenceErase": _erase,
    "SequenceAt": _at,
    "SequenceLength": _length,
    "ConcatFromSequence": _concat,
}
