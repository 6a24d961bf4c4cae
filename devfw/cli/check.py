"""`devfw check`."""

import typer

import devfw
from devfw.cli.arguments import (
    DataPaths,
    DeviceName,
    InputPaths,
    MethodName,
    ModelPath,
    MoreInputPaths,
    Precision,
    Trusted,
    input_paths,
)
from devfw.cli.inputs import program_and_inputs
from devfw.support.wording import printable


def check(
    model: ModelPath,
    more_inputs: MoreInputPaths = None,
    device: DeviceName = None,
    precision: Precision = None,
    method: MethodName = None,
    inputs: InputPaths = None,
    data: DataPaths = None,
    trusted: Trusted = True,
) -> None:
    """Compare a model with the reference, op by op, and name the first op that departs."""
    paths = input_paths(inputs, more_inputs)
    program, values = program_and_inputs(model, data, method, paths, trusted=trusted)
    (name,) = program.methods
    with devfw.compile(program, device=device, precision=precision) as ready:
        report = ready.check(*values)
    print(printable(f"Checked {name} on {ready.target}{'' if paths else ', with random inputs (seed 0)'}."))
    print(report)
    if not report.ok:
        raise typer.Exit(1)
