"""Reading a program from a file of any format in the table of readers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from devfw.errors import InputError, ProgramError, Unsupported
from devfw.frontends.onnx import read_onnx
from devfw.frontends.pt2 import check_archive, read_pt2
from devfw.frontends.pte import container
from devfw.frontends.pte.reader import read_pte
from devfw.lowering.scope import host_reason
from devfw.program import Path as PathName
from devfw.program import Program, dfw, walk
from devfw.program.binary import open_file, path_of, require_length
from devfw.support.wording import printable


class Reader(NamedTuple):
    """A format, which is known by the bytes `magic` at `offset`. `read` gets the path, its content and data files.

    With `runs_code`, a file can make its reader run code.
    """

    suffix: str
    offset: int
    magic: bytes
    read: Callable[[Path, memoryview, Sequence[Path]], Program]
    takes_data: bool = False
    runs_code: bool = False

    def recognizes(self, content: memoryview) -> bool:
        return bytes(content[self.offset : self.offset + len(self.magic)]) == self.magic


READERS = (
    Reader(".pte", 4, container.IDENTIFIER, read_pte, takes_data=True),
    Reader(".dfw", 4, dfw.IDENTIFIER, lambda path, content, data: dfw.read(content)),
    Reader(".pt2", 0, b"PK", lambda path, content, data: read_pt2(path), runs_code=True),
    # ONNX has no mark. This is the tag of the field that its writers put first, so the other formats come before it.
    Reader(".onnx", 0, b"\x08", lambda path, content, data: read_onnx(path, content)),
)
_OTHER_FORMATS = {
    ".ort": "in ONNX Runtime's own format. Use the .onnx file that it was made from",
    ".safetensors": "a file of weights with no program",
    ".gguf": "a GGUF language model, which `devfw.LanguageModel` and the commands `generate`, `chat` and `serve` run",
    ".tflite": "a TensorFlow Lite model",
}
# One byte is too little to overrule these names.
_NO_ONNX = {*_OTHER_FORMATS, *(reader.suffix for reader in READERS)} - {".onnx"}
_WHAT_TO_GIVE = "devfw reads .pte, .pt2, .onnx and .dfw files"


def read_program(path: PathName, data: PathName | Sequence[PathName] | None = None, *, trusted: bool = True) -> Program:
    """The format is told by the file's content. Unless `trusted`, whatever could run code is refused."""
    if not isinstance(trusted, bool):
        raise InputError(f"trusted is True or False, not {trusted!r}")
    source = path_of(path)
    data_paths = [path_of(one) for one in (data if isinstance(data, list | tuple) else [data]) if one is not None]
    try:
        return _read(source, data_paths, trusted)
    except (ProgramError, Unsupported) as error:
        raise type(error)(f"{source}: {error}") from error


def _read(path: Path, data_paths: Sequence[Path], trusted: bool) -> Program:
    content = open_file(path)
    reader = next((reader for reader in READERS if reader.recognizes(content)), None)
    if reader is None or (reader.suffix == ".onnx" and path.suffix.lower() in _NO_ONNX):
        raise _refusal(path, content)
    if reader.runs_code:
        _allow_code(path, trusted)
    if data_paths and not reader.takes_data:
        raise ProgramError("it holds its own weights: data= is only for the .ptd files of a .pte")
    program = reader.read(path, content, data_paths)
    if not trusted:
        _refuse_calls_in_torch(program)
    return program


def _allow_code(path: Path, trusted: bool) -> None:
    """Only a trusted file may reach a reader that runs code, and not under the name of a safe format."""
    safe = tuple(reader.suffix for reader in READERS if not reader.runs_code)
    if trusted and not path.name.lower().endswith(safe):
        return
    check_archive(path)
    danger = "it is a .pt2, a zip archive for torch's loader, which can be made to run code"
    if not trusted:
        raise Unsupported(f"{danger}, and the file is not trusted. Ask for a .dfw or a .pte")
    raise ProgramError(f"whatever its name says, {danger}. If you trust it, name it .pt2")


def _refuse_calls_in_torch(program: Program) -> None:
    """Such a call reaches any op that torch or a library has registered, with arguments of the file's choosing."""
    calls = (call for method in program.methods.values() for call in walk.every_call(walk.body(method)))
    if names := sorted({call.op.rpartition(":")[2] for call in calls if host_reason(call)}):
        raise Unsupported(
            f"it calls {printable(', '.join(names))}, which would run in torch, and a file that is not trusted may "
            "not run code outside devfw"
        )


def _refusal(path: Path, content: memoryview) -> ProgramError | Unsupported:
    require_length(content, 8)
    identifier = bytes(content[4:8])
    if identifier == container.DATA_IDENTIFIER:
        return ProgramError("it is a .ptd file, which holds only weights. Load its .pte, and name this file in data=")
    if identifier[:2] == b"ET" and identifier[2:].isdigit():
        return Unsupported(f"it is a .pte of format {identifier.decode()}, and devfw reads ET12")
    return ProgramError(f"it is {_describe(path, content)}. {_WHAT_TO_GIVE}")


def _describe(path: Path, content: memoryview) -> str:
    if bytes(content[:64]).lstrip().lower().startswith((b"<!doctype", b"<html")):
        return "a web page, not a program: a download went wrong"
    if path.suffix.lower() == ".onnx":
        return "damaged, or no ONNX model"
    return _OTHER_FORMATS.get(path.suffix.lower(), "not a program in a known format")
