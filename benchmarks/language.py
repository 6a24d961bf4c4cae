"""Language models beside llama.cpp, and on the CPU beside transformers: 128 tokens in, 128 out, greedy.

    python benchmarks/language.py --device vulkan:0 --llama-server PATH/llama-server

The weights are random, so nothing is downloaded. llama.cpp needs the package `gguf`. Each contender runs in a process
of its own, and every token that it chose is checked against transformers in float32.
"""

import argparse
import functools
import multiprocessing
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import language_peers as peers
import numpy as np

import devfw
from devfw.language.steps import Steps

# How far a chosen token's logit may lie below the best, in standard deviations of the logits. A guess lies 4 below.
# llama.cpp rounds activations to 8 bits for Q4_0, and noise of that size moves each logit by about 0.08.
MOST_REGRET = 0.5
SPAWN = multiprocessing.get_context("spawn")


class Result(NamedTuple):
    tokens: list[int]
    prompt_ms: float
    tokens_per_second: float
    megabytes: float | None
    megahertz: float | None


def nvidia(field: str) -> float | None:
    """A reading of the first NVIDIA GPU, from NVML."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--id=0", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query))


def program_path(folder: Path, shape: str, width: str) -> Path:
    return folder / f"{shape}-{width}.dfw"


def write_program(shape: str, width: str, folder: Path) -> None:
    import torch
    from language_models import random_model

    from devfw.language.source import Source

    source = Source(random_model(shape, torch.float16), weights=None if width == "fp16" else width)
    source.conversion().write(program_path(folder, shape, width))


def write_gguf(shape: str, width: str, folder: Path) -> None:
    import language_models
    import torch

    model = language_models.random_model(shape, torch.float16)
    language_models.write_gguf(model, width, folder / f"{shape}-{width}.gguf")


def measure(start: Callable, prompt: list[int], seconds: float, on_gpu: bool) -> Result:
    """Medians over `seconds`, after as long a warm-up, which a GPU needs to reach its full clock."""

    def answers(answer: peers.Contender) -> list[peers.Answer]:
        made, end = [], time.perf_counter() + seconds
        while time.perf_counter() < end:
            made.append(answer(prompt))
        return made

    idle = nvidia("memory.used") if on_gpu else None
    with start() as answer:
        answer(prompt)
        answers(answer)
        timed = answers(answer)
        clock = None if idle is None else nvidia("clocks.sm")
        memory = None if idle is None else (nvidia("memory.used") - idle) * 2**20 / 1e6
    return Result(
        timed[-1].tokens,
        1000 * statistics.median(run.prompt_seconds for run in timed),
        (peers.NEW_TOKENS - 1) / statistics.median(run.decode_seconds for run in timed),
        memory,
        clock,
    )


def regret(reference: Callable, prompt: list[int], tokens: list[int], count: int = peers.NEW_TOKENS) -> float:
    import torch

    if len(tokens) != count:
        return float("inf")
    logits = reference(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
    chosen = logits[range(len(tokens)), tokens]
    return float(((logits.amax(1) - chosen) / logits.std(1)).max())


def allowed_megabytes(path: Path, context: int) -> float:
    """The bound on device memory: 1.15 times the weights, plus the cache, plus 200 MB."""
    program = devfw.Program.read(path)
    parts = program.weights, Steps(program, context, 1).first_state(np.dtype(np.float16))
    weights, cache = (sum(array.nbytes for array in part.values()) for part in parts)
    return (1.15 * weights + cache) / 1e6 + 200


def contenders(options: argparse.Namespace, shape: str, folder: Path) -> dict[tuple[str, str], Callable]:
    found, place = {}, (options.device, options.threads, options.context)
    for width in options.widths:
        path = program_path(folder, shape, width)
        found[width, "devfw"] = functools.partial(peers.devfw_contender, path, *place)
        if options.llama_server:
            files = (options.llama_server.absolute(), folder / f"{shape}-{width}.gguf")
            found[width, "llama.cpp"] = functools.partial(peers.llama_contender, *files, *place)
    if options.device == "cpu":
        found["fp32", "transformers"] = functools.partial(peers.transformers_contender, shape, options.threads)
    return found


def prepare(options: argparse.Namespace, folder: Path) -> None:
    """Write the model files that the folder lacks, all at once."""
    with ProcessPoolExecutor(options.threads, SPAWN) as pool:
        jobs = []
        for shape in options.shapes:
            for width in options.widths:
                if not program_path(folder, shape, width).exists():
                    jobs.append(pool.submit(write_program, shape, width, folder))
                if options.llama_server and not (folder / f"{shape}-{width}.gguf").exists():
                    jobs.append(pool.submit(write_gguf, shape, width, folder))
        for job in jobs:
            job.result()


def report(options: argparse.Namespace, shape: str, folder: Path) -> bool:
    """Print the rows of one shape, and say whether all of them were right."""
    import torch
    from language_models import random_model

    reference, all_right = random_model(shape, torch.float32), True
    prompt = np.random.default_rng(0).integers(3, reference.config.vocab_size, options.prompt).tolist()
    for (width, name), start in contenders(options, shape, folder).items():
        heading = f"| {shape} | {width} | {name}"
        with ProcessPoolExecutor(1, SPAWN) as process:
            job = process.submit(measure, start, prompt, options.seconds, options.device != "cpu")
        if job.exception():
            all_right = False
            print(f"{heading} | failed: {job.exception()!r}", flush=True)
            continue
        result = job.result()
        memory = "" if result.megabytes is None else f"{result.megabytes:.0f}"
        if memory and name == "devfw":
            memory += f" of {allowed_megabytes(program_path(folder, shape, width), options.context):.0f} allowed"
        worst = regret(reference, prompt, result.tokens)
        all_right &= worst <= MOST_REGRET
        check = f"{worst:.3f}{'' if worst <= MOST_REGRET else ' WRONG'} ({len(set(result.tokens))} distinct tokens)"
        figures = f"{result.tokens_per_second:.1f} | {result.prompt_ms:.1f} | {memory} | {result.megahertz or ''}"
        print(f"{heading} | {figures} | {check} |", flush=True)
    return all_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="vulkan:0")
    parser.add_argument("--shapes", nargs="+", choices=["135M", "1.7B"], default=["135M", "1.7B"])
    parser.add_argument("--widths", nargs="+", choices=["fp16", "int4"], default=["fp16", "int4"])
    parser.add_argument("--prompt", type=int, default=128, help="tokens in")
    parser.add_argument("--context", type=int, default=512, help="the size of every contender's cache")
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server, built for the device")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=2, help="of warm-up, and again of timing")
    parser.add_argument("--folder", type=Path, help="keeps the model files, 10 GB in all, for another run")
    options = parser.parse_args()
    if options.prompt + peers.NEW_TOKENS >= options.context:
        parser.error(f"--context must exceed --prompt by more than {peers.NEW_TOKENS}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        prepare(options, folder)
        print(f"{devfw.Target.from_device(options.device)}, {options.threads} threads")
        print("| Shape | Weights | Contender | Decode, tokens/s | Prompt, ms | Device memory, MB | MHz | Regret |")
        print("|---" * 8 + "|", flush=True)
        checks = [report(options, shape, folder) for shape in options.shapes]
    sys.exit(0 if all(checks) else "some contender failed, or chose wrong tokens")


if __name__ == "__main__":
    main()
