"""Time devfw on a GPU beside torch CUDA eager, a torch CUDA graph, Inductor, ncnn Vulkan and ONNX Runtime WebGPU.

    python benchmarks/gpu.py [--models small|heavy|NAME ...] [--skip PART ...] [--json FILE]

Every call goes from a host array to a host array, and every output is checked. A peer that is missing or fails is
reported as such. Contenders load side by side in processes of their own, and are then timed one at a time. The
heavy models run in fp16, beside the CUDA graph and Inductor.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gpu_contenders as contenders
import gpu_report
from gpu_contenders import Subject
from gpu_report import HEAVY

import devfw
from devfw.runtime.method import trace
from devfw.support.timing import median_seconds

MODELS = ("resnet50", "mobilenet_v3", "vit_b16", "minilm", "convnext_t")
SETS = {"small": MODELS, "heavy": HEAVY}
PRECISIONS = ("fp32", "fp16")
PARTS = ("eager", "graph", "inductor", "ncnn", "webgpu", "tuned", "batch32", "paced", "startup")
PEERS = {
    "eager": contenders.eager,
    "graph": contenders.cuda_graph,
    "inductor": contenders.inductor,
    "ncnn": contenders.ncnn_vulkan,
    "webgpu": contenders.webgpu,
}
Row = dict[str, Any]


def gpu_clock() -> int | None:
    """The first NVIDIA GPU's clock in MHz."""
    try:
        import pynvml

        pynvml.nvmlInit()
        return int(pynvml.nvmlDeviceGetClockInfo(pynvml.nvmlDeviceGetHandleByIndex(0), pynvml.NVML_CLOCK_SM))
    except Exception:
        return None


def paced_seconds(run: Callable[[], object]) -> float:
    """One call every 100 ms, as a camera or a person would make them, which leaves the GPU's clock low."""
    times = []
    for _ in range(20):
        time.sleep(0.1)
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[10:])


class Entry:
    """One contender on one model at one precision."""

    def __init__(self, subject: Subject, precision: str, contender: str, device: str) -> None:
        self.subject, self.precision, self.contender, self.device = subject, precision, contender, device
        self.row: Row = {"model": subject.name, "batch": subject.batch, "precision": precision, "contender": contender}

    def load(self) -> None:
        """The work that other processes on the GPU cannot spoil."""
        if self.contender in ("eager", "graph"):
            import torch

            torch.cuda.init()
            return
        if self.contender in PEERS:
            self.run = PEERS[self.contender](self.subject, self.precision)
        else:
            self._load_devfw(tuned=False)
        self.run()
        if self.contender == "tuned":
            self._tune()  # Only to compile the candidates. It is done again once the GPU is free.

    def _load_torch(self) -> None:
        """cuDNN times its algorithms here, so this needs the GPU to itself."""
        import torch

        before = torch.cuda.memory_allocated()
        self.run = PEERS[self.contender](self.subject, self.precision)
        self.run()
        torch.cuda.reset_peak_memory_stats()  # The search takes memory that no later call does.
        self.run()
        self.row["bytes"] = torch.cuda.max_memory_allocated() - before

    def _tune(self) -> None:
        for part in trace(self.model.method(), self.subject.arrays):
            part.backend.call("tune", handle=part.handle, inputs=part.inputs, report=lambda done, total: None)

    def _load_devfw(self, *, tuned: bool) -> None:
        from devfw_vulkan.context import Context

        device = Context.of(devfw.Target.from_device(self.device)).device
        before = device.allocated_bytes
        model, arrays = (
            contenders.devfw_model(self.subject, self.precision, self.device, tuned=tuned),
            self.subject.arrays,
        )
        self.model, self.run, self.row["bytes"] = model, lambda: model(*arrays), device.allocated_bytes - before

    def measure(self, paced: bool, warm_up: float) -> None:
        if self.contender in ("eager", "graph"):
            self._load_torch()
        elif self.contender == "tuned":
            self._tune()
            self._load_devfw(tuned=True)
        gpu_clock()
        seconds = median_seconds(self.run, warm_up=warm_up)
        self.row |= {"seconds": seconds, "clock": gpu_clock(), "error": self.subject.error(self.run())}
        if (
            paced
            and self.contender in ("devfw", "graph")
            and self.subject.batch == 1
            and self.subject.name not in HEAVY
        ):
            self.row |= {"paced_seconds": paced_seconds(self.run), "paced_clock": gpu_clock()}


