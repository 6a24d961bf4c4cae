"""Time every family of ops beside torch on the same hardware, at one size and at ten times that.

    python benchmarks/sweep.py cpu [--threads N]      beside torch's CPU kernels
    python benchmarks/sweep.py vulkan [--workers N]   beside CUDA, with all tensors on the GPU
    python benchmarks/sweep.py cpu -k "top*" "sort*"  some of the cases

Each time is the best of several calls in float32, from Python until the result is there. Every output is checked. The
exit status tells whether all are right.
"""

import argparse
import contextlib
import fnmatch
import itertools
import math
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from sweep_cases import CASES
from torch.utils import _pytree as pytree

import devfw

TOLERANCE = 1e-3  # Relative L2 error of floats. torch's own long sums in float32 are no better.
TURNS = 3
WARM_UP_SECONDS = 2  # A GPU takes that long to reach its full clock.
Case = tuple[str, int]  # A name and a factor.


class Call(torch.nn.Module):
    """Any function as a module, with a flat list of results."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: torch.Tensor) -> list[torch.Tensor]:
        return pytree.tree_leaves(self.function(*args))


class Pair(NamedTuple):
    model: devfw.Model
    ours: Callable[[], list]
    theirs: Callable[[], list]

    def is_right(self) -> bool:
        return all(
            agree(got.numpy(), wanted.cpu().numpy()) for got, wanted in zip(self.ours(), self.theirs(), strict=True)
        )


class Timing(NamedTuple):
    ours: float
    theirs: float
    is_right: bool


def agree(got: np.ndarray, wanted: np.ndarray) -> bool:
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype) or wanted.dtype.kind != "f":
        return got.dtype == wanted.dtype and np.array_equal(got, wanted)
    return bool(np.linalg.norm(got - wanted) <= TOLERANCE * np.linalg.norm(wanted))


def reversed_elements(x: torch.Tensor) -> torch.Tensor:
    return x.flatten().flip(0).view(x.shape)


def uploaded(args: Sequence[torch.Tensor], device: str) -> list[devfw.DeviceTensor]:
    """A model that only hands its inputs on leaves them on the host, so this one turns them around."""
    backwards = tuple(map(reversed_elements, args))
    with devfw.compile(Call(lambda *given: [*map(reversed_elements, given)]), backwards, device=device) as upload:
        return upload.on_device(*backwards)


@contextlib.contextmanager
def prepared(name: str, factor: int, device: str, peer: str, options: dict[str, object]) -> Iterator[Pair]:
    torch.manual_seed(0)
    function, *args = CASES[name](factor)
    module, args = Call(function).eval(), tuple(args)
    with devfw.compile(module, args, device=device, precision="fp32", strict=True, options=options) as model:
        given = [arg.numpy() for arg in args] if device == "cpu" else uploaded(args, device)
        module, moved = module.to(peer), [arg.to(peer) for arg in args]

        def theirs() -> list[torch.Tensor]:
            results = module(*moved)
            if peer == "cuda":
                torch.cuda.synchronize()
            return results

        yield Pair(model, lambda: model.on_device(*given), theirs)


def best_seconds(runs: Sequence[Callable[[], object]], seconds: float, clock: Callable[[], float]) -> list[float]:
    """The contenders take turns, so that they meet the same noise."""
    best = [math.inf] * len(runs)
    for _, (index, run) in itertools.product(range(TURNS), enumerate(runs)):
        end = time.perf_counter() + seconds / TURNS
        while True:
            start = clock()
            run()
            best[index] = min(best[index], clock() - start)
            if time.perf_counter() > end:
                break
    return best


def timed(chosen: argparse.Namespace, cases: Sequence[Case], turn: Callable[[Pair], Any]) -> dict[Case, Timing]:
    """Prepare all of `cases`, and then time them within the context that `turn` gives."""
    on_cpu = chosen.device == "cpu"
    options = {"threads": chosen.threads} if on_cpu else {}
    torch.set_num_threads(chosen.threads)
    torch.backends.cudnn.allow_tf32 = False
    # One thread's own time does not count what else a busy machine does.
    clock = time.process_time if on_cpu and chosen.threads == 1 else time.perf_counter
    with torch.no_grad(), contextlib.ExitStack() as stack:
        pairs = {case: stack.enter_context(prepared(*case, chosen.device, chosen.peer, options)) for case in cases}
        right = {case: pair.is_right() for case, pair in pairs.items()}
        with turn(pairs[cases[0]]):
            return {
                case: Timing(*best_seconds((pair.ours, pair.theirs), chosen.seconds, clock), right[case])
                for case, pair in pairs.items()
            }


@contextlib.contextmanager
def gpu_alone(everyone: Any, lock: Any, pair: Pair) -> Iterator[None]:
    """No other worker prepares, times or tears down meanwhile."""
    if everyone.wait() == 0:
        best_seconds([pair.ours], WARM_UP_SECONDS, time.perf_counter)
    everyone.wait()
    with lock:
        yield
    everyone.wait()


def side_by_side(chosen: argparse.Namespace, cases: Sequence[Case]) -> dict[Case, Timing]:
    """Compiling takes longer than timing, and a GPU that waits for it slows its clock. So all are compiled first."""
    spawn, count, timings = multiprocessing.get_context("spawn"), min(chosen.workers, len(cases)), {}
    with spawn.Manager() as shared, ProcessPoolExecutor(count, spawn) as pool:
        turn = partial(gpu_alone, everyone := shared.Barrier(count), shared.Lock())
        try:
            for done in as_completed(pool.submit(timed, chosen, cases[at::count], turn) for at in range(count)):
                timings |= done.result()
        finally:
            everyone.abort()  # Or the others would wait for one that has failed.
    return timings


def report(timings: dict[Case, Timing], names: Sequence[str], factors: Sequence[int]) -> None:
    columns = [f"{who} at {factor}x" for factor in factors for who in ("devfw, ms,", "torch, ms,", "Ratio")]
    print(f"| Case | {' | '.join(columns)} | devfw's growth | torch's |\n" + "|---" * (len(columns) + 3) + "|")
    for name in names:
        sizes = [timings[name, factor] for factor in factors]
        cells = [f"{ours * 1e3:.3f} | {theirs * 1e3:.3f} | {ours / theirs:.1f}" for ours, theirs, _ in sizes]
        cells += [f"{sizes[-1].ours / sizes[0].ours:.1f}", f"{sizes[-1].theirs / sizes[0].theirs:.1f}"]
        print(f"| {name} | {' | '.join(cells)} |")
    ratios = [timing.ours / timing.theirs for timing in timings.values()]
    beyond = [sum(ratio > bound for ratio in ratios) for bound in (3, 10)]
    wrong = [f"{name} at {factor}x" for (name, factor), timing in timings.items() if not timing.is_right]
    print(f"Of {len(ratios)} ratios, {beyond[0]} are above 3 and {beyond[1]} above 10.", end=" ")
    print(f"Their geometric mean is {statistics.geometric_mean(ratios):.2f}. Wrong: {'; '.join(wrong) or 'none'}.")


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device")
    parser.add_argument("-k", nargs="+", default=["*"], metavar="PATTERN", help="the cases to run")
    parser.add_argument("--peer", help="torch's device: by default cpu beside cpu, and else cuda")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for both, on the CPU")
    parser.add_argument("--workers", type=int, default=4, help="processes that compile the cases for a GPU")
    parser.add_argument("--factors", nargs="+", type=int, default=[1, 10], help="the sizes, as multiples of the least")
    parser.add_argument("--seconds", type=float, default=0.15, help="timed for each contender at each size")
    chosen = parser.parse_args()
    chosen.peer = chosen.peer or ("cpu" if chosen.device == "cpu" else "cuda")
    return chosen


def main(chosen: argparse.Namespace) -> bool:
    print(devfw.Target.from_device(chosen.device), f"beside torch {torch.__version__} on {chosen.peer}", flush=True)
    names = [name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in chosen.k)]
    cases = list(itertools.product(names, chosen.factors))
    if chosen.device == "cpu":
        timings = {case: timed(chosen, [case], contextlib.nullcontext)[case] for case in cases}
    else:
        timings = side_by_side(chosen, cases)
    report(timings, names, chosen.factors)
    return all(timing.is_right for timing in timings.values())


if __name__ == "__main__":
    sys.exit(not main(arguments()))
