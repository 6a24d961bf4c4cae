"""Time every family of ops beside torch on the same hardware, at one size and at ten times that.

    python benchmarks/sweep.py cpu [--threads N]      beside torch's CPU kernels
    python benchmarks/sweep.py vulkan                 beside CUDA, with all tensors on the GPU
    python benchmarks/sweep.py cpu -k "top*" "sort*"  some of the cases

Each time is the best of several calls in float32, from Python until the result is there. Every output is checked. The
exit status tells whether all are right.
"""

import argparse
import contextlib
import fnmatch
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from sweep_cases import CASES
from torch.utils import _pytree as pytree

import devfw

TOLERANCE = 1e-3  # Relative L2 error of floats. torch's own long sums in float32 are no better.
TURNS = 3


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


def agree(got: np.ndarray, wanted: np.ndarray) -> bool:
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype) or wanted.dtype.kind != "f":
        return got.dtype == wanted.dtype and np.array_equal(got, wanted)
    return bool(np.linalg.norm(got - wanted) <= TOLERANCE * np.linalg.norm(wanted))


@contextlib.contextmanager
def prepared(name: str, factor: int, device: str, peer: str, options: dict[str, object]) -> Iterator[Pair]:
    torch.manual_seed(0)
    function, *args = CASES[name](factor)
    module, args = Call(function).eval(), tuple(args)
    with devfw.compile(module, args, device=device, precision="fp32", strict=True, options=options) as model:
        given = [arg.numpy() for arg in args]
        if device != "cpu":
            with devfw.compile(Call(lambda *tensors: [x.clone() for x in tensors]), args, device=device) as upload:
                given = upload.on_device(*given)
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


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device")
    parser.add_argument("-k", nargs="+", default=["*"], metavar="PATTERN", help="the cases to run")
    parser.add_argument("--peer", help="torch's device: by default cpu beside cpu, and else cuda")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="for both, on the CPU")
    parser.add_argument("--factors", nargs="+", type=int, default=[1, 10], help="the sizes, as multiples of the least")
    parser.add_argument("--seconds", type=float, default=0.15, help="timed for each contender at each size")
    return parser.parse_args()


def main(chosen: argparse.Namespace) -> bool:
    on_cpu = chosen.device == "cpu"
    peer, options = chosen.peer or ("cpu" if on_cpu else "cuda"), {"threads": chosen.threads} if on_cpu else {}
    torch.set_num_threads(chosen.threads)
    torch.backends.cudnn.allow_tf32 = False
    # One thread's own time does not count what else a busy machine does.
    clock = time.process_time if on_cpu and chosen.threads == 1 else time.perf_counter
    columns = [f"{who} at {factor}x" for factor in chosen.factors for who in ("devfw, ms,", "torch, ms,", "Ratio")]
    print(devfw.Target.from_device(chosen.device), f"beside torch {torch.__version__} on {peer}")
    print(f"| Case | {' | '.join(columns)} | devfw's growth | torch's |\n" + "|---" * (len(columns) + 3) + "|")
    ratios, wrong, warm_up = [], [], 0 if on_cpu else 2  # A GPU takes seconds to reach its full clock.
    for name in (name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in chosen.k)):
        cells, times = [], []
        for factor in chosen.factors:
            with prepared(name, factor, chosen.device, peer, options) as pair:
                wrong += [] if pair.is_right() else [f"{name} at {factor}x"]
                if warm_up and not ratios:
                    best_seconds([pair.ours], warm_up, clock)
                ours, theirs = best_seconds((pair.ours, pair.theirs), chosen.seconds, clock)
            times.append((ours, theirs))
            ratios.append(ours / theirs)
            cells += [f"{ours * 1e3:.3f}", f"{theirs * 1e3:.3f}", f"{ratios[-1]:.1f}"]
        cells += [f"{last / first:.1f}" for first, last in zip(times[0], times[-1], strict=True)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    beyond = [sum(ratio > bound for ratio in ratios) for bound in (3, 10)]
    print(f"Of {len(ratios)} ratios, {beyond[0]} are above 3 and {beyond[1]} above 10.", end=" ")
    print(f"Their geometric mean is {statistics.geometric_mean(ratios):.2f}. Wrong: {'; '.join(wrong) or 'none'}.")
    return not wrong


if __name__ == "__main__":
    with torch.no_grad():
        sys.exit(not main(arguments()))
