"""What the commands that take a model file share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from devfw.errors import InputError

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A .pte, .pt2 or .dfw file.", readable=False)]
DataPaths = Annotated[
    list[Path] | None,
    typer.Option("--data", metavar="FILE", readable=False, help="A .ptd file with a .pte's weights. May be repeated."),
]


def refuse_to_overwrite(output: Path, sources: Iterable[Path]) -> None:
    if output.exists() and any(source.exists() and output.samefile(source) for source in sources):
        raise InputError(f"{output} is one of the files to be read, so choose another for the output")
