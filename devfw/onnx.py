"""What code for ONNX Runtime uses, so that it runs on devfw after `import devfw.onnx as onnxruntime`."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from devfw.errors import InputError
from devfw.frontends import onnx
from devfw.program import Dim, Path, Program, Spec
from devfw.program.binary import open_file, path_of
from devfw.program.loose import ANY_SHAPE, UNNAMED
from devfw.runtime import compile
from devfw.support.wording import suggestion

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "get_available_providers",
    "set_default_logger_severity",
]

_PROVIDERS = ("CPUExecutionProvider",)  # The one that all code accepts. It says nothing of where a model runs.
_TYPE_NAMES = {"float32": "float", "float64": "double"}

GraphOptimizationLevel = enum.Enum(
    "GraphOptimizationLevel", "ORT_DISABLE_ALL ORT_ENABLE_BASIC ORT_ENABLE_EXTENDED ORT_ENABLE_LAYOUT ORT_ENABLE_ALL"
)
ExecutionMode = enum.Enum("ExecutionMode", "ORT_SEQUENTIAL ORT_PARALLEL")


class SessionOptions:
    """Takes any attribute. They all tune ONNX Runtime, and have no effect here."""

    def add_session_config_entry(self, key: str, value: str) -> None:
        pass


class RunOptions:
    """Likewise."""


def get_available_providers() -> list[str]:
    return list(_PROVIDERS)


def set_default_logger_severity(level: int) -> None:
    """devfw logs through Python's `logging`."""


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. An open size is its name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


def _described(spec: Spec) -> NodeArg:
    sizes = () if spec.shape == ANY_SHAPE else spec.shape
    shape = [size if not isinstance(size, Dim) else None if size.name == UNNAMED else size.name for size in sizes]
    return NodeArg(spec.name, f"tensor({_TYPE_NAMES.get(spec.dtype.name, spec.dtype.name)})", shape)


class InferenceSession:
    """A model from an `.onnx` file, its bytes, or the `.dfw` that it was converted to.

    `placement` is as for `devfw.load`, and alone decides the device: `providers` and the options are passed over.
    `model` is the `devfw.Model`.
    """

    def __init__(
        self,
        path_or_bytes: Path | bytes,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        *,
        trusted: bool = True,
        **placement: Any,
    ) -> None:
        self._source = path_or_bytes
        if isinstance(path_or_bytes, bytes):
            program = onnx.read_onnx(None, memoryview(path_or_bytes))
        else:
            program = Program.read(path_or_bytes, trusted=trusted)
        self.model = compile(program, **placement)
        self._method = program.methods[self.model.method().name]
        self._types = {spec.name: spec.dtype for spec in self._method.inputs}
        self._positions = {spec.name: position for position, spec in enumerate(self._method.outputs)}

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: object = None
    ) -> list[Any]:
        """The outputs of these names, or all of them. An input is an array, or a nest of lists."""
        for name in output_names or ():
            if name not in self._positions:
                raise InputError(f"the model has no output {name!r}. {suggestion(name, self._positions)}")
        results = self.model(**{name: self._array(name, value) for name, value in input_feed.items()})
        results = results if isinstance(results, tuple | list) else [results]
        return [results[self._positions[name]] for name in output_names] if output_names else list(results)

    def _array(self, name: str, value: Any) -> Any:
        try:
            return np.array(value, self._types.get(name)) if isinstance(value, list | tuple | int | float) else value
        except (OverflowError, TypeError, ValueError) as error:
            raise InputError(f"the input {name!r} is no tensor of {self._types.get(name)}: {error}") from error

    def get_inputs(self) -> list[NodeArg]:
        return list(map(_described, self._method.inputs))

    def get_outputs(self) -> list[NodeArg]:
        return list(map(_described, self._method.outputs))

    def get_providers(self) -> list[str]:
        return get_available_providers()

    def set_providers(self, providers: object = None, provider_options: object = None) -> None:
        """The model stays on its device."""

    def get_modelmeta(self) -> onnx.Metadata:
        """Read from the ONNX file again, since a Program does not keep it."""
        source = self._source
        return onnx.read_metadata(memoryview(source) if isinstance(source, bytes) else open_file(path_of(source)))
