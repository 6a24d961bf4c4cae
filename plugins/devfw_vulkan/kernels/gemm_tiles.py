"""The ways in which gemm.comp can tile a problem, ranked by an estimate of their time."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from devfw.kit import bucket, ceil_div
from devfw_vulkan.capabilities import Capabilities

_SPLITS = (2, 3, 4, 6, 8, 12, 16, 32, 64)
_LEAST_BUCKET = 32  # Smaller sizes take the same few tiles.
_LARGE_FROM = (64, 16, 2.5e8)  # Rows, columns and multiplications. With fewer, latencies count for most.
_EARLY, _LATE = 1, 2  # As in shaders/lib/gemm_streamed.glsl.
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
# The winners among 90 on the 134 large products of some 20 models. Streaming needs the heights, to fill its last wave.
_LARGE = (
    (64, 32, 8, 4, 2, 1),
    (64, 64, 8, 2, 2, 1),
    (64, 64, 16, 2, 2, 2),
    (64, 128, 8, 2, 4, 1),
    (128, 64, 8, 4, 2, 1),
    (128, 128, 8, 2, 2, 1),
    (32, 128, 16, 1, 4, 2, 1, _EARLY),
    (48, 128, 8, 1, 4, 1, 1, _EARLY),
    (64, 128, 8, 1, 4, 1, 1, _EARLY),
    (64, 128, 16, 1, 4, 2, 1, _EARLY),
    (80, 128, 8, 1, 4, 1, 1, _EARLY),
    (96, 128, 8, 1, 4, 1, 1, _LATE),
    (128, 128, 8, 1, 4, 1, 1, _LATE),
)
# For 128 registers or fewer. None of these has been timed: they are the largest that Intel's compiler does not spill.
_OUTER = (
    (16, 16, 4, 4, 4, 4),
    (16, 64, 4, 4, 8, 4),
    (32, 32, 4, 4, 8, 4),
    (32, 64, 8, 4, 8, 8),
    (64, 16, 4, 8, 4, 4),
    (64, 32, 4, 8, 4, 8),
    (64, 64, 4, 8, 8, 2),
    (64, 64, 4, 8, 8, 4),
    (64, 128, 2, 8, 16, 1),
    (128, 32, 4, 16, 8, 1),
    (128, 64, 2, 16, 8, 1),
    (128, 128, 4, 16, 16, 1),
)
_LEAN_SCALAR = (
    (16, 16, 8, 8, 4, 4),
    (16, 32, 8, 4, 8, 4),
    (32, 32, 8, 8, 8, 2),
    (32, 64, 4, 8, 8, 2),
    (64, 16, 4, 32, 4, 1),
    (64, 64, 2, 16, 8, 1),
    (64, 64, 4, 16, 8, 2),
    (64, 128, 4, 16, 16, 1),
)
# Mesa loads Arc's matrix A a word at a time and B in chunks, so each of these workers has one A, of eight rows.
_EIGHT_ROWS = (
    (16, 16, 8, 2, 1, 4),
    (32, 16, 8, 4, 1, 4),
    (32, 32, 8, 4, 2, 4),
    (32, 32, 8, 4, 1, 4),
    (64, 32, 4, 8, 2, 2),
    (64, 32, 8, 8, 1, 4),
    (64, 64, 4, 8, 2, 1),
    (64, 128, 4, 8, 4, 1),
    (128, 64, 4, 16, 2, 1),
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
_LARGE_COSTS = Costs(2.3e-7, 5.3e-6, 5.7e-5, 1.3e-4, 0, 8.2e-5, 4.1e-4, 7e-4, 0.55, 0.26, 0.079, 1, 0.069, 0.35)
_STREAMING_COSTS = Costs(2.7e-7, 3.2e-6, 7.9e-7, 1.1e-4, 0, 3.9e-6, 2.9e-4, 1e-3, 0.87, 0.39, 0.12, 0.83, 0.027, 0.32)


class Problem(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int
    halves: bool  # And the device has cooperative matrices for them.
    windowed: bool
    across: tuple[bool, bool]  # Whether each operand is read in blocks: see across.py.
    run: int  # The elements of A that can be read together: 8, 4 or 1.
    packed: bool = False  # Whether B is quantized.
    depth_unit: int = 1  # 128 or 64 where the depth is always a multiple of that.

    def bucketed(self) -> Problem:
        rows, columns, depth = (bucket(size, _LEAST_BUCKET) for size in (self.rows, self.columns, self.depth))
        return self._replace(batch=bucket(self.batch), rows=rows, columns=columns, depth=depth)


class Tiling(NamedTuple):
    """See the constants of the same names in shaders/gemm.comp."""

    cooperative: int
    tile_m: int
    tile_n: int
    step_chunks: int
    workers_m: int
    workers_n: int
    slices: int
    splits: int = 1
    streams: int = 0

    @property
    def chunk(self) -> int:
        return 8 if self.cooperative else 4

    def gathers(self, problem: Problem) -> bool:
        """Whether A is read an element at a time."""
        return problem.run < self.chunk

    def threads(self, device: Capabilities) -> int:
        return self.workers_m * self.workers_n * self.slices * (device.subgroup_size if self.cooperative else 1)

    def sums(self, device: Capabilities) -> int:
        """Of each invocation."""
        return self.tile_m * self.tile_n * self.slices // self.threads(device)

    def tiles(self, problem: Problem) -> int:
        return problem.batch * ceil_div(problem.rows, self.tile_m) * ceil_div(problem.columns, self.tile_n)

    def steps(self, problem: Problem) -> int:
        """Of each workgroup."""
        return ceil_div(ceil_div(problem.depth, self.step_chunks * self.chunk), self.splits)

    def with_splits(self, most: int, problem: Problem) -> Tiling:
        """As many as give every workgroup some work."""
        whole = self._replace(splits=1).steps(problem)
        return self._replace(splits=int(ceil_div(whole, ceil_div(whole, most))))

    def shared_memory(self, device: Capabilities) -> tuple[int, int]:
        """The chunks that it takes, and the passes in which the sums then leave."""
        operands = (self.tile_m + (self.tile_m if self.streams else self.tile_n)) * (self.step_chunks + 1)
        sums = self.slices * self.tile_m * (self.tile_n // 4 + 1)
        most = self.tile_m // self.workers_m // (device.matrix[0] if self.cooperative and device.matrix else 1)
        spare = min(device.shared_bytes, device.family.shared_bytes(self.threads(device)) // 2, 36 << 10)
        room = max(operands, spare // 16)
        passes = next((count for count in range(1, most) if most % count == 0 and sums // count <= room), most)
        return max(operands, sums // passes), passes


def is_large(problem: Problem, device: Capabilities) -> bool:
    """Whether it gets the tilings and the shortcuts that have been timed on large products of halves."""
    is_plain = problem.halves and problem.run == 8 and not any(problem.across) and device.family.is_measured
    largest = problem.bucketed()
    sizes = largest.rows, largest.columns, math.prod(largest[:4])
    return is_plain and not problem.packed and all(map(operator.ge, sizes, _LARGE_FROM))


def has_outer_products(device: Capabilities) -> bool:
    return device.family.outer_products and not device.software


@functools.cache
def possible(cooperative: bool, device: Capabilities, large: bool = False) -> list[Tiling]:
    m, n, k = device.matrix if cooperative and device.matrix else (1, 4, 4)
    if device.software:
        # Compile time is most of the cost there. With one worker across, B's addresses are the same in every lane.
        return [Tiling(1, 32, 32, k // 8, 32 // m, 32 // n, 1) if cooperative else Tiling(0, 32, 32, 1, 32, 1, 1)]
    listed: Sequence[tuple[int, ...]]
    if cooperative:
        listed = _EIGHT_ROWS if device.family.is_lean and m == 8 else _LARGE if large else _COOPERATIVE
    else:
        listed = _OUTER if has_outer_products(device) else _LEAN_SCALAR if device.family.is_lean else _SCALAR
    fitting = [
        tiling
        for tiling in (Tiling(int(cooperative), *numbers) for numbers in listed)
        if tiling.threads(device) <= device.threads
        and 16 * tiling.shared_memory(device)[0] <= device.shared_bytes
        and (device.fragments or not tiling.streams)
        and not (tiling.tile_m % (tiling.workers_m * m) or tiling.tile_n % (tiling.workers_n * n))
    ]
    return possible(cooperative, device) if large and not fitting else fitting


def _registers(problem: Problem, tiling: Tiling, device: Capabilities) -> int:
    """Fitted to the counts of Mesa's Intel compiler."""
    lines = tiling.threads(device) // tiling.step_chunks
    a_loads, b_loads = (
        tiling.chunk * ceil_div(size, 4 * lines) if across else ceil_div(size, lines)
        for size, across in zip((tiling.tile_m, tiling.tile_n), problem.across, strict=True)
    )
    operands = 16 if has_outer_products(device) else 16 + 4 * tiling.tile_m // tiling.workers_m
    if tiling.cooperative:
        operands = 27 + 7 * tiling.sums(device) // 8
    loading = 5 * (a_loads + b_loads) + problem.windowed * (4 + 2 * a_loads)
    return 15 + tiling.sums(device) + operands + loading + 8 * (tiling.splits > 1)


