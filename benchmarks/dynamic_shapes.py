"""MiniLM-L6, compiled once from an example of batch 1, over many shapes: first-call times, errors and memory.

python -m benchmarks.dynamic_shapes --device vulkan:0

It needs Linux. Memory is read as soak.py reads it, and the host's includes eager PyTorch's, which checks each answer.
"""

import argparse
import itertools
import random
import sys
import time

import numpy as np
import torch

import devfw
from benchmarks.models import build
from benchmarks.soak import device_mb, host_mb

_SHAPES_A_READING = 10  # Of memory. Asking the driver takes longer than a shape does.
_BOUNDS = {"native": 1e-4, "fp16": 1e-2}


def _inputs(batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    mask = (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()
    return torch.randint(1000, 30000, (batch, length)) * mask, mask


def _timed(model: devfw.Model, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, float]:
    start = time.perf_counter()
    return model(*inputs), time.perf_counter() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="native", choices=_BOUNDS)
    parser.add_argument("--shapes", type=int, default=200)
    parser.add_argument("--max-batch", type=int, default=8)
    parser.add_argument("--max-length", type=int, default=256)
    options = parser.parse_args()

    module, example = build("minilm")
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
    placement = {"device": options.device, "precision": options.precision, "strict": True}
    model = devfw.compile(module, example, dynamic_shapes=((axes, axes),), **placement)
    every_shape = list(itertools.product(range(1, options.max_batch + 1), range(1, options.max_length + 1)))
    first_calls, second_calls, errors, memory = [], [], [], []
    for count, shape in enumerate(random.Random(0).sample(every_shape, options.shapes)):
        inputs = _inputs(*shape)
        actual, seconds = _timed(model, inputs)
        first_calls.append(seconds)
        second_calls.append(_timed(model, inputs)[1])
        expected = module(*inputs)
        errors.append(float((actual - expected).norm() / expected.norm()))
        if count % _SHAPES_A_READING == 0:
            memory.append((host_mb(), device_mb(str(model.device))))

    print(f"{options.shapes} shapes on {model.target}, precision {options.precision}")
    for name, seconds in (("first call", first_calls), ("second call", second_calls)):
        median, high, most = np.percentile(seconds, (50, 95, 100)) * 1000
        print(f"{name}: median {median:.1f} ms, 95th percentile {high:.1f} ms, slowest {most:.1f} ms")
    for place, readings in zip(("host", "device"), zip(*memory, strict=True), strict=True):
        if None not in readings:
            peaks = ", ".join(f"{quarter.max():.0f}" for quarter in np.array_split(readings, min(4, len(readings))))
            print(f"{place} memory, the peak of each quarter of the run: {peaks} MB")
    print(f"largest relative L2 error against eager PyTorch: {np.max(errors):.1e}")
    return not np.max(errors) <= _BOUNDS[options.precision]


if __name__ == "__main__":
    sys.exit(main())
