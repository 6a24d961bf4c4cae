"""Ordinary PyTorch programs on a devfw device, beside the same code on CUDA eager. Outputs are checked.

python -m benchmarks.torch_device [--device vulkan:0] [--peer cuda] [--no-compile] [JOB ...]

Each contender has a process of its own. They start together, and are then timed one at a time, on requests that none
has seen. The first result counts from before the model moves to the device. The first results must match those of
torch's CPU. torch keeps its defaults, so on CUDA its convolutions use TF32.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import sys
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

_CHECKED_STEPS = 3  # Of training, where each depends on the one before it.
_WARMING = 6  # Requests.
_SLOW_IMPORTS = ("sentence_transformers", "transformers.pipelines", "diffusers.pipelines.ddim.pipeline_ddim")
_BOUND = 1e-3
_CLOCK_SECONDS = 1.0  # Of load before the timing, for the GPU's clock.


class Figures(NamedTuple):
    first_seconds: float
    milliseconds: float
    peak_mb: float
    error: float


def _compile(module: Any) -> None:
    import torch

    # Some libraries call `forward` itself, which `Module.compile` leaves as it is.
    module.forward = torch.compile(module.forward, backend="devfw")


def _contend(job: str, name: str, is_compiled: bool, is_reference: bool, seconds: float, pipe: Connection) -> None:
    import torch
    import transformers

    import devfw
    from benchmarks.torch_jobs import JOBS, TRAINING

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    torch.set_num_threads(2)
    start, began = JOBS[job](), time.perf_counter()
    device = devfw.torch_device(name, strict=True)
    serve = start(device, _compile if is_compiled else lambda module: None)
    results = [serve(0)]
    first = time.perf_counter() - began
    results += [serve(request) for request in range(1, _CHECKED_STEPS if job in TRAINING else 1)]
    if not is_reference:
        for request in range(len(results), _WARMING):
            serve(request)
    pipe.send(np.concatenate([np.ravel(result) for result in results]).astype(np.float64))
    if is_reference:
        return
    pipe.recv()
    requests = iter(range(_WARMING, sys.maxsize))
    for span in (_CLOCK_SECONDS, seconds):
        times, deadline = [], time.perf_counter() + span
        while (began := time.perf_counter()) < deadline or len(times) < 2:
            serve(next(requests))
            times.append(time.perf_counter() - began)
    peak = 0 if device.type == "cpu" else torch.get_device_module(device).max_memory_reserved()
    pipe.send((first, 1e3 * statistics.mean(times), peak / 2**20))


def _reporting(*arguments: Any) -> None:
    try:
        _contend(*arguments)
    except Exception:
        arguments[-1].send(traceback.format_exc())


def _started(*arguments: Any) -> Connection:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Or imports start CUDA, which does not survive a fork.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.torch_jobs", *_SLOW_IMPORTS])
    ours, theirs = context.Pipe()
    context.Process(target=_reporting, args=(*arguments, theirs), daemon=True).start()
    return ours


def _answer(pipe: Connection, who: object) -> Any:
    """None from a contender that has failed."""
    try:
        answer = pipe.recv()
    except EOFError:
        answer = "its process died"
    if isinstance(answer, str):
        print(f"{who} failed: {answer}", file=sys.stderr)
        return None
    return answer


def _error(got: np.ndarray, wanted: np.ndarray) -> float:
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted)) if got.shape == wanted.shape else math.inf


def _report(figures: dict[tuple[str, str], Figures]) -> None:
    print("| Job | Contender | ms | Over the peer | First result, s | Peak MB | Error |\n|---|---|---|---|---|---|---|")
    ratios: dict[str, list[float]] = {}
    for (job, contender), own in figures.items():
        ratio = own.milliseconds / figures[job, "peer"].milliseconds if (job, "peer") in figures else math.nan
        ratios.setdefault(contender, []).append(ratio)
        cells = f"{own.milliseconds:.1f}", f"{ratio:.2f}", f"{own.first_seconds:.1f}", f"{own.peak_mb:.0f}"
        print(f"| {job} | {contender} | {' | '.join(cells)} | {own.error:.0e} |")
    for contender, each in ratios.items():
        if contender != "peer":
            print(f"{contender}: {statistics.geometric_mean(each):.2f} times the peer's time over {len(each)} jobs")


def main() -> None:
    from benchmarks.torch_jobs import COMPILED, JOBS

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--device", default="vulkan:0")
    parser.add_argument("--peer", default="cuda")
    parser.add_argument("--no-compile", action="store_true")
    parser.add_argument("--seconds", type=float, default=2.0, help="of timing, for each contender")
    given = parser.parse_args()
    jobs, pipes = given.jobs or list(JOBS), {}
    for job in jobs:
        pipes[job, "cpu"] = _started(job, "cpu", False, True, 0)
        pipes[job, "peer"] = _started(job, given.peer, False, False, given.seconds)
        pipes[job, "devfw"] = _started(job, given.device, False, False, given.seconds)
        if job in COMPILED and not given.no_compile:
            pipes[job, "devfw, compiled"] = _started(job, given.device, True, False, given.seconds)
    results, figures = {who: _answer(pipe, who) for who, pipe in pipes.items()}, {}
    for (job, contender), pipe in pipes.items():
        if contender != "cpu" and results[job, contender] is not None and results[job, "cpu"] is not None:
            pipe.send(None)
            if (timed := _answer(pipe, (job, contender))) is not None:
                figures[job, contender] = Figures(*timed, _error(results[job, contender], results[job, "cpu"]))
                print(job, contender, figures[job, contender], file=sys.stderr, flush=True)
    _report(figures)
    wrong = [who for who, own in figures.items() if who[1] != "peer" and not own.error <= _BOUND]
    if wrong or len(figures) < len(pipes) - len(jobs):
        sys.exit(f"wrong: {wrong}" if wrong else "a contender failed")


if __name__ == "__main__":
    main()
