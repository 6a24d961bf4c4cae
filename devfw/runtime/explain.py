"""The text of `model.explain()`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from devfw.runtime.fallbacks import summary
from devfw.runtime.session import Session
from devfw.runtime.specialize import StageRunner
from devfw.runtime.stages import HostCall
from devfw.support.wording import counted, printable


def explain(session: Session, methods: Mapping[str, Sequence[StageRunner | HostCall]]) -> str:
    placement = session.placement
    lines = [f"device: {placement.site.target}, chosen by {placement.chosen_by}", f"precision: {placement.precision}"]
    lines += [f"note: the program is annotated for {name}, which is not here" for name in placement.absent]
    if session.is_closed:
        lines.append("the model is closed")
    else:
        for name, steps in methods.items():
            first = steps[0]
            latest = next(reversed(first.plans.values()), None) if isinstance(first, StageRunner) else None
            lines.append(f"{name}({latest.inputs if latest else '...'}):")
            lines += [f"  {line}" for step in steps for line in _lines(step)] or ["  nothing to compute"]
    return printable("\n".join(lines))


def _lines(step: StageRunner | HostCall) -> Iterator[str]:
    if isinstance(step, HostCall):
        label = f" ({step.call.label})" if step.call.label else ""
        yield f"torch runs {step.call.op}{label} as a fallback [{step.reason}]"
    elif step.plans:
        plan = next(reversed(step.plans.values())).plan
        for handle in (part.handle for part in plan.steps):
            ops = Counter(node.op for node in handle.graph.nodes if node.inputs)
            listing = ", ".join(f"{count} {op}" for op, count in ops.most_common())
            yield f"{handle.site.target.device} runs {counted(ops.total(), 'op')}: {listing}"
        if plan.fallbacks:
            yield "fallbacks:"
            yield from summary(plan.fallbacks, complete=True).splitlines()
    elif step.stage.calls:
        yield f"{counted(len(step.stage.calls), 'call')} to be placed at the first run, when the values are known"
