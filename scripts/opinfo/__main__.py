"""Run PyTorch's OpInfo samples through devfw, and write the support table. A wrong answer or a crash exits with 1."""

import argparse
import fnmatch
import gc
import math
import os
import pickle
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import devfw
from scripts.opinfo import eager, report, samples, workers

_TASKS_A_LINE = 100
_Run = tuple[str, str, str]  # The part of the page, the entry and the device.


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.opinfo", description=__doc__)
    parser.add_argument("--devices", nargs="+", default=["vulkan:0", "cpu", "reference"])
    parser.add_argument("--torch-device", metavar="DEVICE", help="run eagerly on this one, forward and backward")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="names of entries, with wildcards")
    parser.add_argument("--samples", type=int, default=4, help="how many samples of each entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop then, and count what has finished")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="keep the exported samples here, and reuse them")
    parser.add_argument("--page", type=Path, help="rewrite in this Markdown file the parts that were run")
    parser.add_argument("--verbose", action="store_true", help="also give the reason for each fallback and refusal")
    return parser.parse_args()


class _Pickler(pickle.Pickler):
    """torch cannot unpickle tensors of these types, so they travel as integers of the same width."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.dtype in (torch.complex32, torch.uint64):
            return torch.Tensor.view, (value.view(torch.int64 if value.itemsize == 8 else torch.int32), value.dtype)
        return NotImplemented


def _export(name: str, path: Path, options: argparse.Namespace) -> tuple[str, str]:
    exported = samples.exported_samples(name, getattr(torch, options.dtype), options.samples, options.seed)
    with path.open("wb") as file:
        _Pickler(file).dump(exported)
    return "exported", ""


def _judge(name: str, path: Path, device: str) -> tuple[str, str]:
    if not path.exists():
        return "crash", "the export ended its process"
    return samples.judge(name, pickle.loads(path.read_bytes()), device)


def _describe(device: str) -> str:
    return str(devfw.Target.from_device(device).attrs.get("name", device))


def _run(
    what: str, tasks: list[Callable[[], tuple[str, str]]], options: argparse.Namespace
) -> Iterator[tuple[int, tuple[str, str]]]:
    for done, outcome in enumerate(workers.outcomes(tasks, options.workers, options.deadline), 1):
        if done % _TASKS_A_LINE == 0:
            print(f"{what} {done} of {len(tasks)}", file=sys.stderr, flush=True)
        yield outcome


def _wanted(names: list[str], options: argparse.Namespace) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in options.only)]


def _judged(tasks: dict[_Run, Callable[[], tuple[str, str]]], options: argparse.Namespace) -> dict[_Run, Any]:
    runs, results = list(tasks), {}
    for position, (verdict, reason) in _run("ran", list(tasks.values()), options):
        part, name, device = runs[position]
        results[part, name, device] = verdict, reason
        if verdict in samples.FAULTS or (options.verbose and verdict != "device"):
            print(f"{verdict}: {name}, {part} on {device}: {' '.join(reason.split())[:600]}", flush=True)
    if len(results) < len(tasks):
        print(f"Out of time, with {len(tasks) - len(results)} of {len(tasks)} runs left.")
    return results


def _compiled(options: argparse.Namespace, folder: Path) -> dict[_Run, Callable[[], tuple[str, str]]]:
    # What one export imports, every child inherits. No driver is opened before a fork.
    devfw.compile(lambda x: x.square(), (torch.ones(2),), device="reference").close()
    names = _wanted(samples.names_with(getattr(torch, options.dtype)), options)
    gc.freeze()  # Or each child's collector would copy all of torch's pages.
    paths = {name: folder / f"{name}-{options.dtype}-{options.samples}-{options.seed}.pickle" for name in names}
    missing = [name for name in names if not paths[name].exists()]
    list(_run("exported", [partial(_export, name, paths[name], options) for name in missing], options))
    runs = [(name, device) for device in options.devices for name in names]
    return {("compiled", name, device): partial(_judge, name, paths[name], device) for name, device in runs}


def _eager(options: argparse.Namespace) -> dict[_Run, Callable[[], tuple[str, str]]]:
    dtype, device = getattr(torch, options.dtype), options.torch_device
    runs = [(which, name) for which in eager.PASSES for name in _wanted(eager.names_with(dtype, which), options)]
    gc.freeze()
    return {
        (which, name, device): partial(eager.judge, name, device, which, dtype, options.samples, options.seed)
        for which, name in runs
    }


def main() -> int:
    options = _options()
    options.deadline = time.monotonic() + options.seconds
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch starts CUDA as it decomposes a graph, and that fails after a fork.
    torch.set_num_threads(1)
    devices = [options.torch_device] if options.torch_device else options.devices
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        judged = _judged(_eager(options) if options.torch_device else _compiled(options, folder), options)
    parts: dict[str, dict[str, dict[str, tuple[str, str]]]] = defaultdict(dict)
    for part, name, _ in judged:
        if all((part, name, device) in judged for device in devices):
            parts[part][name] = {device: judged[part, name, device] for device in devices}
    for part, results in parts.items():
        print(f"\n{report.TITLES[part]}\n{report.summary(results, devices)}")
    if options.page:
        described = {device: _describe(device) for device in devices}
        new = {part: report.part(results, described, options.dtype, options.samples) for part, results in parts.items()}
        old = report.parts_of(options.page.read_text("utf-8")) if options.page.exists() else {}
        options.page.write_text(report.page(old | new), "utf-8")
    return any(verdict in samples.FAULTS for verdict, _ in judged.values())


if __name__ == "__main__":
    sys.exit(main())
