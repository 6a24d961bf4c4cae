"""Attention of halves for many queries, where it is known how cooperative matrices lie in registers."""

import functools
import itertools
from typing import NamedTuple

from devfw.ir.dtypes import FLOAT16
from devfw.kit import Expr, Kernel, ceil_div, walk
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.choices import Chooser
from devfw_vulkan.expressions import Stepping
from devfw_vulkan.kernels import attention, gemm
from devfw_vulkan.kernels.attention import Problem
from devfw_vulkan.launch import Launch

_LEAST_ROWS, _LEAST_SCORES = 40, 1 << 20  # With fewer, the general kernel fills the GPU better.
_SQUEEZED_REGISTERS = 20  # The compiler does without so many before it spills.


class Tiling(NamedTuple):
    """See the constants of the same names in shaders/attention_long.comp."""

    subgroups: int
    parts: int
    keys: int


def _chunks(size: int) -> int:
    return 2 * ceil_div(size, 16)


def _writers(problem: Problem, tiling: Tiling) -> int:
    return tiling.subgroups // 2 if tiling.subgroups * problem.value_size > 640 else tiling.subgroups


def _shared_chunks(problem: Problem, tiling: Tiling, side: int) -> int:
    k_pitch, value_chunks = _chunks(problem.key_size) + 1, _chunks(problem.value_size)
    queries, results = tiling.subgroups * k_pitch, _writers(problem, tiling) * (2 * value_chunks + 1)
    return max(side * queries, side * results, 2 * tiling.keys * (k_pitch + value_chunks + 1))


def _registers(problem: Problem, tiling: Tiling) -> int:
    """Fitted to the counts of NVIDIA's compiler."""
    key_chunks, value_chunks = _chunks(problem.key_size), _chunks(problem.value_size)
    ahead = 4 * ceil_div(tiling.keys * (key_chunks + value_chunks), 32 * tiling.subgroups)
    return int(1.14 * (36 + ahead + tiling.parts * (2 * key_chunks + 4 * value_chunks + tiling.keys // 2 + 6)))


def _estimate(problem: Problem, tiling: Tiling, device: Capabilities) -> float:
    """Microseconds, fitted on an H100: latencies, which a unit's workgroups wait out together, and their work."""
    subgroups, parts, keys = tiling
    rows, steps = 16 * subgroups * parts, ceil_div(problem.keys, keys)
    width = 8 * (_chunks(problem.key_size) + _chunks(problem.value_size))
    waiting = 0.73 * parts + steps * (0.22 + 9e-5 * keys * parts * width)
    busy = steps * keys * (2.3e-5 * rows + width * (6.5e-6 * subgroups + 3.1e-5)) + 1.2e-4 * rows * width
    registers = min(_registers(problem, tiling), device.family.registers)
    resident = max(device.family.unit_registers // (32 * subgroups * registers), 1)
    per_unit = ceil_div(problem.heads * ceil_div(problem.rows, rows), device.units)
    return 3 + ceil_div(per_unit, resident) * waiting + per_unit * busy


@functools.lru_cache(maxsize=256)
def _ranked(problem: Problem, device: Capabilities) -> dict[Tiling, float]:
    assert device.matrix is not None
    costs = {
        tiling: _estimate(problem, tiling, device)
        for tiling in itertools.starmap(Tiling, itertools.product((4, 8), (1, 2), (32, 64)))
        if 16 * _shared_chunks(problem, tiling, device.matrix[0]) + 16 <= device.shared_bytes
        and tiling.subgroups * device.subgroup_size <= device.threads
        and _registers(problem, tiling) <= device.family.registers + _SQUEEZED_REGISTERS
    }
    return dict(sorted(costs.items(), key=lambda option: option[1]))


def _differs_by_row(mask: Expr, problem: Problem) -> bool:
    shape = (problem.heads, problem.rows, problem.keys)
    splits = (expr.place.layout.split(shape) for expr in walk([mask]) if expr.place)
    return any(axes is None or any(stride for _, stride in axes[1]) for axes in splits)


def launches(kernel: Kernel, chooser: Chooser) -> list[Launch] | None:
    node, device = kernel.anchor, chooser.device
    assert node is not None
    problem = attention.problem_of(node)
    if not (problem.halves and device.matrix and device.fragments and node.attrs["scale"] > 0):
        return None
    largest = problem.bucketed()
    is_long = largest.rows >= _LEAST_ROWS and largest.heads * largest.rows * largest.keys >= _LEAST_SCORES
    if not is_long or problem.key_size % 8 or problem.value_size % 8 or not (costs := _ranked(largest, device)):
        return None
    heads, rows, keys, key_size, value_size, _ = problem
    shapes = {"k": (heads, keys, key_size), "v": (heads, keys, value_size), "mask": (heads * rows, keys, 1)}
    steppings, mask = {name: Stepping(shape) for name, shape in shapes.items()}, attention.extras_of(kernel).get("mask")
    if not all(
        not x or stepping.suits(x)
        for stepping, x in zip(steppings.values(), (*kernel.operands[1:3], mask), strict=True)
    ):
        return None
    tiling = chooser.choose_by_cost(("attention_long", *largest), costs, lambda tiling: (problem[3:], tiling))
    row_tiles = ceil_div(rows, tiling.subgroups * tiling.parts * device.matrix[0])
    launch = Launch(
        "attention_long",
        device,
        heads * row_tiles,
        tiling.subgroups * device.subgroup_size,
        **gemm.matrix_constants(device),
        **gemm.fragment_constants(device),
        PARTS=tiling.parts,
        KEYS=tiling.keys,
        WRITERS=_writers(problem, tiling),
        KEY_CHUNKS=_chunks(problem.key_size),
        VALUE_CHUNKS=_chunks(problem.value_size),
        SHARED_CHUNKS=_shared_chunks(problem, tiling, device.matrix[0]),
        MASKED=mask is not None,
        MASKS_ROWS=mask is not None and _differs_by_row(mask, problem),
    )
    launch.detail = str(tiling)
    launch.divisors(faster_count=heads if "limit" in node.attrs["extras"] else row_tiles)
    attention.describe(launch, kernel, FLOAT16, steppings)
    return [launch]
