"""The runtimes that `gpu.py` times. Each takes host arrays and gives a host array."""

import copy
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

Run = Callable[[], Any]


@dataclass
class Subject:
    """A model at one batch size, and the files that are made from it."""

    name: str
    batch: int
    folder: Path

    def path(self, suffix: str) -> Path:
        return self.folder / f"{self.name}_{self.batch}{suffix}"

    @cached_property
    def example(self) -> tuple[Any, tuple[Any, ...]]:
        import models

        return models.build(self.name, self.batch)

    @cached_property
    def arrays(self) -> list[Any]:
        with np.load(self.path(".npz")) as saved:
            return [saved[key] for key in saved if key != "expected"]

    def error(self, output: Any) -> float:
        """Relative L2, against eager PyTorch in float32 on the CPU."""
        with np.load(self.path(".npz")) as saved:
            expected = saved["expected"]
        return float(
            np.linalg.norm(np.asarray(output, np.float32).reshape(expected.shape) - expected) / np.linalg.norm(expected)
        )

    def write_arrays(self) -> None:
        module, args = self.example
        np.savez(self.path(".npz"), *(arg.numpy() for arg in args), expected=module(*args).numpy())

    def write_dfw(self) -> None:
        import devfw

        devfw.export(*self.example).save(self.path(".dfw"))

    def write_onnx(self) -> None:
        import torch

        torch.onnx.export(*self.example, self.path(".onnx"), external_data=False, verbose=False)

    def write_ncnn(self) -> None:
        import pnnx
        import torch

        module, args = self.example
        torch.jit.trace(module, args, check_trace=False).save(self.path(".pt"))
        shapes = ",".join(
            str(list(arg.shape)).replace(" ", "") + ("f32" if arg.is_floating_point() else "i64") for arg in args
        )
        os.chmod(pnnx.EXEC_PATH, 0o755)
        command = [pnnx.EXEC_PATH, self.path(".pt").name, f"inputshape={shapes}", "fp16=0"]
        subprocess.run(command, cwd=self.folder, check=True, capture_output=True)


def devfw_model(subject: Subject, precision: str, device: str, *, tuned: bool) -> Any:
    import devfw

    return devfw.load(subject.path(".dfw"), device=device, precision=precision, strict=True, options={"tuned": tuned})


def _on_cuda(subject: Subject, precision: str) -> tuple[Any, list[Any], list[Any]]:
    """The module on the GPU, the host's tensors, and their like on the GPU."""
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    module, hosts = copy.deepcopy(subject.example[0]).cuda(), [torch.from_numpy(array) for array in subject.arrays]
    inputs = [host.cuda() for host in hosts]
    if precision == "fp16":
        module = module.half().to(memory_format=torch.channels_last)
        inputs = [x.half() if x.is_floating_point() else x for x in inputs]
        inputs = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
    return module, hosts, inputs


def _send(hosts: list[Any], inputs: list[Any]) -> None:
    for host, x in zip(hosts, inputs, strict=True):
        x.copy_(host if host.dtype == x.dtype else host.cuda())  # Converting on the GPU is faster than on the host.


def eager(subject: Subject, precision: str) -> Run:
    import torch

    module, hosts, inputs = _on_cuda(subject, precision)

    @torch.inference_mode()
    def run() -> Any:
        _send(hosts, inputs)
        return module(*inputs).cpu().numpy()

    return run


def cuda_graph(subject: Subject, precision: str) -> Run:
    return _replayed(*_on_cuda(subject, precision))


def inductor(subject: Subject, precision: str) -> Run:
    """`torch.compile` with frozen weights, replayed as a CUDA graph."""
    import torch
    import torch._inductor.config

    module, hosts, inputs = _on_cuda(subject, precision)
    with torch._inductor.config.patch(freezing=True):
        return _replayed(torch.compile(module, dynamic=False), hosts, inputs)


def _replayed(module: Any, hosts: list[Any], inputs: list[Any]) -> Run:
    import torch

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.no_grad():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                module(*inputs)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            output = module(*inputs)

    def run(keep_alive: Any = module) -> Any:
        _send(hosts, inputs)
        graph.replay()
        return output.cpu().numpy()

    return run


def ncnn_vulkan(subject: Subject, precision: str) -> Run:
    import ncnn

    if not ncnn.get_gpu_count():
        raise RuntimeError("ncnn finds no GPU")
    net = ncnn.Net()
    net.opt.use_vulkan_compute = True
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = precision == "fp16"
    if net.load_param(str(subject.path(".ncnn.param"))) or net.load_model(str(subject.path(".ncnn.bin"))):
        raise RuntimeError("ncnn cannot load what pnnx converted")
    arrays = [array[0].astype(np.int32) if array.dtype == np.int64 else array[0] for array in subject.arrays]

    def run() -> Any:
        with net.create_extractor() as extractor:
            for position, array in enumerate(arrays):
                extractor.input(f"in{position}", ncnn.Mat(array))
            return np.array(extractor.extract("out0")[1])

    return run


def webgpu(subject: Subject, precision: str) -> Run:
    import onnxruntime as ort
    import onnxruntime_ep_webgpu as provider

    ort.register_execution_provider_library("webgpu", provider.get_library_path())
    options = ort.SessionOptions()
    options.add_provider_for_devices([d for d in ort.get_ep_devices() if d.ep_name == provider.get_ep_name()][:1], {})
    session = ort.InferenceSession(subject.path(".onnx"), options)
    feed = {entry.name: array for entry, array in zip(session.get_inputs(), subject.arrays, strict=True)}
    return lambda: session.run(None, feed)[0]
