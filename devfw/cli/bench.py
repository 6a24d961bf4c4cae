"""`devfw bench`."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
import typer

import devfw
from devfw.cli import arguments
from devfw.cli.inputs import program_and_inputs
from devfw.support.timing import median_seconds
from devfw.support.wording import printable


def bench(
    model: arguments.ModelPath,
    more_inputs: arguments.MoreInputPaths = None,
    device: Annotated[list[str] | None, typer.Option(help="May be repeated. By default, all but reference.")] = None,
    precision: arguments.Precision = None,
    method: arguments.MethodName = None,
    inputs: arguments.InputPaths = None,
    warm_up: Annotated[float, typer.Option(min=0, metavar="SECONDS", help="Calls before the timed ones.")] = 2.0,
    data: arguments.DataPaths = None,
    trusted: arguments.Trusted = True,
) -> None:
    """Time a model on each device, from host arrays to host arrays, and compare their outputs."""
    paths = arguments.input_paths(inputs, more_inputs)
    program, values = program_and_inputs(model, data, method, paths, trusted=trusted)
    names = device or [str(found) for found in devfw.devices() if found.type != "reference"] or ["reference"]
    targets = [devfw.Target.from_device(name) for name in names]
    width = max(len(str(target)) for target in targets)
    print(f"{'device':<{width}} {'load, s':>8} {'call, ms':>10}  relative L2 from the first")
    first: Sequence[Any] | None = None
    errors = []
    for target in targets:
        try:
            start = time.perf_counter()
            with devfw.compile(program, device=target, precision=precision) as ready:
                outputs = ready(*values)
                loading = time.perf_counter() - start
                seconds = median_seconds(lambda: ready(*values), warm_up=warm_up)
        except devfw.Error as error:
            errors.append(error)
            print(printable(f"{target!s:<{width}} failed: {error}"))
            continue
        difference = "-" if first is None else f"{_difference(outputs, first):.1e}"
        first = outputs if first is None else first
        print(printable(f"{target!s:<{width}} {loading:>8.2f} {seconds * 1e3:>10.3f}  {difference}"), flush=True)
    if errors:
        raise errors[0]


def _difference(outputs: Sequence[Any], wanted: Sequence[Any]) -> float:
    """The largest among the outputs. Infinities and NaNs that agree count for nothing."""
    differences = [0.0]
    for pair in zip(outputs, wanted, strict=True):
        if not isinstance(pair[0], str):
            got, want = (np.asarray(value).astype(np.float64) for value in pair)
            apart = ~((got == want) | (np.isnan(got) & np.isnan(want)))
            scale = float(np.linalg.norm(want[np.isfinite(want)])) or 1.0
            differences.append(float(np.linalg.norm(got[apart] - want[apart])) / scale)
    return float(np.max(differences))
