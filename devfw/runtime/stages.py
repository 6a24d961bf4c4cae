"""Splitting a method at the calls that only torch can run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from devfw.lowering.scope import host_reason
from devfw.program import Argument, Call, Method, Ref, walk


@dataclass(frozen=True)
class Stage:
    """Calls that lower to one graph. The last stage of a method gives its results, and the updates of its state."""

    calls: Sequence[Call]
    inputs: Sequence[Ref]
    outputs: Sequence[Argument]
    updates: Mapping[str, Argument] = field(default_factory=dict)


@dataclass(frozen=True)
class HostCall:
    call: Call
    reason: str


def split(method: Method) -> list[Stage | HostCall]:
    """The method's work in order. It begins with a stage that takes the method's inputs, and ends with a stage."""
    inputs = [Ref(position) for position in range(len(method.inputs))]
    reasons = [host_reason(call) for call in method.calls]
    if not any(reasons):
        return [Stage(method.calls, inputs, method.results, method.updates)]
    parts = _scheduled(method.calls, reasons)
    # Going backwards, `needed` holds what later parts read and earlier ones must give.
    needed = dict.fromkeys(walk.references((*method.results, *method.updates.values())))
    defined = {*inputs, *walk.results(method.calls)}
    steps: list[Stage | HostCall] = []
    for part in reversed(parts):
        if isinstance(part, HostCall):
            needed.update(dict.fromkeys(walk.references(part.call.args)))
            steps.append(part)
            continue
        own = dict.fromkeys(walk.results(part))
        read = dict.fromkeys(ref for call in part for ref in walk.references(call.args))
        is_last = not steps
        free = [ref for ref in ({**needed, **read} if is_last else read) if ref in defined and ref not in own]
        if is_last:
            steps.append(Stage(part, free, method.results, method.updates))
        elif part is parts[0] or part:
            steps.append(Stage(part, inputs if part is parts[0] else free, [ref for ref in own if ref in needed]))
        needed.update(read)
    return steps[::-1]


def _scheduled(calls: Sequence[Call], reasons: Sequence[str | None]) -> list[list[Call] | HostCall]:
    """Lists of calls, with a host call between each two.

    Host calls keep their order, which random numbers depend on. Any other call waits until a host call needs it, so
    that as much as possible lands in one graph, and what derives from weights stays beside its reader.
    """
    waiting = {position for position, reason in enumerate(reasons) if not reason}
    producer = {ref: position for position, call in enumerate(calls) for ref in walk.results([call])}
    parts: list[list[Call] | HostCall] = []
    for call, reason in zip(calls, reasons, strict=True):
        if reason:
            due, pending = [], [call]
            while pending:
                for ref in walk.references(pending.pop().args):
                    if (position := producer.get(ref, -1)) in waiting:
                        waiting.remove(position)
                        due.append(position)
                        pending.append(calls[position])
            parts += [[calls[position] for position in sorted(due)], HostCall(call, reason)]
    return [*parts, [calls[position] for position in sorted(waiting)]]
