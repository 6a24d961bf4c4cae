"""Requests of varied size beside eager PyTorch: text, pictures and audio. Every output is checked.

python -m benchmarks.dynamic_shapes --device vulkan:0 [--precision fp16] [minilm resnet wav2vec2]

Each model is compiled from one example, and gets two passes of freshly drawn shapes, from host tensor to host tensor.
Eager runs on CUDA unless the device is cpu. `--soak N` goes on over N more shapes and reads memory, which needs Linux.
"""

import argparse
import copy
import random
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import devfw
from benchmarks.models import FirstOutput, build
from benchmarks.soak import device_mb, host_mb

_BOUNDS = {"native": 1e-4, "fp16": 1e-2}
_WARM_UP_SECONDS = 2.0  # A GPU takes that long to reach its clock.
_READINGS = 20
AUTO = torch.export.Dim.AUTO

Inputs = tuple[torch.Tensor, ...]


class Subject(NamedTuple):
    make: Callable[[], torch.nn.Module]
    draw: Callable[[random.Random], Inputs]
    axes: tuple[dict[int, Any], ...]


def _text(draw: random.Random) -> Inputs:
    batch, length = draw.randint(1, 8), draw.randint(8, 128)
    mask = (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()
    return torch.randint(1000, 30000, (batch, length)) * mask, mask


def _picture(draw: random.Random) -> Inputs:
    return (torch.randn(1, 3, draw.randint(96, 384), draw.randint(96, 384)),)


def _sound(draw: random.Random) -> Inputs:
    return (torch.randn(1, draw.randint(16_000, 96_000)),)


def _wav2vec2() -> torch.nn.Module:
    torch.manual_seed(0)
    return FirstOutput(transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config())).requires_grad_(False).eval()


SUBJECTS = {
    "minilm": Subject(lambda: build("minilm")[0], _text, ({0: AUTO, 1: AUTO},) * 2),
    "resnet": Subject(lambda: build("resnet50")[0], _picture, ({2: AUTO, 3: AUTO},)),
    "mobilenet": Subject(lambda: build("mobilenet_v2")[0], _picture, ({2: AUTO, 3: AUTO},)),
    "wav2vec2": Subject(_wav2vec2, _sound, ({1: AUTO},)),
}


def _eager(module: torch.nn.Module, device: str, dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    moved = copy.deepcopy(module).to(device, dtype)

    def run(*inputs: torch.Tensor) -> torch.Tensor:
        return moved(*(x.to(device, dtype) if x.is_floating_point() else x.to(device) for x in inputs)).cpu()

    return run


def _timed(
    run: Callable[..., torch.Tensor], requests: list[Inputs], example: Inputs
) -> tuple[list[torch.Tensor], np.ndarray]:
    deadline = time.perf_counter() + _WARM_UP_SECONDS
    while time.perf_counter() < deadline:
        run(*example)
    outputs, seconds = [], []
    for inputs in requests:
        start = time.perf_counter()
        outputs.append(run(*inputs))
        seconds.append(time.perf_counter() - start)
    return outputs, np.array(seconds)


def _error(outputs: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    return float(np.max([float((a.float() - b).norm() / b.norm()) for a, b in zip(outputs, expected, strict=True)]))


def _soak(model: devfw.Model, subject: Subject, draw: random.Random, count: int) -> None:
    readings = []
    for _ in range(_READINGS):
        for _ in range(count // _READINGS):
            model(*subject.draw(draw))
        readings.append((host_mb(), device_mb(str(model.device))))
    for place, values in zip(("host", "device"), zip(*readings, strict=True), strict=True):
        if None not in values:
            peaks = ", ".join(f"{quarter.max():.0f}" for quarter in np.array_split(values, 4))
            print(f"  {place} memory over {count} more shapes, the peak of each quarter: {peaks} MB")


def measure(name: str, options: argparse.Namespace) -> bool:
    subject, draw = SUBJECTS[name], random.Random(options.seed)
    module, example = subject.make(), subject.draw(draw)
    # A module that takes *args has one entry for them all.
    axes = (subject.axes,) if isinstance(module, FirstOutput) else subject.axes
    placement = {"device": options.device, "precision": options.precision, "strict": True}
    model = devfw.compile(module, example, dynamic_shapes=axes, **placement)
    where = "cuda" if model.device.type != "cpu" and torch.cuda.is_available() else "cpu"
    exact = _eager(module, where, torch.float32)
    peer = _eager(module, where, torch.float16) if (where, options.precision) == ("cuda", "fp16") else exact
    print(f"{name} on {model.target}, precision {options.precision}; eager on {where}")
    worst = 0.0
    for title in ("first", "second"):
        requests = [subject.draw(draw) for _ in range(options.shapes)]
        results = {"devfw": _timed(model, requests, example), "eager": _timed(peer, requests, example)}
        expected = results["eager"][0] if peer is exact else [exact(*inputs) for inputs in requests]
        errors = {contender: _error(outputs, expected) for contender, (outputs, _) in results.items()}
        worst = float(np.max([worst, errors["devfw"]]))
        for contender, (_, seconds) in results.items():
            error = errors[contender]
            median, high, most = np.percentile(seconds, (50, 95, 100)) * 1000
            print(
                f"  {title} {options.shapes}, {contender}: {seconds.sum():.2f} s in all; ms a request: mean "
                f"{seconds.mean() * 1000:.2f}, median {median:.2f}, 95% {high:.2f}, most {most:.0f}; error {error:.1e}"
            )
    if options.soak:
        _soak(model, subject, draw, options.soak)
    explanation = model.explain().splitlines()
    print(
        "\n".join(f"  {line}" for line in explanation[[line.endswith("made:") for line in explanation].index(True) :])
    )
    model.close()
    return worst <= _BOUNDS[options.precision]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(SUBJECTS), help=", ".join(SUBJECTS))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="native", choices=_BOUNDS)
    parser.add_argument("--shapes", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--soak", type=int, default=0)
    options = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans for each shape, which would make eager ten times slower.
    with torch.no_grad():
        return not all([measure(name, options) for name in options.models])  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
