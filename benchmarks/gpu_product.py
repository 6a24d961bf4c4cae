"""The speed of one large product of halves with float32 sums, on the GPU's own clock, beside cuBLAS.

    python benchmarks/gpu_product.py [--size 4096] [--device vulkan:0] [--no-peer]

The operands are random, and the result is in halves. Some of its rows are checked.
"""

import argparse
import statistics
import sys
import time

import numpy as np

import devfw
import devfw_vulkan
from devfw.ir import Graph, ops
from devfw.ir.dtypes import FLOAT16, Array
from devfw.runtime.compare import relative_error


def ours(a: Array, b: Array, device: str) -> tuple[float, Array]:
    x = ops.placeholder(a.shape, FLOAT16)
    graph = Graph([x], [ops.cast(ops.matmul(x, ops.constant(b)), FLOAT16)])
    options = devfw_vulkan.options_model()(tuned=False)
    plan = devfw_vulkan.init(graph, devfw.Target.from_device(device), options, devfw.Store())
    return sum(kernel.seconds for kernel in devfw_vulkan.profile(plan, [a])), plan.execute([a])[0]


def cublas(a: Array, b: Array, _device: str) -> tuple[float, Array]:
    import torch

    left, right = torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times, deadline = [], time.perf_counter() + 3
    while len(times) < 2 or time.perf_counter() < deadline:
        start.record()
        for _ in range(10):
            product = left @ right
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e-4)
    return statistics.median(times[len(times) // 2 :]), product.cpu().numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--device", default="vulkan:0")
    parser.add_argument("--no-peer", action="store_true")
    options = parser.parse_args()
    a, b = np.random.default_rng(0).standard_normal((2, options.size, options.size), np.float32).astype(FLOAT16)
    expected, errors = a[::61].astype(np.float32) @ b.astype(np.float32), []
    for name, run in {"devfw": ours, **({} if options.no_peer else {"cuBLAS": cublas})}.items():
        seconds, product = run(a, b, options.device)
        errors.append(relative_error(product[::61], expected))
        print(f"{name}: {2 * options.size**3 / seconds / 1e12:.4g} TFLOP/s, relative error {errors[-1]:.0e}")
    sys.exit(max(errors) > 1e-3)


if __name__ == "__main__":
    main()
