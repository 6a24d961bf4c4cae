"""The ways in which gemm.comp can tile a problem, ranked by an estimate of their time."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.launch import ceil_div

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)
_MAX_STEPS = 2048  # Mesa ends an invocation's loops after 65,535 iterations in all.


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


class Tiling(NamedTuple):
    """See the constants of the same names in shaders/gemm.comp."""

    tile_m: int
    tile_n: int
    step_chunks: int
    workers_m: int
    workers_n: int
    slices: int
    prefetch: int
    splits: int = 1

    def threads(self, problem: Problem, device: Capabilities) -> int:
        return self.workers_m * self.workers_n * self.slices * (device.subgroup_size if problem.cooperative else 1)

    def tiles(self, problem: Problem) -> int:
        return problem.batch * ceil_div(problem.rows, self.tile_m) * ceil_div(problem.columns, self.tile_n)

    def steps(self, problem: Problem) -> int:
        """Of each workgroup."""
        return ceil_div(ceil_div(problem.depth, self.step_chunks * problem.chunk), self.splits)

    def shared_memory(self, problem: Problem, device: Capabilities) -> tuple[int, int]:
        """The chunks that it takes, and the passes in which the sums then leave."""
        operands = (self.tile_m + self.tile_n) * (self.step_chunks + 1)
        sums = self.slices * self.tile_m * (self.tile_n // 4 + 1)
        most = self.tile_m // self.workers_m // (device.matrix[0] if problem.cooperative and device.matrix else 1)
        room = max(operands, min(device.shared_bytes, 36 << 10) // 16)
        passes = next((count for count in range(1, most) if most % count == 0 and sums // count <= room), most)
        return max(operands, sums // passes), passes


_COOPERATIVE = [
    (16, 16, 32, 1, 1, 4, 1),
    (16, 16, 32, 1, 1, 8, 1),
    (16, 16, 8, 1, 1, 2, 1),
    (16, 32, 32, 1, 1, 4, 1),
    (16, 32, 32, 1, 2, 4, 1),
    (16, 32, 32, 1, 1, 8, 1),
    (16, 32, 16, 1, 2, 2, 1),
    (16, 32, 8, 1, 2, 2, 1),
    (32, 16, 8, 2, 1, 2, 1),
    (32, 16, 32, 2, 1, 4, 1),
    (32, 32, 32, 1, 1, 8, 1),
    (32, 32, 32, 2, 2, 4, 1),
    (32, 32, 16, 1, 2, 4, 1),
    (32, 32, 8, 2, 2, 2, 1),
    (32, 32, 4, 2, 2, 1, 1),
    (32, 64, 16, 1, 2, 4, 1),
    (32, 64, 16, 1, 4, 4, 1),
    (32, 64, 8, 2, 4, 2, 1),
    (32, 64, 8, 1, 4, 2, 1),
    (64, 32, 8, 4, 2, 1, 1),
    (64, 16, 4, 4, 1, 1, 1),
    (64, 64, 16, 2, 2, 4, 1),
    (64, 64, 16, 2, 2, 2, 1),
    (64, 64, 8, 2, 2, 2, 1),
    (64, 64, 8, 2, 4, 1, 1),
    (64, 64, 4, 2, 2, 1, 1),
    (32, 128, 16, 1, 4, 2, 1),
    (128, 64, 8, 4, 2, 1, 1),
    (64, 128, 8, 2, 4, 1, 1),
    (64, 128, 8, 2, 2, 1, 1),
    (128, 128, 8, 2, 4, 1, 1),
    (128, 128, 4, 2, 2, 1, 1),
    (128, 128, 8, 4, 4, 1, 1),
    (128, 128, 4, 2, 4, 1, 2),
    (32, 64, 16, 1, 4, 4, 2),
    (64, 64, 8, 2, 2, 2, 2),
    (32, 32, 16, 1, 2, 4, 2),
    (128, 256, 4, 2, 4, 1, 1),
]
_SCALAR = [
    (16, 16, 32, 4, 4, 16, 1),
    (16, 16, 16, 4, 4, 8, 1),
    (16, 16, 8, 8, 4, 4, 1),
    (16, 32, 32, 4, 8, 8, 1),
    (16, 32, 16, 4, 8, 4, 1),
    (16, 32, 32, 2, 8, 16, 1),
    (32, 16, 8, 8, 4, 4, 1),
    (32, 16, 8, 16, 4, 2, 1),
    (32, 32, 32, 4, 8, 8, 1),
    (32, 32, 32, 4, 8, 16, 1),
    (32, 32, 16, 8, 8, 4, 1),
    (32, 32, 16, 4, 8, 8, 1),
    (32, 32, 8, 8, 8, 2, 1),
    (32, 32, 8, 16, 8, 2, 1),
    (32, 32, 4, 8, 8, 2, 1),
    (32, 64, 16, 4, 8, 8, 1),
    (32, 64, 16, 4, 16, 4, 1),
    (32, 64, 16, 4, 16, 8, 1),
    (32, 64, 16, 8, 16, 2, 1),
    (32, 64, 8, 8, 16, 2, 1),
    (32, 64, 8, 4, 16, 2, 1),
    (64, 16, 4, 32, 4, 1, 1),
    (64, 32, 8, 16, 8, 2, 1),
    (64, 64, 16, 8, 8, 4, 1),
    (64, 64, 16, 8, 16, 2, 1),
    (64, 64, 8, 16, 16, 1, 1),
    (64, 64, 8, 8, 16, 2, 1),
    (64, 64, 4, 8, 16, 1, 1),
    (32, 128, 16, 4, 16, 4, 1),
    (32, 128, 16, 4, 32, 4, 1),
    (32, 128, 8, 4, 16, 2, 1),
    (64, 128, 8, 8, 16, 2, 1),
    (64, 128, 4, 8, 16, 1, 1),
    (128, 64, 4, 16, 8, 1, 1),
    (128, 128, 4, 16, 16, 1, 1),
    (128, 128, 8, 16, 16, 1, 1),
]


@functools.cache
def _possible(cooperative: bool, device: Capabilities) -> list[Tiling]:
    if device.software:
        # Compile time is most of the cost there. With one worker across, B's addresses are the same in every lane.
        m, n, k = device.matrix if cooperative and device.matrix else (1, 32, 8)
        return [Tiling(32, 32, k // 8, 32 // m, 32 // n, 1, 1)]
    problem = Problem(1, 1, 1, 1, cooperative, False, False)
    return [
        tiling
        for tiling in itertools.starmap(Tiling, _COOPERATIVE if cooperative else _SCALAR)
        if tiling.step_chunks <= tiling.threads(problem, device) <= device.threads
        and 16 * tiling.shared_memory(problem, device)[0] <= device.shared_bytes
    ]


def estimate(problem: Problem, tiling: Tiling, device: Capabilities) -> float:
    """Microseconds, roughly."""
    threads, steps, groups = (
        tiling.threads(problem, device),
        tiling.steps(problem),
        tiling.tiles(problem) * tiling.splits,
    )
    step_bytes = (tiling.tile_m + tiling.tile_n) * tiling.step_chunks * 16
    part_m, part_n = tiling.tile_m // tiling.workers_m, tiling.tile_n // tiling.workers_n
    products = tiling.tile_m * tiling.tile_n * tiling.step_chunks * problem.chunk
    if problem.cooperative:
        busy = products / 2.0e6 + products * 2 * (1 / part_m + 1 / part_n) / 2.5e5
    else:
        busy = products / 2.2e5 * (1 + 2.5 * (1 / part_m + 1 / part_n))
    busy += step_bytes / 8e4 * (3 if problem.gathered else 1)
    per_unit = ceil_div(groups, device.units)
    resident = max(1, min(4, 512 // threads))
    tail = (
        0.3
        * ceil_div(tiling.tile_m * tiling.tile_n // 4, threads)
        * (1 if tiling.splits == 1 else 1 + tiling.splits / 4)
    )
    alone = 0.6 + steps * max(busy + 0.08, 0.5 / tiling.prefetch) + tail + 1.5 * (tiling.splits > 1)
    return max(ceil_div(per_unit, resident) * alone, alone + (per_unit - 1) * steps * busy)


@functools.lru_cache(maxsize=1024)
def ranked(problem: Problem, device: Capabilities) -> list[Tiling]:
    options = []
    for tiling in _possible(problem.cooperative, device):
        whole, tiles = tiling.steps(problem), tiling.tiles(problem)
        least = ceil_div(whole, _MAX_STEPS)
        splits = [
            count for count in _SPLITS if count > least and count * tiles <= 3 * device.units and not device.software
        ]
        for count in (least, *splits):
            if ceil_div(whole, ceil_div(whole, count)) == count:  # No workgroup is left without work.
                options.append(tiling._replace(splits=count))
    return sorted(options, key=lambda tiling: estimate(problem, tiling, device))
