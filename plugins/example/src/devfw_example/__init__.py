"""A devfw backend that hands each graph to ONNX Runtime."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnxruntime
import pydantic

import devfw
from devfw.ir import Graph, Node
from devfw.ir.dtypes import Array
from devfw_example.translate import TRANSLATIONS, to_onnx

# What this plugin was written for. A later devfw keeps newer ops away from it.
INTERFACE_VERSION = 1
OPSET_VERSION = 1


class Options(pydantic.BaseModel):
    threads: int = pydantic.Field(default=0, ge=0, description="0 lets ONNX Runtime decide")


@dataclass
class Handle:
    session: onnxruntime.InferenceSession
    input_names: list[str]


@devfw.hookimpl
def is_available() -> bool:
    return "CPUExecutionProvider" in onnxruntime.get_available_providers()


@devfw.hookimpl
def targets() -> list[devfw.Target]:
    # With no `device_type`, auto-detection prefers the built-in devices, so installing this changes no one's default.
    return [devfw.Target("example:0", {"name": f"ONNX Runtime {onnxruntime.__version__}"})]


@devfw.hookimpl
def options_model() -> type[Options]:
    return Options


@devfw.hookimpl
def supports(node: Node) -> bool | str:
    if node.op not in TRANSLATIONS:
        return f"the example has no translation of {node.op}"
    if any(part.dtype != np.float32 for part in (node, *node.inputs)):
        return "the example computes in float32 only"
    return True


@devfw.hookimpl
def init(graph: Graph, options: Options) -> Handle:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = options.threads
    settings.log_severity_level = 3  # Errors only.
    model = to_onnx(graph)
    session = onnxruntime.InferenceSession(model.SerializeToString(), settings, providers=["CPUExecutionProvider"])
    return Handle(session, [entry.name for entry in model.graph.input])


@devfw.hookimpl
def execute(handle: Handle, inputs: Sequence[Array]) -> list[Array]:
    return list(handle.session.run(None, dict(zip(handle.input_names, inputs, strict=True))))


@devfw.hookimpl
def destroy(handle: Handle) -> None:
    del handle.session  # ONNX Runtime frees a session with its last reference.
