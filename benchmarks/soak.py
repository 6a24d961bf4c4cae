"""Whether devfw is fit for a server on one device: threads, flat memory, a clean exit, and linear scaling.

    python benchmarks/soak.py --device vulkan:0 [--only threads calls] [--calls 100000] [--cycles 500]

Each trial runs in a fresh process, so that first use is part of it. It needs Linux, and no torch. Device memory is read
from nvidia-smi or amdgpu's counter, which count every process: keep the GPU otherwise idle. The exit status is 1 if a
trial misses its limit.
"""

import argparse
import ctypes
import gc
import multiprocessing
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import devfw
from devfw.ir.dtypes import FLOAT32
from devfw.program import Call, Method, Ref, Spec, Tree, WeightRef

THREADS, CALLS_A_THREAD, ROWS = 8, 200, 4
FLAT_MB = 8  # Less than 100 bytes a call, or than a sixtieth of one model a cycle.
MAX_RATIO = 12

Verdict = tuple[bool, str]


def perceptron(layers: int, width: int) -> devfw.Program:
    random = np.random.default_rng(0)
    weights = {f"w{layer}": random.standard_normal((width, width), FLOAT32) / width**0.5 for layer in range(layers)}
    calls = []
    for layer, name in enumerate(weights):
        calls.append(Call("aten.mm.default", (Ref(2 * layer), WeightRef(name)), (2 * layer + 1,)))
        calls.append(Call("aten.tanh.default", (Ref(2 * layer + 1),), (2 * layer + 2,)))
    x, y = (Spec(name, FLOAT32, (ROWS, width)) for name in "xy")
    parameters = Tree("dict", (Tree("leaf"),), ("x",))
    method = Method("forward", (x,), (y,), parameters, Tree("leaf"), tuple(calls), (Ref(2 * layers),))
    return devfw.Program({"forward": method}, weights)


