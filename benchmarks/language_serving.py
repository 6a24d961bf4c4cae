"""`devfw serve` beside llama.cpp's server, in 4 bits, each through OpenAI's interface on loopback.

    python benchmarks/language_serving.py --device vulkan:0 --shape 7B --llama-server PATH/llama-server

It measures converting, the start, host memory, one user and eight. The weights are random, so nothing is downloaded.
It needs Linux, the extras `generate` and `serve`, and for 7B about 12 GB of disk, or 30 GB with the source `folder`.
Tokens of one user and of two of the eight are checked against transformers in float32.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import language_peers as peers
import numpy as np
from language import MOST_REGRET, regret

USERS, TOKENS_IN, TOKENS_OUT = 8, 128, 64
LONG_PROMPT, CONTEXT = 512, 768
VOCABULARY = range(3, 32000)
DEVFW = [sys.executable, "-m", "devfw"]
_seeds = itertools.count()


class Exchange(NamedTuple):
    prompt: list[int]
    tokens: list[int]
    count: int
    seconds: float


def model_of(shape: str, dtype: str):
    import torch
    from language_models import random_model

    model = random_model(shape, getattr(torch, dtype))
    model.lm_head.weight[: VOCABULARY.start] = 0  # A special token has no text, so it could not be checked.
    return model


def write_sources(shape: str, sources: list[str], folder: Path) -> None:
    import language_models

    model = model_of(shape, "float16")
    language_models.write_gguf(model, "int4", folder / "model.gguf")
    if "folder" in sources:
        language_models.write_folder(model, folder / "folder")


def worst_regrets(shape: str, rows: list[list[Exchange]]) -> list[float]:
    reference = model_of(shape, "float32")
    return [max(regret(reference, each.prompt, each.tokens, each.count) for each in row) for row in rows]


def apart(function: Callable, *arguments: object):
    """A child starts with the peak memory of its parent, so this process must stay small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def converted(source: Path, output: Path, *options: str) -> str:
    start, process = time.perf_counter(), subprocess.Popen([*DEVFW, "convert", source, output, *options], stdout=2)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"converting {source} failed")
    figures = f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB of host memory"
    return f"Converting {source.name}: {figures}, for a file of {output.stat().st_size / 1e9:.2f} GB"


def ask(port: int, length: int, count: int) -> Exchange:
    """Each prompt is new, so no cache has any of it."""
    prompt = np.random.default_rng(next(_seeds)).integers(VOCABULARY.start, VOCABULARY.stop, length).tolist()
    start = time.perf_counter()
    reply = peers.request(port, "/v1/completions", {"prompt": prompt, "max_tokens": count, "temperature": 0})
    seconds = time.perf_counter() - start
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (length, count), reply
    return Exchange(prompt, list(map(int, re.findall(r"t(\d+)", reply["choices"][0]["text"]))), count, seconds)


def repeated(work: Callable, seconds: float) -> list:
    """What it gave over `seconds`, after one call and as long a warm-up, which a GPU needs to reach its full clock."""
    work()
    for _ in range(2):
        results, end = [], time.perf_counter() + seconds
        while time.perf_counter() < end:
            results.append(work())
    return results


@contextlib.contextmanager
def started(command: Callable[[int], list]) -> Iterator[tuple[int, float, int]]:
    """The port, the seconds from the start of the process to its first token, and the process's id."""
    port, start = peers.free_port(), time.perf_counter()
    with peers.server(command(port), port) as process:
        ask(port, 16, 1)
        yield port, time.perf_counter() - start, process.pid


def measure(command: Callable[[int], list], seconds: float) -> tuple[list[str], list[Exchange]]:
    def crowd() -> tuple[float, list[Exchange]]:
        start = time.perf_counter()
        exchanges = list(pool.map(lambda _: ask(port, TOKENS_IN, TOKENS_OUT), range(USERS)))
        return USERS * TOKENS_OUT / (time.perf_counter() - start), exchanges

    def median_seconds(length: int, count: int) -> tuple[float, Exchange]:
        exchanges = repeated(lambda: ask(port, length, count), seconds)
        return statistics.median(each.seconds for each in exchanges), exchanges[-1]

    with started(command) as (_, first_start, _):  # This fills the caches: the disk's, the driver's and devfw's.
        pass
    with started(command) as (port, next_start, pid), ThreadPoolExecutor(USERS) as pool:
        peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e9
        whole, alone = median_seconds(TOKENS_IN, 1 + TOKENS_IN)
        decoding = TOKENS_IN / (whole - median_seconds(TOKENS_IN, 1)[0])
        prompt = 1000 * median_seconds(LONG_PROMPT, 1)[0]
        rates, crowds = zip(*repeated(crowd, seconds), strict=True)
    figures = [f"{first_start:.1f}", f"{next_start:.2f}", f"{peak:.2f}", f"{decoding:.0f}", f"{prompt:.1f}"]
    return [*figures, f"{statistics.median(rates):.0f}"], [alone, crowds[-1][0], crowds[-1][-1]]


def contenders(options: argparse.Namespace, folder: Path) -> dict[str, Callable[[int], list]]:
    def devfw(file: str) -> Callable[[int], list]:
        settings = ["--device", options.device, "--context", CONTEXT, "--slots", USERS]
        return lambda port: [*DEVFW, "serve", folder / file, "--port", port, *settings]

    def llama(port: int) -> list:
        place = (options.device, os.cpu_count(), USERS * CONTEXT)
        return peers.llama_command(options.llama_server.absolute(), folder / "model.gguf", port, *place, slots=USERS)

    files = {"dfw": "gguf.dfw", "gguf": "model.gguf", "folder": "folder.dfw"}
    found = {f"devfw, {files[source]}": devfw(files[source]) for source in options.sources}
    return found | ({"llama.cpp": llama} if options.llama_server else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="vulkan:0")
    parser.add_argument("--shape", choices=["tiny", "135M", "1.7B", "7B"], default="7B")
    parser.add_argument(
        "--sources",
        nargs="+",
        choices=["gguf", "dfw", "folder"],
        default=["gguf", "dfw"],
        help="what devfw serves: the GGUF, a .dfw converted from that, or one packed from a folder of 16-bit weights",
    )
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server, built for the device")
    parser.add_argument("--seconds", type=float, default=2, help="of warm-up, and again of timing, for each figure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.environ["DEVFW_CACHE_DIR"] = str(folder / "cache")
        apart(write_sources, options.shape, options.sources, folder)
        if "dfw" in options.sources:
            print(converted(folder / "model.gguf", folder / "gguf.dfw"), flush=True)
        if "folder" in options.sources:
            print(converted(folder / "folder", folder / "folder.dfw", "--weights", "int4"), flush=True)
        print("| Contender | First start, s | Next start, s | Host memory, GB ", end="")
        print(f"| One user, tokens/s | Prompt of {LONG_PROMPT}, ms | {USERS} users, tokens/s |\n{'|---' * 7}|")
        checked = {}
        for name, command in contenders(options, folder).items():
            figures, checked[name] = measure(command, options.seconds)
            print(f"| {' | '.join([name, *figures])} |", flush=True)
    regrets = apart(worst_regrets, options.shape, list(checked.values()))
    for (name, exchanges), worst in zip(checked.items(), regrets, strict=True):
        print(
            f"{name}: regret {worst:.3f}, {len({token for each in exchanges for token in each.tokens})} distinct tokens"
        )
    sys.exit(0 if max(regrets) <= MOST_REGRET else "some contender chose wrong tokens")


if __name__ == "__main__":
    main()