@contextlib.contextmanager
def noting_failure(entries: list[Entry]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for entry in entries:
            entry.row["failure"] = f"{type(error).__name__}: {error}".splitlines()[0][:120]


def work(pipe: Any, writers: list[str], entries: list[Entry], arrays_written: Any, paced: bool, warm_up: float) -> None:
    """Convert and load, say so, wait for the GPU to be free, and then send each entry's row."""
    with noting_failure(entries):
        for writer in writers:
            try:
                getattr(entries[0].subject, f"write_{writer}")()
            finally:
                if writer == "arrays":
                    arrays_written.set()
    arrays_written.wait()
    for entry in entries:
        with noting_failure([entry]):
            if "failure" not in entry.row:
                entry.load()
    pipe.send("loaded")
    pipe.recv()
    for entry in entries:
        with noting_failure([entry]):
            if "failure" not in entry.row:
                entry.measure(paced, warm_up)
        pipe.send(entry.row)
    pipe.recv()  # Tearing a GPU context down disturbs whoever is timed next, so wait to be killed.


def teams(subject: Subject, skipped: set[str], device: str) -> Iterator[tuple[list[str], list[Entry]]]:
    """For each process, the files that it writes and the entries that it runs."""
    if subject.batch > 1:
        skipped = skipped | {"eager", "inductor", "tuned", "ncnn", "webgpu"}
    if subject.name in HEAVY:
        skipped = skipped | {"eager", "tuned", "ncnn", "webgpu", "fp32"}
    for writers, names in (
        (["arrays", "dfw"], ("devfw", "eager", "graph", "tuned")),
        ([], ("inductor",)),
        (["ncnn"], ("ncnn",)),
        (["onnx"], ("webgpu",)),
    ):
        entries = [
            Entry(subject, precision, name, device)
            for name in names
            for precision in (PRECISIONS[:1] if name == "webgpu" else PRECISIONS)
            if name not in skipped and precision not in skipped
        ]
        if entries:
            yield writers, entries


def measure_all(subjects: list[Subject], skipped: set[str], device: str, warm_up: float) -> Iterator[Row]:
    spawn, workers = multiprocessing.get_context("spawn"), []
    for subject in subjects:
        arrays_written = spawn.Event()
        for writers, entries in teams(subject, skipped, device):
            pipe, far_end = spawn.Pipe()
            arguments = (far_end, writers, entries, arrays_written, "paced" not in skipped, warm_up)
            (process := spawn.Process(target=work, args=arguments)).start()
            far_end.close()
            workers.append((process, pipe, entries, arrays_written))
    try:
        for _, pipe, _, arrays_written in workers:
            with contextlib.suppress(EOFError):
                pipe.recv()
            arrays_written.set()  # In case their writer has died.
        for _, pipe, entries, _ in workers:
            with contextlib.suppress(OSError):
                pipe.send("go")
            for entry in entries:
                try:
                    yield pipe.recv()
                except (EOFError, OSError):
                    yield entry.row | {"failure": "its process died"}
    finally:
        for process, *_ in workers:
            process.kill()
            process.join()


def startup_seconds(subject: Subject, device: str) -> dict[str, float]:
    """From the start of `devfw run` to its result, with empty caches (the driver's too) and then with full ones."""
    command = [sys.executable, "-u", "-m", "devfw", "run", subject.path(".dfw"), "--device", device]
    seconds = {}
    with tempfile.TemporaryDirectory() as caches:
        names = ("DEVFW_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "MESA_SHADER_CACHE_DIR")
        for state in ("cold", "warm"):
            start = time.perf_counter()
            with subprocess.Popen(
                command, env=os.environ | dict.fromkeys(names, caches), stdout=subprocess.PIPE
            ) as run:
                run.stdout.readline()
                seconds[state] = time.perf_counter() - start
                run.communicate()
            if run.returncode:
                raise subprocess.CalledProcessError(run.returncode, command)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=list(SETS))
    parser.add_argument("--skip", nargs="+", default=(), choices=PARTS)
    parser.add_argument("--device", default="vulkan:0")
    parser.add_argument("--warm-up", type=float, default=2.0, metavar="SECONDS", help="of each contender")
    parser.add_argument("--json", type=Path, help="where to save the figures, for gpu_report.py")
    options = parser.parse_args()
    skipped = set(options.skip)
    results: dict[str, Any] = {"device": str(devfw.Target.from_device(options.device)), "rows": [], "startup": {}}
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(DEVFW_CACHE_DIR=folder, OMP_NUM_THREADS="2")  # What the user has tuned stays out of it.
        batches = (1,) if "batch32" in skipped else (1, 32)
        names = [name for given in options.models for name in SETS.get(given, [given])]
        subjects = [
            Subject(name, batch, Path(folder)) for batch in batches for name in names if batch == 1 or name not in HEAVY
        ]
        for row in measure_all(subjects, skipped, options.device, options.warm_up):
            print(json.dumps(row), file=sys.stderr, flush=True)
            results["rows"].append(row)
        if "startup" not in skipped:
            results["startup"] = {subjects[0].name: startup_seconds(subjects[0], options.device)}
    if options.json:
        options.json.write_text(json.dumps(results, indent=1), encoding="utf-8")
    print(gpu_report.tables(results))
    sys.exit(any(row["contender"] in ("devfw", "tuned") and not gpu_report.is_right(row) for row in results["rows"]))


if __name__ == "__main__":
    main()
