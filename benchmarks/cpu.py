"""Time the cpu backend beside torch eager, ExecuTorch XNNPACK, ONNX Runtime and OpenVINO.

    python benchmarks/cpu.py                              every model and peer, on every core
    python benchmarks/cpu.py --threads 1 2 4 8 16         scaling
    python benchmarks/cpu.py --batch 1 10 --peers         batch size, without peers
    python benchmarks/cpu.py --ready --models resnet50    the time to the first result, cold and warm

The contenders take turns in one process, so that they meet the same noise. A peer that is not installed is skipped.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import models
import numpy as np
import torch
from cpu_peers import PEERS, Run, Subject

import devfw

TOLERANCE = 1e-4  # Relative L2 error against torch eager.
SETTLE_SECONDS = 0.15  # Lets the threads of the contender before stop spinning.

READY_SCRIPT = """
import sys, time, devfw, numpy
start = time.perf_counter()
devfw.load(sys.argv[1], device="cpu", strict=True)(*numpy.load(sys.argv[2]).values())
print(time.perf_counter() - start)
"""


def contenders(
    subject: Subject, program: devfw.Program, peers: list[str], threads: int, isa: str | None
) -> dict[str, Run]:
    target = devfw.Target.from_device("cpu")
    target = target.replace(isa=isa) if isa else target
    model, arrays = devfw.compile(program, device=target, strict=True, options={"threads": threads}), subject.arrays
    runs = {"devfw": lambda: model(*arrays)}
    for name in peers:
        try:
            runs[name] = PEERS[name](subject, threads)
        except Exception as error:
            print(f"skipping {name}: {type(error).__name__}: {str(error)[:200]}", file=sys.stderr)
    return runs


def check(runs: dict[str, Run], expected: np.ndarray) -> None:
    for name, run in runs.items():
        error = np.linalg.norm(np.asarray(run()) - expected) / np.linalg.norm(expected)
        if not error <= TOLERANCE:
            raise SystemExit(f"{name} is wrong: its relative error is {error:.1e}")


def medians(
    runs: dict[str, Run], seconds: float, rounds: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """Each contender's median in milliseconds. The first call of each turn warms up, and does not count."""
    times = {name: [] for name in runs}
    for _, (name, run) in itertools.product(range(rounds), runs.items()):
        time.sleep(SETTLE_SECONDS * (len(runs) > 1))
        run()
        end = clock() + seconds / rounds
        while (start := clock()) < end:
            run()
            times[name].append(clock() - start)
    return {name: 1e3 * statistics.median(values) for name, values in times.items()}


def report_readiness(name: str, subject: Subject, program: devfw.Program) -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, "model.dfw"), Path(folder, "inputs.npz")]
        program.save(files[0])
        np.savez(files[1], *subject.arrays)
        command, settings = [sys.executable, "-c", READY_SCRIPT, *files], {**os.environ, "DEVFW_CACHE_DIR": folder}
        cold, warm = (float(subprocess.check_output(command, env=settings)) for _ in range(2))
    print(f"{name}: the first result comes after {cold:.2f} s cold, and {warm:.2f} s with a warm cache")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    default_models = ["resnet50", "mobilenet_v2", "vit_b16", "minilm"]
    parser.add_argument("--models", nargs="+", choices=list(models.MODELS), default=default_models)
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--threads", nargs="+", type=int, default=[devfw.Target.from_device("cpu").attrs["cores"]])
    parser.add_argument("--batch", nargs="+", type=int, default=[1])
    parser.add_argument("--isa", help="lower devfw's instruction set")
    parser.add_argument("--seconds", type=float, default=5, help="timed for each contender in each row")
    parser.add_argument("--rounds", type=int, default=5, help="turns into which those seconds are divided")
    parser.add_argument("--ready", action="store_true", help="time loading in a new process instead")
    parser.add_argument("--exports", type=Path, help="a folder that keeps the peers' exported models between runs")
    return parser.parse_args()


def main(options: argparse.Namespace, exports: Path) -> None:
    print(devfw.Target.from_device("cpu").to_json())
    if not options.ready:
        columns = ["model", "batch", "threads", "devfw, ms", *options.peers, "devfw / fastest peer"]
        print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    ratios = []
    for name, batch in itertools.product(options.models, options.batch):
        subject = Subject(*models.build(name, batch), exports / f"{name}-{batch}")
        program = devfw.export(subject.module, subject.args)
        if options.ready:
            report_readiness(name, subject, program)
            continue
        expected = subject.module(*subject.args).numpy()
        for threads in options.threads:
            runs = contenders(subject, program, options.peers, threads, options.isa)
            check(runs, expected)
            times = medians(runs, options.seconds, options.rounds)
            cells = [f"{times[who]:.2f}" if who in times else "not run" for who in ("devfw", *options.peers)]
            ours = times.pop("devfw")
            ratios += [ours / min(times.values())] if times else []
            cells.append(f"{ratios[-1]:.2f}" if times else "")
            print(f"| {name} | {batch} | {threads} | {' | '.join(cells)} |", flush=True)
    if ratios:
        print(f"Geometric mean of devfw / fastest peer: {statistics.geometric_mean(ratios):.3f}")


def with_exports(run: Callable[[argparse.Namespace, Path], None], options: argparse.Namespace) -> None:
    """`run` gets the folder of `--exports`, or a temporary one."""
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        folder = options.exports or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        run(options, folder)


if __name__ == "__main__":
    with_exports(main, arguments())