def estimate(problem: Problem, tiling: Tiling, device: Capabilities) -> float:
    cost = _SCALAR_COSTS
    if tiling.cooperative:
        cost = _STREAMING_COSTS if tiling.streams else _LARGE_COSTS if is_large(problem, device) else _COOPERATIVE_COSTS
    _, tile_m, tile_n, chunks, workers_m, workers_n, slices, splits, streams = tiling
    threads, steps, split, gathered = tiling.threads(device), tiling.steps(problem), splits > 1, tiling.gathers(problem)
    quads, loads = tile_m * tile_n // 4, (tile_m + tile_n) * chunks / threads

    per_product = cost.product + cost.shared_read * ((0 if streams else workers_m / tile_m) + workers_n / tile_n)
    per_a_chunk = cost.chunk + cost.windowed_chunk * problem.windowed + cost.gathered_chunk * gathered
    step = chunks * (4 * quads * tiling.chunk * per_product + tile_m * per_a_chunk + tile_n * cost.chunk)
    busy = steps * step + quads * (cost.quad + cost.sliced_quad * slices + cost.split_quad * split)
    writes = ceil_div(quads, threads)
    waiting = (
        cost.start + steps * cost.step + writes * cost.write + split * (cost.split + cost.split_read * splits * writes)
    )

    registers = min(40 + 4 * loads + 5.6 * quads * slices / threads + 50 * bool(streams), device.family.registers)
    resident = min(max(int(device.family.unit_registers / (registers * threads)), 1), 8)
    per_unit = ceil_div(tiling.tiles(problem) * splits, device.units)
    dispatch = 3 + cost.code * loads * (1 + 3 * gathered)
    return dispatch + ceil_div(per_unit, resident) * waiting + per_unit * busy * device.family.slowness


