"""Attention for many queries in float16. See shaders/attention_long.comp."""

from typing import NamedTuple

from devfw.ir.dtypes import FLOAT16, INT32
from devfw.kit import Kernel, always, ceil_div
from devfw_vulkan import expressions
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.choices import Chooser
from devfw_vulkan.kernels import attention, gemm
from devfw_vulkan.kernels.attention import Problem
from devfw_vulkan.launch import Launch, float_bits

_LEAST_ROWS_PER_UNIT = 32
_WIDEST_HEAD = 160  # Wider ones do not fit in the registers.
_SOFTWARE_KEYS = 4096  # Mesa ends an invocation's loops after 65,535 iterations in all.


class Tiling(NamedTuple):
    subgroups: int
    parts: int
    keys: int
    prefetches: int


_TILINGS = (Tiling(4, 1, 64, 1), Tiling(4, 1, 32, 1), Tiling(4, 2, 32, 1), Tiling(8, 1, 32, 1))


def _chunks(size: int) -> int:
    return 2 * ceil_div(size, 16)


def _fits(problem: Problem, tiling: Tiling, device: Capabilities) -> bool:
    assert device.matrix is not None
    own_rows, row_chunks = tiling.parts * device.matrix[0], _chunks(problem.key_size) + _chunks(problem.value_size) + 2
    shared_bytes = 16 * tiling.keys * row_chunks + tiling.subgroups * own_rows * (2 * tiling.keys + 20) + 16
    return shared_bytes <= device.shared_bytes and tiling.subgroups * device.subgroup_size <= device.threads


def _ranked(problem: Problem, device: Capabilities) -> list[Tiling]:
    if device.software:  # The least code to compile.
        return [Tiling(4, 1, 16, 1)]
    return [tiling for tiling in _TILINGS if _fits(problem, tiling, device)]


def _suits(problem: Problem, device: Capabilities) -> bool:
    """Of real GPUs only NVIDIA's have run it, which have the square matrices and the registers that it takes."""
    if not (problem.halves and device.family.is_measured and device.matrix and len(set(device.matrix)) == 1):
        return False
    if problem.key_size % 8 or problem.value_size % 8 or (device.software and problem.keys > _SOFTWARE_KEYS):
        return False
    if max(problem.key_size, problem.value_size) > _WIDEST_HEAD:
        return False
    return problem.rows >= 64 and problem.heads * problem.rows >= _LEAST_ROWS_PER_UNIT * device.units


def launches(kernel: Kernel, chooser: Chooser) -> list[Launch] | None:
    node, device = kernel.anchor, chooser.device
    assert node is not None
    problem, extras = attention.problem_of(node), dict(zip(node.attrs["extras"], kernel.operands[3:], strict=True))
    largest = problem.bucketed()
    if node.attrs["softcap"] or not _suits(largest, device) or not (tilings := _ranked(largest, device)):
        return None
    assert device.matrix is not None
    tiling = chooser.choose(("long attention", *largest), tilings)
    row_tiles = ceil_div(problem.rows, tiling.subgroups * tiling.parts * device.matrix[0])
    quads = always(problem.keys % 4, 0)
    launch = Launch(
        "attention_long",
        device,
        problem.heads * row_tiles,
        tiling.subgroups * device.subgroup_size,
        **gemm.matrix_constants(device),
        LOCKSTEP=device.subgroups_are_vectors,
        PARTS=tiling.parts,
        KEYS=tiling.keys,
        PREFETCHES=tiling.prefetches % 2,
        FIXED=tiling.prefetches > 1,
        KEY_CHUNKS=_chunks(problem.key_size),
        VALUE_CHUNKS=_chunks(problem.value_size),
        MASKED="mask" in extras,
        MASKS_QUADS="mask" in extras and quads,
        LIMITED="limit" in extras,
    )
    launch.detail = str(tiling)
    launch.sizes(rows=problem.rows, keys=problem.keys, scale_bits=float_bits(node.attrs["scale"]))
    launch.fixed(key_size=problem.key_size, value_size=problem.value_size)
    launch.divisors(row_tiles=row_tiles)
    for name, operand in zip("qkv", kernel.operands, strict=False):
        expressions.read_chunk(launch, f"read_{name}", operand, FLOAT16, whole=True)
    if "mask" in extras:
        expressions.read_quad(launch, "read_mask", extras["mask"], 4 if quads else 1)
    if "limit" in extras:
        launch.divisors(key_heads=node.inputs[1].shape[1], queries=node.shape[2])
        expressions.read_scalar(launch, "read_limit", extras["limit"], INT32)
    expressions.write_quad(launch, "write", kernel.writes, 4)
    return [launch]
