"""Batch inference on Ray Data, with one actor for each device.

    pip install "ray[data]"
    python examples/ray_batch.py [--devices vulkan:0 vulkan:1] [--rows 1000]

It starts a cluster on this machine, and has examples/sort.pte sort rows of random digits.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np
import ray
from ray.util.queue import Queue

import devfw


class Predictor:
    """Ray makes one of these in each actor. A Model cannot travel, so each compiles the Program for its own device."""

    def __init__(self, program: devfw.Program, free_targets: Queue) -> None:
        self.model = devfw.compile(program, device=free_targets.get(timeout=60))

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        results = np.concatenate([self.model(digits[None]) for digits in batch["digits"]])  # It takes batches of 1.
        return {**batch, "sorted": results, "device": np.full(len(results), str(self.model.device))}


def best_targets() -> list[devfw.Target]:
    """Every GPU, or else the CPU."""
    targets = [devfw.Target.from_device(device) for device in devfw.devices()]
    gpus = [target for target in targets if target.attrs.get("device_type") in ("discrete", "integrated", "virtual")]
    return gpus or [devfw.Target.auto_detect()]


def main() -> None:
    parser = argparse.ArgumentParser(description="Batch inference on Ray Data.")
    parser.add_argument("--devices", nargs="+", default=[], help="by default every GPU, or else the CPU")
    parser.add_argument("--rows", type=int, default=1000)
    arguments = parser.parse_args()
    targets = [devfw.Target.from_device(device) for device in arguments.devices] or best_targets()
    program = devfw.Program.read(Path(__file__).with_name("sort.pte"))

    ray.init(address="local", num_cpus=len(targets) + 1, include_dashboard=False)
    ray.data.DataContext.get_current().wait_for_min_actors_s = 300  # Else the first actor up may do a small job alone.
    free_targets = Queue()
    free_targets.put_nowait_batch(targets)
    digits = np.random.default_rng(0).integers(0, 10, (arguments.rows, 10))
    dataset = ray.data.from_items([{"digits": row} for row in digits], override_num_blocks=8 * len(targets))
    rows = dataset.map_batches(
        Predictor,
        fn_constructor_args=(program, free_targets),
        compute=ray.data.ActorPoolStrategy(size=len(targets)),
        batch_size=32,
    ).take_all()

    right = sum(np.array_equal(row["sorted"], np.sort(row["digits"])) for row in rows)
    print(f"{right} of {len(rows)} rows sorted correctly")
    for device, count in sorted(Counter(row["device"] for row in rows).items()):
        print(f"{device}: {count} rows")


if __name__ == "__main__":
    main()
