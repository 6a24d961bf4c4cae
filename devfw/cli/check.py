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
    input_paths,
)
from devfw.cli.inputs import flat_method, inputs_from_files, random_inputs
from devfw.wording import printable


def check(
    model: ModelPath,
    more_inputs: MoreInputPaths = None,
    device: DeviceName = None,
    precision: Precision = None,
    method: MethodName = None,
    inputs: InputPaths = None,
    data: DataPaths = None,
) -> None:
    """Compare a model with the reference, op by op, and name the first op that departs."""
    paths = input_paths(inputs, more_inputs)
    program, chosen = flat_method(devfw.Program.read(model, data), method)
    values = inputs_from_files(chosen, paths) if paths else random_inputs(chosen)
    with devfw.compile(program, device=device, precision=precision) as ready:
        report = ready.check(*values)
    print(printable(f"Checked {chosen.name} on {ready.target}{'' if paths else ', with random inputs (seed 0)'}."))
    print(report)
    if not report.ok:
        raise typer.Exit(1)