def example(program: devfw.Program, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """An input and its right output."""
    x = y = np.random.default_rng(seed).standard_normal(program.methods["forward"].inputs[0].shape, FLOAT32)
    for weight in program.weights.values():
        y = np.tanh(y @ weight)
    return x, y


def is_right(result: np.ndarray, expected: np.ndarray) -> bool:
    return bool(np.linalg.norm(result - expected) <= 1e-3 * np.linalg.norm(expected))


def host_mb(field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def release_freed_memory() -> None:
    """glibc keeps a few MB that start-up has freed. A small model would fill them, and its cost would not show."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def device_mb(device: str) -> float | None:
    """None where the device has no memory of its own, or no counter for it."""
    if devfw.Target.from_device(device).attrs.get("device_type") not in ("discrete", "integrated", "virtual"):
        return None
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return sum(map(float, subprocess.check_output(query, text=True).split()))
    counters = list(Path("/sys/class/drm").glob("card?/device/mem_info_vram_used"))
    return sum(int(counter.read_text()) for counter in counters) / 2**20 if counters else None


def threads(device: str, shared: bool) -> Verdict:
    program, start = perceptron(3, 64), threading.Barrier(THREADS)
    common = devfw.compile(program, device=device, strict=True) if shared else None

    def count_right(thread: int) -> int:
        examples = [example(program, thread * CALLS_A_THREAD + call) for call in range(CALLS_A_THREAD)]
        start.wait()
        model = common or devfw.compile(program, device=device, strict=True)
        return sum(is_right(model(x), y) for x, y in examples)

    with ThreadPoolExecutor(THREADS) as pool:
        right = sum(pool.map(count_right, range(THREADS)))
    return right == THREADS * CALLS_A_THREAD, f"{right} of {THREADS * CALLS_A_THREAD} answers right"


def stays_flat(device: str, step: Callable[[], bool], count: int) -> Verdict:
    """Growth over `count` steps, after a tenth as many in which allocators and caches fill."""

    def after(steps: int) -> tuple[int, float, float | None]:
        wrong = sum(not step() for _ in range(steps))
        gc.collect()
        return wrong, host_mb(), device_mb(device)

    (wrong_early, host_before, device_before), (wrong, host, on_device) = after(count // 10 + 1), after(count)
    growth = {"host": host - host_before} | ({} if on_device is None else {"device": on_device - device_before})
    text = ", ".join(f"{place} {grown:+.1f} MB" for place, grown in growth.items())
    wrong += wrong_early
    return not wrong and max(growth.values()) <= FLAT_MB, f"{count} times: {text}, {wrong} answers wrong"


def calls(device: str, count: int) -> Verdict:
    program = perceptron(2, 32)
    model, (x, y) = devfw.compile(program, device=device, strict=True), example(program)
    return stays_flat(device, lambda: is_right(model(x), y), count)


def cycles(device: str, count: int, folder: Path) -> Verdict:
    program = perceptron(4, 256)
    program.save(folder / "cycled.dfw")
    x, y = example(program)

    def cycle() -> bool:
        with devfw.load(folder / "cycled.dfw", device=device, strict=True) as model:
            return is_right(model(x), y)

    return stays_flat(device, cycle, count)


def exits(device: str, folder: Path) -> Verdict:
    perceptron(2, 32).save(folder / "open.dfw")
    script = "import devfw, numpy, sys; model = devfw.load(sys.argv[1], device=sys.argv[2])\n"
    script += f"model(numpy.ones(({ROWS}, 32), 'float32'))"
    status = subprocess.run([sys.executable, "-c", script, folder / "open.dfw", device], timeout=300).returncode
    return status == 0, f"status {status}"


def cost_of_loading(device: str, path: Path, x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Seconds to the first result, and MB at the peak. Start-up is left out, as it would flatter the ratio."""
    tiny = perceptron(1, 8)
    tiny.save(path.with_name("tiny.dfw"))
    with devfw.load(path.with_name("tiny.dfw"), device=device) as model:
        model(example(tiny)[0])
    release_freed_memory()
    before = host_mb() + (device_mb(device) or 0)
    start = time.perf_counter()
    with devfw.load(path, device=device, strict=True) as model:
        result = model(x)
        seconds = time.perf_counter() - start
        if not is_right(result, y):
            raise AssertionError(f"{path.name} gave a wrong answer")
        return seconds, host_mb("VmHWM") + (device_mb(device) or 0) - before


def scaling(device: str, folder: Path, small: tuple[int, int], large: tuple[int, int]) -> Verdict:
    costs = []
    for size in (small, large):
        program, path = perceptron(*size), folder / "scaled.dfw"
        program.save(path)
        runs = [in_fresh_process(cost_of_loading, device, path, *example(program)) for _ in range(3)]
        costs.append(np.min(runs, axis=0))
    (seconds, memory), (more_seconds, more_memory) = costs
    text = f"{seconds:.2f} s to {more_seconds:.2f} s ({more_seconds / seconds:.1f}x), "
    text += f"{memory:.0f} MB to {more_memory:.0f} MB ({more_memory / memory:.1f}x)"
    return bool(max(costs[1] / costs[0]) <= MAX_RATIO), text


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--cycles", type=int, default=500)
    parser.add_argument("--only", nargs="+", choices=["threads", "calls", "cycles", "exit", "scaling"])
    arguments = parser.parse_args()
    target = devfw.Target.from_device(arguments.device)
    print(target, flush=True)
    device, missed = str(target.device), False
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trials: dict[str, Callable[[], Verdict]] = {
            "threads on one model": lambda: in_fresh_process(threads, device, True),
            "threads on eight models": lambda: in_fresh_process(threads, device, False),
            "calls": lambda: in_fresh_process(calls, device, arguments.calls),
            "cycles of load and close": lambda: in_fresh_process(cycles, device, arguments.cycles, folder),
            "exit with a model open": lambda: exits(device, folder),
            "scaling from 1,000 ops to 10,000": lambda: scaling(device, folder, (500, 16), (5000, 16)),
            "scaling from 50 MB of weights to 500": lambda: scaling(device, folder, (12, 1024), (12, 3238)),
        }
        for title, trial in trials.items():
            if not arguments.only or title.split()[0] in arguments.only:
                is_met, text = trial()
                missed |= not is_met
                print(f"{'ok    ' if is_met else 'MISSED'} {title}: {text}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
