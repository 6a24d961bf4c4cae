"""What the commands that take a model file share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from devfw.errors import InputError

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A .pte, .pt2, .onnx or .dfw file.", readable=False)]
DataPaths = Annotated[
    list[Path] | None,
    typer.Option("--data", metavar="FILE", readable=False, help="A .ptd file with a .pte's weights. May be repeated."),
]
Trusted = Annotated[
    bool, typer.Option("--trusted/--untrusted", help="With --untrusted, a file that could run code is refused.")
]
DeviceName = Annotated[str | None, typer.Option(help="Such as vulkan:0 or cpu. By default, the best one.")]
Precision = Annotated[str | None, typer.Option(help="native, fp32 or fp16.")]
Weights = Annotated[str | None, typer.Option(help="Pack the weights as int8 or int4.")]
MethodName = Annotated[str | None, typer.Option(help="By default forward, or the only one.")]
InputPaths = Annotated[
    list[Path] | None,
    typer.Option(
        "--input",
        metavar="FILE...",
        readable=False,
        help="An .npz of arrays named as the inputs or in0, in1..., or an .npy or a picture for each input. "
        "By default, random.",
    ),
]
MoreInputPaths = Annotated[list[Path] | None, typer.Argument(metavar="", hidden=True, readable=False)]


def input_paths(inputs: list[Path] | None, more_inputs: list[Path] | None) -> list[Path]:
    """`--input a b` reaches a command as one option and one more argument."""
    if more_inputs and not inputs:
        raise InputError(f"give one model, and name input files with --input: what is {more_inputs[0]}?")
    return [*(inputs or ()), *(more_inputs or ())]


def refuse_to_overwrite(output: Path, sources: Iterable[Path]) -> None:
    if output.exists() and any(source.exists() and output.samefile(source) for source in sources):
        raise InputError(f"{output} is one of the files to be read, so choose another for the output")