def _correction(tiling: Tiling, device: Capabilities) -> float:
    """What the calibration found for this tiling, or for the one that is most like it."""

    def unlikeness(timed: Tiling) -> tuple[bool, int, int]:
        sums, threads = timed.sums(device) - tiling.sums(device), timed.threads(device) - tiling.threads(device)
        return timed != tiling, abs(sums), abs(threads)

    factors = {Tiling(*timed): factor for timed, factor in device.corrections}
    return factors[min(factors, key=unlikeness)] if factors and not tiling.cooperative else 1


def _costs(problem: Problem, device: Capabilities, *, cooperative: bool) -> dict[Tiling, float]:
    options, is_bound = {}, device.family.is_lean and not device.software
    for tiling in possible(cooperative, device, is_large(problem, device)):
        if tiling.streams and problem.depth_unit % (tiling.step_chunks * tiling.chunk):
            continue
        whole, tiles = tiling.steps(problem), tiling.tiles(problem)
        least = ceil_div(whole, _MAX_STEPS) if device.splits or device.software else 1
        more = [count for count in _SPLITS if least < count <= 3 * device.units / tiles] if device.splits else []
        for count in (least, *more):
            split = tiling.with_splits(count, problem)
            if not is_bound or _registers(problem, split, device) <= device.family.registers:
                options[split] = estimate(problem, split, device) * _correction(tiling, device)
    return dict(sorted(options.items(), key=lambda option: option[1]))


@functools.lru_cache(maxsize=1024)
def ranked(problem: Problem, device: Capabilities) -> dict[Tiling, float]:
    """Each tiling with its estimate, best first. Those of the kernel that is not preferred are for the tuner alone."""
    scalar = _costs(problem, device, cooperative=False)
    cooperative = _costs(problem, device, cooperative=True) if problem.halves else {}
    preferred, other = (cooperative, scalar) if cooperative and device.prefers_matrices else (scalar, cooperative)
    return preferred | dict.fromkeys(other, math.inf)
