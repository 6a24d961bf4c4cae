"""python -m scripts.gpus report [--gpu NAME] [--model NAME] [--precision fp16] [-v]
python -m scripts.gpus run swiftshader COMMAND...
"""

import argparse
import itertools
import os
import re
import sys
from collections.abc import Iterator, Sequence

from devfw_vulkan.choices import Chooser
from devfw_vulkan.steps import Step
from scripts.gpus import drivers, models, pipelines
from scripts.gpus.pipelines import Pipeline

Work = Sequence[tuple[Step, Pipeline]]

PRECISIONS = ("fp32", "fp16")
# The budget of a model, beside having no spills.
_MOST_SECONDS = 10
_MOST_INSTRUCTIONS = 5000  # Of one pipeline. Emulated matrices take several times that.
_MOST_LOADS = 0.12  # For each FMA in `gemm`. Tiles of 4 by 4 sums would never spill, and take 0.125.


def _row(made: Pipeline) -> str:
    loop, detail = made.loop, re.sub(r"\w+=", "", made.detail)
    return (
        f"  {made.name:22}{detail:42} SIMD{made.width:<3}{made.registers:4} registers{made.spills:5} spills"
        f"{made.spills_in_loops:5} in a loop{made.instructions:6} instructions; inner loop{loop.instructions:5},"
        f"{loop.fmas:4} FMAs,{loop.loads:4} loads  {made.listing.name}"
    )


def _inner_loops(work: Work, *names: str) -> tuple[float, float] | None:
    """The FMA share and the loads for each FMA of these shaders, each weighted by its arithmetic."""
    loops = [(int(step.flops), made.loop) for step, made in work if made.name in names]
    if not (total := sum(flops for flops, _ in loops)):
        return None
    instructions = sum(flops * loop.instructions / loop.fmas for flops, loop in loops)
    return total / instructions, sum(flops * loop.loads / loop.fmas for flops, loop in loops) / total


def _overruns(made: Sequence[Pipeline], work: Work) -> Iterator[str]:
    if spilling := [pipeline for pipeline in made if pipeline.spills]:
        yield "\n".join(["registers are spilled by", *map(_row, spilling)])
    if long := [pipeline for pipeline in made if pipeline.instructions > _MOST_INSTRUCTIONS]:
        yield "\n".join([f"there are over {_MOST_INSTRUCTIONS} instructions in", *map(_row, long)])
    if (loops := _inner_loops(work, "gemm")) and loops[1] > _MOST_LOADS:
        yield f"its products take {loops[1]:.3f} loads for each FMA"
    if sum(pipeline.seconds for pipeline in made) > _MOST_SECONDS:
        yield f"compiling takes over {_MOST_SECONDS} s"


def report(options: argparse.Namespace) -> int:
    print(f"{'GPU':12}{'model':14}type  pipelines  spilling  in loops  instructions  seconds  FMA share  loads/FMA")
    problems = []
    cases = list(itertools.product(options.model or models.MODELS, options.precision or PRECISIONS))
    for gpu in options.gpu or drivers.COMPILERS:
        device = pipelines.capabilities(gpu)
        steps = {case: pipelines.steps_for(models.graphs(*case), Chooser(device, {})) for case in cases}
        compiled = pipelines.compiled(gpu, itertools.chain(*steps.values()))
        for (model, precision), own in steps.items():
            made = list({step.shader: compiled[step.shader] for step in own}.values())
            work = [(step, compiled[step.shader]) for step in own]
            loops = _inner_loops(work, "gemm", "attention")
            print(
                f"{gpu:12}{model:14}{precision}{len(made):11}{sum(x.spills > 0 for x in made):10}"
                f"{sum(x.spills_in_loops > 0 for x in made):10}{sum(x.instructions for x in made):14}"
                f"{sum(x.seconds for x in made):9.1f}{f'{loops[0]:11.0%}{loops[1]:11.3f}' if loops else ''}",
                *map(_row, made if options.verbose else ()),
                sep="\n",
                flush=True,
            )
            problems += [f"{gpu}, {model}, {precision}: {problem}" for problem in _overruns(made, work)]
    if options.check:
        print(*problems or ["All is within the budget."], sep="\n")
    return int(options.check and bool(problems))


def main() -> int:
    parser = argparse.ArgumentParser(usage=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    reporting = commands.add_parser("report", help="compile the models' pipelines for each GPU")
    for name, choices in (("gpu", drivers.COMPILERS), ("model", models.MODELS), ("precision", PRECISIONS)):
        reporting.add_argument(f"--{name}", action="append", choices=choices, help="only this one; may be repeated")
    reporting.add_argument("-v", dest="verbose", action="store_true", help="list every pipeline")
    reporting.add_argument("--check", action="store_true", help="fail if a model is beyond the budget")
    running = commands.add_parser("run", help="run a command with one of the drivers as its only one")
    running.add_argument("driver", choices=["swiftshader", *drivers.COMPILERS])
    running.add_argument("arguments", nargs=argparse.REMAINDER, metavar="COMMAND")
    options = parser.parse_args()
    if options.command == "report":
        return report(options)
    if not options.arguments:
        running.error("a command is needed")
    os.execvpe(options.arguments[0], options.arguments, drivers.environment(options.driver))


if __name__ == "__main__":
    sys.exit(main())
