"""Reading ONNX files. Only this folder imports the package `onnx`, and only once such a file is met."""

import importlib.util
from pathlib import Path
from typing import NamedTuple

from devfw.errors import Unsupported
from devfw.program import Program


class Metadata(NamedTuple):
    """What a file says of itself, under the names that ONNX Runtime has for it."""

    producer_name: str
    domain: str
    description: str
    version: int
    graph_name: str
    graph_description: str
    custom_metadata_map: dict[str, str]


def _require_onnx() -> None:
    if importlib.util.find_spec("onnx") is None:
        raise Unsupported(
            "reading an ONNX file needs the package onnx. Install devfw with its extra `onnx`, "
            "or run `devfw convert` on it where that is installed."
        )


def read_onnx(path: Path | None, content: memoryview) -> Program:
    """A model with no `path` can have no external data."""
    _require_onnx()
    from devfw.frontends.onnx.model import read

    return read(path, content)


def read_metadata(content: memoryview) -> Metadata:
    _require_onnx()
    from devfw.frontends.onnx.model import parsed

    model = parsed(content)
    about = model.producer_name, model.domain, model.doc_string, model.model_version
    custom = {entry.key: entry.value for entry in model.metadata_props}
    return Metadata(*about, model.graph.name, model.graph.doc_string, custom)
