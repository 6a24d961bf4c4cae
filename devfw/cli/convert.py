"""`devfw convert`."""

from pathlib import Path
from typing import Annotated

import typer

import devfw
from devfw.cli.arguments import DataPaths, ModelPath, Trusted, Weights
from devfw.program.quantize import quantize
from devfw.support.wording import counted, printable, size_in_bytes


def convert(
    model: ModelPath,
    output: Annotated[Path, typer.Argument(metavar="OUT", help="The .dfw file to write.", readable=False)],
    data: DataPaths = None,
    trusted: Trusted = True,
    weights: Weights = None,
) -> None:
    """Write a model as one .dfw file, which runs without torch."""
    if output.suffix.lower() != ".dfw":
        raise devfw.InputError(f"convert writes only .dfw files, so {output} must end in .dfw")
    program = quantize(devfw.Program.read(model, data, trusted=trusted), weights)
    program.save(output)
    print(
        printable(f"Wrote {output}: {counted(len(program.methods), 'method')}, {size_in_bytes(output.stat().st_size)}.")
    )
