"""Fused attention."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

from devfw.ir import Node
from devfw.ir.dtypes import FLOAT16, FLOAT32, INT32, DType
from devfw.kit import Expr, Kernel, bucket, ceil_div
from devfw_vulkan import expressions
from devfw_vulkan.capabilities import Capabilities
from devfw_vulkan.choices import Chooser
from devfw_vulkan.expressions import Stepping
from devfw_vulkan.families import Family
from devfw_vulkan.kernels import gemm
from devfw_vulkan.launch import Launch, float_bits

_MAX_SOFTWARE_LOOPS = 60_000  # Mesa ends an invocation's loops after 65,535 iterations in all.
_SOFTWARE_KEYS = 1024  # So many stay within those loops, so fewer need no plan of their own.
_LEAST_BUCKET = 32
_MAX_SPLITS = 16
_MAX_SPLIT_ROWS = 32  # More rows give parallelism of their own, and much to combine.


class Problem(NamedTuple):
    heads: int  # Key heads, over the whole batch.
    rows: int  # The queries of all the heads that share a key head.
    keys: int
    key_size: int
    value_size: int
    halves: bool

    def bucketed(self) -> "Problem":
        rows, keys = bucket(self.rows, _LEAST_BUCKET), bucket(self.keys, _LEAST_BUCKET)
        return self._replace(heads=bucket(self.heads), rows=rows, keys=keys)


class Tiling(NamedTuple):
    cooperative: int
    threads: int
    rows: int
    lanes: int
    splits: int = 1

    @property
    def chunk(self) -> int:
        return 8 if self.cooperative else 4

    @property
    def keys(self) -> int:
        """In a step."""
        return self.lanes * self.chunk

    def chunks(self, size: int) -> int:
        """Of a row of `size` elements. Cooperative matrices need it padded to their own size, at most 16."""
        return 2 * ceil_div(size, 16) if self.cooperative else ceil_div(size, 4)

    def tiles(self, problem: Problem) -> int:
        return problem.heads * ceil_div(problem.rows, self.rows)

    def steps(self, problem: Problem) -> int:
        """Of each workgroup."""
        return ceil_div(problem.keys, self.keys * self.splits)


def problem_of(node: Node) -> Problem:
    q, k, v = node.inputs[:3]
    rows = q.shape[1] // k.shape[1] * q.shape[2]
    return Problem(k.shape[0] * k.shape[1], rows, k.shape[2], int(k.shape[3]), int(v.shape[3]), q.dtype == FLOAT16)


def _shared_bytes(problem: Problem, tiling: Tiling) -> int:
    keys, key_chunks, value_chunks = tiling.keys, tiling.chunks(problem.key_size), tiling.chunks(problem.value_size)
    chunks = tiling.rows * (key_chunks + tiling.lanes + 2) + keys * (max(key_chunks, value_chunks) + 1)
    if tiling.cooperative:
        chunks += tiling.rows * (max(keys // 4, 2 * value_chunks) + 1)
    return 16 * chunks + 4 * tiling.rows * (tiling.lanes + 1) + 16


def _fits(problem: Problem, tiling: Tiling, device: Capabilities) -> bool:
    teams, keys = tiling.threads // tiling.lanes, tiling.keys
    key_chunks, value_chunks = tiling.chunks(problem.key_size), tiling.chunks(problem.value_size)
    if tiling.cooperative and (
        tiling.rows % 16 or tiling.threads % device.subgroup_size or tiling.threads > 32 * device.subgroup_size
    ):
        return False
    loops = ceil_div(problem.keys, keys) * (key_chunks + ceil_div(value_chunks, tiling.lanes) * tiling.lanes + 64)
    return (
        _shared_bytes(problem, tiling) <= device.shared_bytes
        and tiling.threads <= device.threads
        and tiling.rows in (teams, 2 * teams, 4 * teams)
        and keys * (key_chunks + value_chunks) <= 24 * tiling.threads
        and (not device.software or loops <= _MAX_SOFTWARE_LOOPS)
    )


def _lean_registers(problem: Problem, tiling: Tiling) -> int:
    """Fitted to the counts of Mesa's Intel compiler, for the shader's LEAN form."""
    loads = ceil_div(tiling.keys * tiling.chunks(max(problem.key_size, problem.value_size)), tiling.threads)
    quads = ceil_div(tiling.chunks(problem.value_size) * tiling.chunk // 4, tiling.lanes)
    own_rows = tiling.rows * tiling.lanes // tiling.threads
    fixed, for_each_row = (62, 16) if tiling.cooperative else (30, 12)
    return fixed + 7 * loads + own_rows * (for_each_row + 4 * quads) + 10 * (tiling.splits > 1)


def _suits(problem: Problem, tiling: Tiling, family: Family) -> bool:
    """Whether it neither spills nor keeps other workgroups off its unit."""
    spills = family.is_lean and _lean_registers(problem, tiling) > family.registers
    return not spills and _shared_bytes(problem, tiling) <= family.shared_bytes(tiling.threads)


def _estimate(problem: Problem, tiling: Tiling, device: Capabilities) -> float:
    """Microseconds, roughly: each step has a latency, and work that the workgroups on one unit do in turn."""
    keys, width = tiling.keys, problem.key_size + problem.value_size
    own_rows = tiling.rows * tiling.lanes // tiling.threads
    if device.software:  # The least code to compile.
        code = (1 if tiling.cooperative else 16) << own_rows
        return code * (1 + tiling.lanes / tiling.threads) + tiling.threads / 256
    if tiling.cooperative:
        latency, work = 0.5 + 0.3 * own_rows, tiling.rows * keys * (2e-4 + 1.5e-6 * width) + 2.5e-5 * keys * width
    else:
        quads = ceil_div(tiling.chunks(problem.value_size), tiling.lanes)
        shared_reads = tiling.chunks(problem.key_size) * (4 + own_rows) + tiling.lanes * (own_rows + 4 * quads)
        latency, work = 0.5 + 0.005 * shared_reads, 4e-5 * shared_reads * tiling.threads + 6e-5 * keys * width
    per_unit = ceil_div(tiling.tiles(problem) * tiling.splits, device.units) * device.family.slowness
    combining = 1 + 0.15 * own_rows * tiling.splits if tiling.splits > 1 else 0
    return 3 + tiling.steps(problem) * (latency + per_unit * work) + combining


def _with_splits(problem: Problem, tiling: Tiling, device: Capabilities) -> list[Tiling]:
    """The keys are split where there are units to spare, and steps enough to pay for combining."""
    steps = tiling.steps(problem)
    most = min(steps, _MAX_SPLITS, device.units // tiling.tiles(problem))
    pays = most > 1 and steps > 2 and problem.rows <= _MAX_SPLIT_ROWS
    return [tiling, tiling._replace(splits=most)] if pays and device.splits else [tiling]


@functools.lru_cache(maxsize=256)
def _ranked(problem: Problem, device: Capabilities) -> dict[Tiling, float]:
    kinds = (0, 1) if problem.halves and device.matrix else (0,)
    every = itertools.starmap(Tiling, itertools.product(kinds, (64, 128, 256), (2, 4, 8, 16, 32, 64), (4, 8, 16, 32)))
    fitting = (tiling for tiling in every if _fits(problem, tiling, device))
    options = [option for tiling in fitting for option in _with_splits(problem, tiling, device)]
    suited = [tiling for tiling in options if _suits(problem, tiling, device.family)]
    if not any(device.prefers_matrices or not tiling.cooperative for tiling in suited):
        suited = options
    costs = {
        tiling: math.inf if tiling.cooperative and not device.prefers_matrices else _estimate(problem, tiling, device)
        for tiling in suited
    }
    return dict(sorted(costs.items(), key=lambda option: option[1]))


def fits(node: Node, device: Capabilities) -> bool:
    """False where the heads are too wide for shared memory."""
    problem = problem_of(node)
    keys = bucket(problem.keys, _SOFTWARE_KEYS) if device.software else 1  # Nothing else that may vary has a say.
    return bool(_ranked(problem._replace(heads=1, rows=1, keys=keys), device))


def extras_of(kernel: Kernel) -> dict[str, Expr]:
    assert kernel.anchor is not None
    return dict(zip(kernel.anchor.attrs["extras"], kernel.operands[3:], strict=True))


def describe(launch: Launch, kernel: Kernel, dtype: DType, steppings: Mapping[str, Stepping]) -> None:
    """What both attention shaders need to know. They read chunks of `dtype`, and some operands by `steppings`."""
    node = kernel.anchor
    assert node is not None
    problem, extras, cap = problem_of(node), extras_of(kernel), node.attrs["softcap"]
    quads = problem.value_size % 4 == 0
    launch.constants |= {"CAPPED": cap > 0, "LIMITED": "limit" in extras, "WRITES_QUADS": quads}
    launch.sizes(rows=problem.rows, keys=problem.keys, scale_bits=float_bits(node.attrs["scale"] / (cap or 1)))
    if cap:
        launch.sizes(cap_bits=float_bits(cap))
    launch.fixed(key_size=problem.key_size, value_size=problem.value_size)
    for name, operand, x in zip("qkv", kernel.operands, node.inputs, strict=False):
        whole = x.shape[3] % (16 // dtype.itemsize) == 0
        expressions.read_chunk(launch, f"read_{name}", operand, dtype, whole=whole, stepping=steppings.get(name))
    if "mask" in extras:
        expressions.read_scalar(launch, "read_mask", extras["mask"], FLOAT32, steppings.get("mask"))
    if "limit" in extras:
        launch.divisors(key_heads=node.inputs[1].shape[1], queries=node.shape[2])
        expressions.read_scalar(launch, "read_limit", extras["limit"], INT32)
    expressions.write_quad(launch, "write", kernel.writes, 4 if quads else 1)


def launches(kernel: Kernel, chooser: Chooser) -> list[Launch]:
    assert kernel.anchor is not None
    problem, device = problem_of(kernel.anchor), chooser.device
    largest = problem.bucketed()
    costs = _ranked(largest, device)
    tiling = chooser.choose_by_cost(("attention", *largest), costs, lambda t: (problem[3:], t[:-1], t.splits > 1))
    launch = Launch(
        "attention_cooperative" if tiling.cooperative else "attention",
        device,
        tiling.tiles(problem) * tiling.splits,
        tiling.threads,
        **(gemm.matrix_constants(device) if tiling.cooperative else {}),
        LEAN=device.family.is_lean,
        ROWS=tiling.rows,
        LANES=tiling.lanes,
        KEY_CHUNKS=tiling.chunks(problem.key_size),
        VALUE_CHUNKS=tiling.chunks(problem.value_size),
        SPLIT=tiling.splits > 1,
        WHOLE_K=problem.key_size % tiling.chunk == 0,
        WHOLE_V=problem.value_size % tiling.chunk == 0,
    )
    launch.detail = str(tiling)
    if tiling.splits > 1:
        row_bytes = 4 * tiling.chunks(problem.value_size) * tiling.chunk + 16
        launch.split(tiling.tiles(largest), tiling.splits, tiling.rows * row_bytes)
    launch.divisors(row_tiles=ceil_div(problem.rows, tiling.rows))
    describe(launch, kernel, FLOAT16 if tiling.cooperative else FLOAT32, {})
    return [launch]
