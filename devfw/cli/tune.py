"""`devfw tune`."""

from __future__ import annotations

from typing import Any

from rich import console, progress

import devfw
from devfw.cli import arguments
from devfw.cli.inputs import program_and_inputs
from devfw.runtime import tracing
from devfw.runtime.method import trace
from devfw.support.timing import median_seconds
from devfw.support.wording import printable


def tune(
    model: arguments.ModelPath,
    more_inputs: arguments.MoreInputPaths = None,
    device: arguments.DeviceName = None,
    precision: arguments.Precision = None,
    method: arguments.MethodName = None,
    inputs: arguments.InputPaths = None,
    data: arguments.DataPaths = None,
    trusted: arguments.Trusted = True,
) -> None:
    """Measure kernel candidates for a model on this device, and remember the fastest for later runs."""
    paths = arguments.input_paths(inputs, more_inputs)
    program, values = program_and_inputs(model, data, method, paths, trusted=trusted)
    with devfw.compile(program, device=device, precision=precision) as ready:
        target = ready.target
        parts = [part for part in trace(ready.method(None), values) if part.backend.has("tune")]
        if not parts:
            print(printable(f"{target} has nothing to tune."))
            return
        before = _milliseconds(ready, values)
        for part in parts:
            _tune(part)
    with devfw.compile(program, device=target, precision=precision) as ready:
        print(printable(f"{target}: {before:.3f} ms before, {_milliseconds(ready, values):.3f} ms after."))


def _milliseconds(model: devfw.Model, values: list[Any]) -> float:
    return 1e3 * median_seconds(lambda: model(*values))


def _tune(part: tracing.Execution) -> None:
    terminal = console.Console(stderr=True)
    with progress.Progress(console=terminal, transient=True, disable=not terminal.is_terminal) as bar:
        task = bar.add_task("Tuning", total=None)

        def report(done: int, total: int) -> None:
            bar.update(task, completed=done, total=total)

        part.backend.call("tune", handle=part.handle, inputs=part.inputs, report=report)
