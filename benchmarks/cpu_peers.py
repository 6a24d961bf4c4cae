"""The runtimes that `cpu.py` times. Each is set up as its own documentation advises for latency, in float32."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

Run = Callable[[], Any]


@dataclass(frozen=True)
class Subject:
    """A model, its inputs, and the start of the names of its exported files."""

    module: torch.nn.Module
    args: tuple[torch.Tensor, ...]
    stem: Path

    @property
    def arrays(self) -> list[Any]:
        return [arg.numpy() for arg in self.args]

    def exported(self, suffix: str, write: Callable[[Path], object]) -> Path:
        path = self.stem.with_suffix(suffix)
        if not path.exists():
            write(path)
        return path


def eager(subject: Subject, threads: int) -> Run:
    torch.set_num_threads(threads)
    return torch.inference_mode()(lambda: subject.module(*subject.args))


def write_xnnpack(module: torch.nn.Module, args: tuple[torch.Tensor, ...], path: Path) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    edge = to_edge_transform_and_lower(torch.export.export(module, args), partitioner=[XnnpackPartitioner()])
    path.write_bytes(edge.to_executorch().buffer)


def run_xnnpack(path: Path, subject: Subject, threads: int) -> Run:
    from executorch.extension.pybindings import portable_lib

    portable_lib._unsafe_reset_threadpool(threads)
    module = portable_lib._load_for_executorch(str(path))
    return lambda: module.forward(subject.args)[0]


def xnnpack(subject: Subject, threads: int) -> Run:
    return run_xnnpack(subject.exported(".pte", partial(write_xnnpack, subject.module, subject.args)), subject, threads)


def onnx_file(subject: Subject) -> Path:
    def write(path: Path) -> None:
        torch.onnx.export(subject.module, subject.args, path, external_data=False, verbose=False)

    return subject.exported(".onnx", write)


def run_onnxruntime(path: Path, subject: Subject, threads: int) -> Run:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    feed = {entry.name: array for entry, array in zip(session.get_inputs(), subject.arrays, strict=True)}
    return lambda: session.run(None, feed)[0]


def onnxruntime(subject: Subject, threads: int) -> Run:
    return run_onnxruntime(onnx_file(subject), subject, threads)


def openvino(subject: Subject, threads: int) -> Run:
    sys.modules["openvino_telemetry"] = None  # Its converter then reports nothing to its makers.
    import openvino as ov

    def write(path: Path) -> None:
        program = torch.export.export(subject.module, subject.args)
        model = ov.convert_model(program, input=[tuple(arg.shape) for arg in subject.args])
        ov.save_model(model, path, compress_to_fp16=False)

    settings = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
    request = ov.Core().compile_model(subject.exported(".xml", write), "CPU", settings).create_infer_request()
    arrays = subject.arrays
    return lambda: request.infer(arrays, share_inputs=True)[0]


PEERS = {"eager": eager, "xnnpack": xnnpack, "onnxruntime": onnxruntime, "openvino": openvino}
