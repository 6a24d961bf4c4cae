"""The text of `model.explain()`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping

from devfw.runtime.fallbacks import summary
from devfw.runtime.procedure import Procedure
from devfw.runtime.session import Session
from devfw.runtime.specialize import StageRunner
from devfw.support.wording import counted, printable


def explain(session: Session, methods: Mapping[str, Procedure]) -> str:
    placement = session.placement
    lines = [f"device: {placement.site.target}, chosen by {placement.chosen_by}", f"precision: {placement.precision}"]
    lines += [f"note: the program is annotated for {name}, which is not here" for name in placement.absent]
    if session.is_closed:
        lines.append("the model is closed")
    else:
        for name, procedure in methods.items():
            latest = next(reversed(procedure.first_runner.plans.values()), None)
            lines.append(f"{name}({latest.inputs if latest else '...'}):")
            lines += [f"  {line}" for line in procedure.lines(_lines)] or ["  nothing to compute"]
        lines.append(f"{counted(session.plans_made, 'plan')} made:")
        oldest = session.plans_made - len(session.causes) + 1
        lines += [f"  {number}. for {cause}" for number, cause in enumerate(session.causes, oldest)]
    return printable("\n".join(lines))


def _lines(step: StageRunner) -> Iterator[str]:
    if step.plans:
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
