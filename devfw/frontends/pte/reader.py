"""Reading a .pte file."""

from collections.abc import Hashable, Sequence
from pathlib import Path

from devfw.errors import ProgramError, Unsupported
from devfw.frontends.pte.builder import Weights
from devfw.frontends.pte.container import Container
from devfw.frontends.pte.memory import State
from devfw.frontends.pte.method import Delegate, Plan
from devfw.program import Program


def read_pte(path: Path, data: memoryview, data_paths: Sequence[Path]) -> Program:
    container = Container(path, data, data_paths)
    graphs: dict[Hashable, Delegate] = {}
    plans = [Plan(table, container, graphs) for table in container.plans]
    if not plans or len({plan.name for plan in plans}) < len(plans):
        raise ProgramError("the file is damaged: it has no methods, or two of one name")
    _refuse_what_is_missing(plans)
    weights, state = Weights(), State()
    methods = {plan.name: plan.lift(weights, state) for plan in plans}
    return Program(methods, weights.arrays, state.arrays)


def _refuse_what_is_missing(plans: Sequence[Plan]) -> None:
    problems = []
    if delegates := sorted({name for plan in plans for name in plan.foreign_delegates}):
        problems.append(
            f"It was lowered to {', '.join(delegates)}, whose graphs devfw cannot read. "
            "Export it for XNNPACK, for Vulkan, or with no delegate."
        )
    if operators := sorted({name for plan in plans for name in plan.missing()}):
        problems.append(
            f"It uses operators that devfw lacks: {', '.join(operators)}. "
            "With torch installed, devfw.compile runs the original module and leaves such operators to torch."
        )
    if problems:
        raise Unsupported("devfw cannot run this program. " + " ".join(problems))
