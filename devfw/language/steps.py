"""Making the methods that run a stored language model, for one size of cache. Nothing here needs torch.

The cache has a slot for each text. A method takes `tokens` and `positions`, a row for each token, with the position -1
in rows that are idle. The rows are either all of the text in slot 0, or else one for each of the first slots. Texts are
moved to where they are needed. So attention reads a plain view of the cache, and one text costs what it would alone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from devfw.errors import OutOfMemory, ProgramError
from devfw.ir.dtypes import INT64, Array, DType
from devfw.language import stored
from devfw.lowering.aten.caches import ATTEND, SCORED
from devfw.program import Argument, Call, Dim, Method, Program, Ref, Spec, StateRef, Tree, walk
from devfw.program.builder import Builder

POSITIONS, _PLACES = Ref(1), Ref(2)
CACHE, STATE = "cache", "state"
# For each kind of piece: the axis of its entries, and how many one call moves. They pass through a spare piece, since a
# graph that read and wrote the same one would have to copy all of it.
MOVES = {CACHE: (1, 256), STATE: (0, 2)}


class Steps:
    """`room` counts the entries of a slot. `states` has the input that stands for each piece of recurrent state."""

    def __init__(self, program: Program, context: int, slots: int) -> None:
        self.program, self.traced, self.slots = program, program.methods[stored.METHOD], slots
        self.is_cached = len(self.traced.inputs) > 2
        self.states = {f"{STATE}.{number}": Ref(3 + number) for number in range(len(self.traced.inputs) - 3)}
        attentions = [call.args for call in self.traced.calls if call.op == ATTEND]
        if not all(len(args) == 8 and _are_sizes(args[7]) for args in attentions):
            raise ProgramError("the language model is damaged: its attention has arguments that do not fit it")
        self._sizes: list[Any] = [args[7] for args in attentions]
        self.caches = [f"{CACHE}.{layer}.{part}" for layer in range(len(attentions)) for part in ("keys", "values")]
        # A text's last token is never read, which leaves the entry that idle rows write to. Sinks take one more.
        self.blank = int(any(args[4] is not None for args in attentions))
        self.room = context + self.blank

    def pieces(self, cache_type: DType) -> dict[str, tuple[tuple[Any, ...], DType]]:
        """The shape and the type of each piece of state."""
        shapes = ((heads, self.slots * self.room, depth) for heads, *depths in self._sizes for depth in depths)
        found: dict[str, tuple[tuple[Any, ...], DType]] = {name: (next(shapes), cache_type) for name in self.caches}
        for name, spec in zip(self.states, self.traced.inputs[3:], strict=True):
            found[name] = (self.slots, *spec.shape[1:]), spec.dtype
        for name, (shape, dtype) in list(found.items()) if self.slots > 1 else ():
            axis, count = MOVES[name.partition(".")[0]]
            found[f"spare.{name}"] = (*shape[:axis], count, *shape[axis + 1 :]), dtype
        return found

    def first_state(self, cache_type: DType) -> dict[str, Array]:
        try:
            return {name: np.zeros(*piece) for name, piece in self.pieces(cache_type).items()}
        except (MemoryError, ValueError) as error:
            raise OutOfMemory(
                f"the host cannot hold the cache: ask for less context or fewer slots. {error}"
            ) from error

    def answering(self, length: Any, *, apart: bool, greedy: bool) -> Method:
        """It gives logits, or with `greedy` a token, for each text. Choosing on the device spares the copy of logits.

        Unless the rows are `apart`, recurrent states are left as open inputs, for `chunks` to carry from row to row.
        """
        builder, updates, texts = Builder.beside(self.traced), dict[str, Argument](), length if apart else 1
        given: dict[Argument, Argument] = {}
        if self.is_cached:
            given[POSITIONS] = builder.call("aten.clamp.default", POSITIONS, 0, None)
            given[_PLACES] = builder.call("aten.arange.default", self.room, INT64)
        before = {name: first_slots(builder, name, texts) for name in self.states if apart}
        given |= {self.states[name]: self.begun(builder, name, POSITIONS, old) for name, old in before.items()}
        traced = walk.substituted_method(self.traced, lambda leaf: given.get(leaf, leaf))
        for call in traced.calls:
            builder.append(self._with_cache(call, builder, updates, apart))
        logits, *after = (rows if apart else _last_row(builder, rows) for rows in traced.results)
        for name, new in zip(self.states, after, strict=True):
            new = self.unless_idle(builder, name, POSITIONS, new, before[name]) if apart else new
            updates[name] = builder.call("aten.slice_scatter.default", StateRef(name), new, 0, 0, texts, 1)
        scores = self.traced.outputs[0]
        output = Spec("tokens", INT64, (texts,)) if greedy else Spec("logits", scores.dtype, (texts, scores.shape[1]))
        result = builder.call("aten.argmax.default", logits, 1, False, label="greedy") if greedy else logits
        return _method({"tokens": length, "positions": length}, builder.calls, {output: result}, updates)

    def _with_cache(self, call: Call, builder: Builder, updates: dict[str, Argument], apart: bool) -> Call:
        if call.op == SCORED and not apart:
            return dataclasses.replace(call, op="aten.slice.Tensor", args=(*call.args, 0, -1, None, 1))
        if call.op != ATTEND:
            return call
        names, written = self.caches[len(updates) :][:2], (builder.new_value(), builder.new_value())
        updates.update(zip(names, written, strict=True))
        args = (*call.args, tuple(map(StateRef, names)), POSITIONS, self.room, apart)
        return dataclasses.replace(call, args=args, results=(*call.results, *(ref.id for ref in written)))

    def begun(self, builder: Builder, name: str, positions: Argument, state: Argument) -> Ref:
        """A text starts from a state of zeros, so a slot needs no reset."""
        zeros = builder.call("aten.zeros_like.default", state)
        return self._by_rows(builder, name, builder.call("aten.le.Scalar", positions, 0), zeros, state)

    def unless_idle(self, builder: Builder, name: str, positions: Argument, new: Argument, old: Argument) -> Ref:
        return self._by_rows(builder, name, builder.call("aten.lt.Scalar", positions, 0), old, new)

    def _by_rows(self, builder: Builder, name: str, condition: Ref, chosen: Argument, other: Argument) -> Ref:
        ones = (1,) * (len(self.traced.inputs[self.states[name].id].shape) - 1)
        return builder.call(
            "aten.where.self", builder.call("aten.reshape.default", condition, (-1, *ones)), chosen, other
        )

    def moving(self, kind: str, *, out: bool) -> Method:
        """It copies the `entries` of each piece of a kind `out` to its spare, or else from there."""
        builder, updates, (axis, count) = Builder(1), dict[str, Argument](), MOVES[kind]
        for name in self.states if kind == STATE else self.caches:
            piece, spare = StateRef(name), StateRef(f"spare.{name}")
            if out:
                updates[spare.name] = builder.call("aten.index_select.default", piece, axis, Ref(0))
            else:
                updates[name] = builder.call("aten.index_copy.default", piece, axis, Ref(0), spare)
        return _method({"entries": count}, builder.calls, {}, updates)


def first_slots(builder: Builder, name: str, count: int) -> Ref:
    return builder.call("aten.slice.Tensor", StateRef(name), 0, 0, count, 1)


def _last_row(builder: Builder, rows: Argument) -> Ref:
    return builder.call("aten.slice.Tensor", rows, 0, -1, None, 1)


def _method(
    lengths: Mapping[str, int | Dim],
    calls: Sequence[Call],
    results: Mapping[Spec, Argument],
    updates: Mapping[str, Argument],
) -> Method:
    inputs = tuple(Spec(name, INT64, (length,)) for name, length in lengths.items())
    parameters = Tree("dict", (Tree("leaf"),) * len(inputs), tuple(lengths))
    returns = Tree("leaf" if results else "tuple")
    return Method("step", inputs, tuple(results), parameters, returns, tuple(calls), tuple(results.values()), updates)


def _are_sizes(sizes: Argument) -> bool:
    return isinstance(sizes, tuple) and len(sizes) == 3 and all(isinstance(size, int) and size > 0 for size in sizes)
