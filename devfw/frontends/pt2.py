"""Reading a .pt2 file, which only torch can do."""

import importlib.util
import zipfile
from pathlib import Path

from devfw.errors import ProgramError, Unsupported
from devfw.program import Program
from devfw.support.wording import cause


def check_archive(path: Path) -> None:
    """Say what a zip file is, if it is no .pt2. This reads only its list of names."""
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
        raise ProgramError(f"it is {kind}, not an exported program. devfw reads .pte, .pt2, .onnx and .dfw files")


def read_pt2(path: Path) -> Program:
    check_archive(path)
    if importlib.util.find_spec("torch") is None:
        raise Unsupported(
            "reading a .pt2 needs PyTorch. Install devfw with its extra `torch`, "
            "or run `devfw convert` on it where torch is installed."
        )
    import torch

    from devfw.pytorch.export import from_exported

    try:
        with path.open("rb") as file:  # Given a name, torch would insist on the suffix.
            exported = torch.export.load(file)
    except Exception as error:  # torch's loader has no error of its own.
        raise ProgramError(f"torch {torch.__version__} cannot load it: {cause(error)}") from error
    return from_exported({"forward": exported})
