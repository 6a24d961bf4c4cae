"""Time the `cuda` backend beside torch's own CUDA graph of the same module.

    python benchmarks/gpu_cuda.py [--models NAME ...] [--batches N ...]

Every call goes from a host array to a host array, and every output is checked. The two take turns, and each figure is
the median of three medians.
"""

import argparse
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import gpu_contenders as contenders
import gpu_report
import models

import devfw
from devfw.support.timing import median_seconds


def compare(subject: contenders.Subject, precision: str) -> bool:
    """Print a row of the table, and say whether both outputs are right."""
    with devfw.load(subject.path(".dfw"), device="cuda:0", precision=precision, strict=True) as model:
        runs = partial(model, *subject.arrays), contenders.cuda_graph(subject, precision)
        rounds = [[median_seconds(run, warm_up=0.2, calls=60) for run in runs] for _ in range(3)]
        errors = [subject.error(run()) for run in runs]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    cells = f"{ours * 1e3:.3f} | {theirs * 1e3:.3f} | {ours / theirs:.2f} | {errors[0]:.0e} | {errors[1]:.0e}"
    print(f"| {subject.name} | {subject.batch} | {precision} | {cells} |", flush=True)
    rows = zip(("devfw", "graph"), errors, strict=True)
    return all(gpu_report.is_right({"contender": name, "precision": precision, "error": error}) for name, error in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", default=("resnet50", "minilm"), choices=models.MODELS)
    parser.add_argument("--batches", nargs="+", type=int, default=(1,))
    options = parser.parse_args()
    print(devfw.Target.from_device("cuda:0"))
    print("| Model | Batch | Precision | devfw, ms | CUDA graph, ms | Ratio | devfw's error | torch's error |")
    print("|---" * 8 + "|")
    right = []
    with tempfile.TemporaryDirectory() as folder:
        for batch in options.batches:
            for name in options.models:
                subject = contenders.Subject(name, batch, Path(folder))
                subject.write_arrays()
                subject.write_dfw()
                right += [compare(subject, precision) for precision in ("fp32", "fp16")]
    sys.exit(not all(right))


if __name__ == "__main__":
    main()
