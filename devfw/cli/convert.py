"""`devfw convert`."""

import os
import re
import warnings
from pathlib import Path
from typing import Annotated

import typer

import devfw
from devfw.cli.arguments import DataPaths, Trusted, Weights
from devfw.program.quantize import quantize
from devfw.support.wording import counted, printable, size_in_bytes

_FILE_SUFFIXES = (".pte", ".ptd", ".pt2", ".dfw", ".onnx")


def convert(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A model's file. Or a language model: a GGUF file, a folder or a name on the hub."
        ),
    ],
    output: Annotated[Path, typer.Argument(metavar="OUT", help="The .dfw file to write.", readable=False)],
    data: DataPaths = None,
    trusted: Trusted = True,
    weights: Weights = None,
) -> None:
    """Write a model as one .dfw file, which runs without torch."""
    if output.suffix.lower() != ".dfw":
        raise devfw.InputError(f"convert writes only .dfw files, so {output} must end in .dfw")
    if _is_language_model(os.path.expanduser(model)) and not data:
        _convert_language_model(model, output, weights)
        content = "a language model"
    else:
        program = quantize(devfw.Program.read(model, data, trusted=trusted), weights)
        program.save(output)
        content = counted(len(program.methods), "method")
    print(printable(f"Wrote {output}: {content}, {size_in_bytes(output.stat().st_size)}."))


def _is_language_model(name: str) -> bool:
    from devfw.language.source import is_gguf

    if os.path.exists(name):
        return is_gguf(name) if os.path.isfile(name) else os.path.isdir(name)
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)) and not name.lower().endswith(_FILE_SUFFIXES)


def _convert_language_model(name: str, output: Path, weights: str | None) -> None:
    from devfw.language.source import Source

    if not output.absolute().parent.is_dir():  # Before the wait.
        raise devfw.InputError(f"cannot write {output}: there is no folder {output.parent}")

    def warn(reason: devfw.Error) -> None:
        warnings.warn(f"the file gets no tokenizer, and so works on token ids only: {reason}", stacklevel=1)

    Source(name, weights=weights).conversion(warn).write(output)
