"""The ways in which gemm.comp can tile a problem, ranked by an estimate of their time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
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


def _shapes(problem: Problem, device: Capabilities) -> Iterator[Tiling]:
    """A tile, the part of it that one worker sums, and the size of the workgroup decide the rest."""
    if problem.cooperative:
        parts = [(16, 16), (32, 16), (16, 32), (32, 32), (64, 32), (32, 64), (64, 64)]
        counts = [4, 8, 16]
    else:
        parts, counts = [(2, 4), (4, 4), (8, 4), (8, 8)], [128, 256, 512]
    least_chunks = device.matrix[2] // 8 if problem.cooperative and device.matrix else 1
    sizes = (16, 32, 64, 128)
    for tile_m, tile_n, (part_m, part_n), workers in itertools.product(sizes, sizes, parts, counts):
        team = (tile_m // part_m) * (tile_n // part_n)
        if team and workers % team == 0 and max(tile_m, tile_n) <= 4 * min(tile_m, tile_n):
            for chunks, prefetch in itertools.product((4, 8, 16, 32), (1, 2)):
                if chunks % (workers // team * least_chunks) == 0:
                    yield Tiling(tile_m, tile_n, chunks, tile_m // part_m, tile_n // part_n, workers // team, prefetch)


@functools.cache
def _possible(cooperative: bool, device: Capabilities) -> list[Tiling]:
    problem = Problem(1, 1, 1, 1, cooperative, False, False)

    def fits(tiling: Tiling) -> bool:
        threads, (chunks, _) = tiling.threads(problem, device), tiling.shared_memory(problem, device)
        in_flight = tiling.prefetch * (tiling.tile_m + tiling.tile_n) * tiling.step_chunks / threads
        lanes = threads // (tiling.workers_m * tiling.workers_n * tiling.slices)
        sums = tiling.tile_m * tiling.tile_n / (tiling.workers_m * tiling.workers_n * lanes)
        registers = 4 * in_flight + 1.5 * sums + 32
        within = tiling.step_chunks <= threads <= device.threads and 16 * chunks <= device.shared_bytes
        return within and (device.software or (1 <= in_flight <= 12 and registers <= min(255, 65536 / threads)))

    return [tiling for tiling in _shapes(problem, device) if fits(tiling)]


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
        splits = [count for count in _SPLITS if count > least and count * tiles <= 3 * device.units]
        for count in (least, *splits):
            if ceil_div(whole, ceil_div(whole, count)) == count:  # No workgroup is left without work.
                options.append(tiling._replace(splits=count))
    return sorted(options, key=lambda tiling: estimate(problem, tiling, device))
