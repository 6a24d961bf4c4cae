"""Time a .pte lowered to XNNPACK beside the module that it came from, both through devfw.

    python benchmarks/pte.py export FOLDER                      # needs ExecuTorch
    python benchmarks/pte.py time FOLDER --device vulkan:0      # needs only torch and transformers

The weights repeat with a short period and follow from a seed. So the files compress to little, and another machine can
rebuild the same module. No kernel's speed depends on the values, and no two tensors are equal.
"""

import argparse
import json
import lzma
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from models import MODELS, FirstOutput

import devfw

PERIOD = 251
ARCHITECTURES = {
    "resnet50": lambda: FirstOutput(
        transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    ),
    "minilm": MODELS["minilm"],
}

# Linux only. A child inherits its parent's ru_maxrss, but not its VmHWM.
LOAD = """
import json, re, sys, time
import devfw
start = time.perf_counter()
model = devfw.load(sys.argv[1], device=sys.argv[2], strict=True)
seconds = time.perf_counter() - start
print(json.dumps([seconds, int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024]))
"""


def build(name):
    module = ARCHITECTURES[name]().eval().requires_grad_(False)
    for seed, (key, parameter) in enumerate(module.named_parameters()):
        random = np.random.default_rng(seed)
        if parameter.ndim == 1 and key.endswith("weight"):
            # One gain for all channels keeps a convolution periodic once batch norm is folded into it.
            parameter.fill_(random.uniform(0.6, 1))
            continue
        period = random.standard_normal(PERIOD, np.float32)
        spread = parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
        parameter.copy_(torch.from_numpy(np.resize((period - period.mean()) * spread, parameter.shape)))
    random = np.random.default_rng(0)
    if name == "minilm":
        return module, (random.integers(1000, 30000, (1, 128)), (np.arange(128) < 100).astype(np.int64).reshape(1, 128))
    return module, (random.standard_normal((1, 3, 224, 224), np.float32),)


def export(name, folder):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    module, inputs = build(name)
    exported = torch.export.export(module, tuple(map(torch.from_numpy, inputs)))
    lowered = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()]).to_executorch()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.pte.xz").write_bytes(lzma.compress(lowered.buffer, preset=1))


def median_times(models, inputs, seconds):
    """The models take turns, so that a change of clock speed touches them alike."""
    samples = [[] for _ in models]
    for _ in range(5):
        for model, times in zip(models, samples, strict=True):
            model(*inputs)
            deadline = time.perf_counter() + seconds / 5
            while (start := time.perf_counter()) < deadline:
                model(*inputs)
                times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]


def compare(name, path, options):
    module, inputs = build(name)
    tensors = tuple(map(torch.from_numpy, inputs))
    expected, program = module(*tensors).numpy(), devfw.export(module, tensors)
    for precision in options.precisions:
        placement = {"device": options.device, "precision": precision, "strict": True}
        with devfw.load(path, **placement) as lifted, devfw.compile(program, **placement) as compiled:
            errors = [np.linalg.norm(m(*inputs) - expected) / np.linalg.norm(expected) for m in (lifted, compiled)]
            from_file, from_module = median_times([lifted, compiled], inputs, options.seconds)
        print(
            f"{name} {precision}: .pte {from_file * 1e3:.3f} ms, module {from_module * 1e3:.3f} ms, "
            f"ratio {from_file / from_module:.2f}; relative error against eager {errors[0]:.1e} and {errors[1]:.1e}",
            flush=True,
        )
        if not max(errors) <= (1e-2 if precision == "fp16" else 1e-4):
            sys.exit(f"{name} gave a wrong answer")


def measure_load(name, path, device):
    """The second of two fresh processes, so that caches are warm."""
    for _ in range(2):
        printed = subprocess.run([sys.executable, "-c", LOAD, path, device], check=True, stdout=subprocess.PIPE).stdout
    seconds, peak = json.loads(printed)
    print(f"{name}: {path.stat().st_size / 1e6:.0f} MB file, load {seconds:.2f} s, peak memory {peak / 1e6:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["export", "time"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precisions", nargs="+", default=["native"])
    parser.add_argument("--seconds", type=float, default=2, help="of timing for each model")
    options = parser.parse_args()
    for name in options.models:
        if options.action == "export":
            export(name, options.folder)
            continue
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, f"{name}.pte")
            path.write_bytes(lzma.decompress((options.folder / f"{name}.pte.xz").read_bytes()))
            compare(name, path, options)
            if sys.platform == "linux":
                measure_load(name, path, options.device)


if __name__ == "__main__":
    main()
