"""Reading a program from a file of any format that devfw knows, and writing a .dfw."""

from __future__ import annotations

import importlib.util
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

from devfw.errors import InputError, ProgramError, Unsupported
from devfw.frontends import dfw
from devfw.frontends.binary import open_file, require_length
from devfw.frontends.pte import container
from devfw.frontends.pte.reader import read_pte
from devfw.program import Path as PathName
from devfw.program import Program
from devfw.wording import cause

_OTHER_FORMATS = {
    ".onnx": "an ONNX model",
    ".safetensors": "a file of weights with no program",
    ".gguf": "a GGUF model",
    ".tflite": "a TensorFlow Lite model",
}
_WHAT_TO_GIVE = "devfw reads .pte, .pt2 and .dfw files"


def _path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"a file is named by a string or a path, not by a {type(path).__name__}")
    return Path(os.path.expanduser(path))


def read_program(path: PathName, data: PathName | Sequence[PathName] | None = None) -> Program:
    """The format is told by the file's content, whatever its name."""
    source = _path(path)
    data_paths = [_path(one) for one in (data if isinstance(data, list | tuple) else [data]) if one is not None]
    try:
        return _read(source, data_paths)
    except (ProgramError, Unsupported) as error:
        raise type(error)(f"{source}: {error}") from error


def _read(path: Path, data_paths: Sequence[Path]) -> Program:
    content = open_file(path)
    identifier = bytes(content[4:8])
    if identifier == container.IDENTIFIER:
        return read_pte(path, content, data_paths)
    if identifier == container.DATA_IDENTIFIER:
        raise ProgramError("it is a .ptd file, which holds only weights. Load its .pte, and name this file in data=")
    if identifier != dfw.IDENTIFIER and bytes(content[:2]) != b"PK":
        require_length(content, 8)
        if identifier[:2] == b"ET" and identifier[2:].isdigit():
            raise Unsupported(f"it is a .pte of format {identifier.decode()}, and devfw reads ET12")
        raise ProgramError(f"it is {_describe(path, content)}. {_WHAT_TO_GIVE}")
    if data_paths:
        raise ProgramError("it holds its own weights: data= is only for the .ptd files of a .pte")
    return dfw.read(content) if identifier == dfw.IDENTIFIER else _read_pt2(path)


def _describe(path: Path, content: memoryview) -> str:
    if bytes(content[:64]).lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "a web page, not a program: a download went wrong"
    return _OTHER_FORMATS.get(path.suffix.lower(), "not a program in a known format")


def _read_pt2(path: Path) -> Program:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
            # Without its own end, an archive is taken for the last one that is stored inside it.
            if min(entry.header_offset for entry in archive.infolist()):
                raise zipfile.BadZipFile("its end is missing")
    except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
        raise ProgramError(f"it is a zip archive that is damaged or cut short (truncated): {error}") from error
    if not names & {"archive_format", "serialized_exported_program.json"}:
        kind = "a checkpoint from torch.save or torch.jit" if "data.pkl" in names else "a zip archive"
        raise ProgramError(f"it is {kind}, not an exported program. {_WHAT_TO_GIVE}")
    if importlib.util.find_spec("torch") is None:
        raise Unsupported(
            "reading a .pt2 needs PyTorch. Install devfw with its extra `torch`, "
            "or run `devfw convert` on it where torch is installed."
        )
    import torch

    from devfw.frontends.torch_export import from_exported

    try:
        with path.open("rb") as file:  # Given a name, torch would insist on the suffix.
            exported = torch.export.load(file)
    except Exception as error:  # torch's loader has no error of its own.
        raise ProgramError(f"torch {torch.__version__} cannot load it: {cause(error)}") from error
    return from_exported({"forward": exported})


def write_program(program: Program, path: PathName) -> None:
    dfw.write(program, _path(path))
