"""The ways in which gemm.comp can tile a problem, ranked by an estimate of their time."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from devfw.kit import bucket, ceil_div
from devfw_vulkan.capabilities import Capabilities

_SPLITS = (2, 3, 4, 6, 8, 12, 16, 32, 64)
_LEAST_BUCKET = 32  # Smaller sizes take the same few tiles.
_MAX_STEPS = 2048  # Mesa ends an invocation's loops after 65,535 iterations in all.

# The tilings that won among some 40 of each kind, on ResNet, MobileNet, ViT and BERT at batch 1 to 16. Few tilings mean
# few pipelines, which load sooner and stay in the GPU's caches. Each list has some within Vulkan's guaranteed limits.
_SCALAR = (
    (16, 16, 8, 8, 4, 4),
    (16, 16, 32, 4, 4, 16),
    (16, 32, 16, 4, 8, 4),
    (32, 32, 8, 8, 8, 2),
    (32, 32, 8, 16, 8, 2),
    (32, 32, 16, 4, 8, 8),
    (32, 64, 8, 4, 16, 2),
    (32, 64, 16, 8, 16, 2),
    (32, 128, 16, 4, 16, 4),
    (64, 16, 4, 32, 4, 1),
    (64, 64, 4, 8, 16, 1),
    (64, 64, 16, 8, 8, 4),
    (64, 128, 8, 8, 16, 2),
    (128, 128, 8, 16, 16, 1),
)
_COOPERATIVE = (
    (16, 16, 32, 1, 1, 8),
    (16, 32, 8, 1, 2, 2),
    (16, 32, 16, 1, 2, 2),
    (32, 32, 16, 1, 2, 4),
    (32, 32, 32, 1, 1, 8),
    (32, 64, 8, 1, 4, 2),
    (32, 64, 8, 2, 4, 2),
    (32, 64, 16, 1, 2, 4),
    (64, 32, 8, 4, 2, 1),
    (64, 64, 4, 2, 2, 1),
    (64, 64, 16, 2, 2, 2),
    (64, 128, 8, 2, 4, 1),
    (128, 64, 8, 4, 2, 1),
    (128, 128, 8, 4, 4, 1),
)


class Costs(NamedTuple):
    """Microseconds on one compute unit, fitted by least squares to timings on an H100. Only their ratios matter."""

    product: float
    shared_read: float
    chunk: float
    windowed_chunk: float
    gathered_chunk: float
    quad: float
    sliced_quad: float
    split_quad: float
    # The rest are latencies, which the workgroups that share a unit wait out together.
    start: float
    step: float
    write: float
    split: float
    split_read: float
    code: float


_SCALAR_COSTS = Costs(4.7e-6, 4e-6, 7.1e-5, 4.2e-5, 4.5e-4, 7.7e-4, 3e-4, 7.3e-4, 0.14, 0.26, 0.13, 1.6, 0.012, 0.076)
_COOPERATIVE_COSTS = Costs(
    1.2e-8, 9.1e-6, 7.2e-5, 1.2e-4, 1.6e-3, 1e-4, 2.6e-4, 4.3e-5, 0.29, 0.36, 0.23, 2, 0.12, 0.12
)


class Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    cooperative: bool
    windowed: bool
    gathered: bool  # A is read an element at a time.

    @property
    def chunk(self) -> int:
        return 8 if self.cooperative else 4

    def bucketed(self) -> Problem:
        rows, columns, depth = (bucket(size, _LEAST_BUCKET) for size in (self.rows, self.columns, self.depth))
        return self._replace(batch=bucket(self.batch), rows=rows, columns=columns, depth=depth)


class Tiling(NamedTuple):
    """See the constants of the same names in shaders/gemm.comp."""

    tile_m: int
    tile_n: int
    step_chunks: int
    workers_m: int
    workers_n: int
    slices: int
    splits: int = 1

    def threads(self, problem: Problem, device: Capabilities) -> int:
        return self.workers_m * self.workers_n * self.slices * (device.subgroup_size if problem.cooperative else 1)

    def tiles(self, problem: Problem) -> int:
        return problem.batch * ceil_div(problem.rows, self.tile_m) * ceil_div(problem.columns, self.tile_n)

    def steps(self, problem: Problem) -> int:
        """Of each workgroup."""
        return ceil_div(ceil_div(problem.depth, self.step_chunks * problem.chunk), self.splits)

    def with_splits(self, most: int, problem: Problem) -> Tiling:
        """As many as give every workgroup some work."""
        whole = self._replace(splits=1).steps(problem)
        return self._replace(splits=int(ceil_div(whole, ceil_div(whole, most))))

    def shared_memory(self, problem: Problem, device: Capabilities) -> tuple[int, int]:
        """The chunks that it takes, and the passes in which the sums then leave."""
        operands = (self.tile_m + self.tile_n) * (self.step_chunks + 1)
        sums = self.slices * self.tile_m * (self.tile_n // 4 + 1)
        most = self.tile_m // self.workers_m // (device.matrix[0] if problem.cooperative and device.matrix else 1)
        room = max(operands, min(device.shared_bytes, 36 << 10) // 16)
        passes = next((count for count in range(1, most) if most % count == 0 and sums // count <= room), most)
        return max(operands, sums // passes), passes


@functools.cache
def _possible(cooperative: bool, device: Capabilities) -> list[Tiling]:
    if device.software:
        # Compile time is most of the cost there. With one worker across, B's addresses are the same in every lane.
        m, n, k = device.matrix if cooperative and device.matrix else (1, 32, 8)
        return [Tiling(32, 32, k // 8, 32 // m, 32 // n, 1)]
    problem = Problem(1, 1, 1, 1, cooperative, False, False)
    return [
        tiling
        for tiling in itertools.starmap(Tiling, _COOPERATIVE if cooperative else _SCALAR)
        if tiling.threads(problem, device) <= device.threads
        and 16 * tiling.shared_memory(problem, device)[0] <= device.shared_bytes
    ]


def estimate(problem: Problem, tiling: Tiling, device: Capabilities) -> float:
    cost = _COOPERATIVE_COSTS if problem.cooperative else _SCALAR_COSTS
    tile_m, tile_n, chunks, workers_m, workers_n, slices, splits = tiling
    threads, steps, split = tiling.threads(problem, device), tiling.steps(problem), splits > 1
    quads, loads = tile_m * tile_n // 4, (tile_m + tile_n) * chunks / threads

    per_product = cost.product + cost.shared_read * (workers_m / tile_m + workers_n / tile_n)
    per_a_chunk = cost.chunk + cost.windowed_chunk * problem.windowed + cost.gathered_chunk * problem.gathered
    step = chunks * (4 * quads * problem.chunk * per_product + tile_m * per_a_chunk + tile_n * cost.chunk)
    busy = steps * step + quads * (cost.quad + cost.sliced_quad * slices + cost.split_quad * split)
    writes = ceil_div(quads, threads)
    waiting = (
        cost.start + steps * cost.step + writes * cost.write + split * (cost.split + cost.split_read * splits * writes)
    )

    registers = 40 + 4 * loads + 5.6 * quads * slices / threads
    resident = min(max(int(65536 / (registers * threads)), 1), 8)
    per_unit = ceil_div(tiling.tiles(problem) * splits, device.units)
    dispatch = 3 + cost.code * loads * (1 + 3 * problem.gathered)
    return dispatch + ceil_div(per_unit, resident) * waiting + per_unit * busy


@functools.lru_cache(maxsize=1024)
def ranked(problem: Problem, device: Capabilities) -> dict[Tiling, float]:
    """Each tiling with its estimate, best first."""
    options = {}
    for tiling in _possible(problem.cooperative, device):
        whole, tiles = tiling.steps(problem), tiling.tiles(problem)
        least = ceil_div(whole, _MAX_STEPS) if device.splits or device.software else 1
        more = [count for count in _SPLITS if least < count <= 3 * device.units / tiles] if device.splits else []
        for count in (least, *more):
            split = tiling.with_splits(count, problem)
            options[split] = estimate(problem, split, device)
    return dict(sorted(options.items(), key=lambda option: option[1]))
