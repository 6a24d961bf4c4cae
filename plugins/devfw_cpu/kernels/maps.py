"""Kernels that treat each element alone: fused pointwise chains, copies, gathers and scatters."""

import itertools
import math
import operator
from collections.abc import Sequence
from contextlib import nullcontext

from devfw.ir.dtypes import FLOAT32, DType
from devfw.kit import Expr, Layout, Place, Write, always, bucket, ceil_div, now, places, varies
from devfw_cpu.codegen.pointwise import OPS
from devfw_cpu.codegen.values import transpose
from devfw_cpu.kernels.access import Cursor, evaluate, evaluate_all, finish, is_cheap, store, touched
from devfw_cpu.kernels.step import TASK_ELEMENTS, Build, Span, lanes_dividing
from devfw_cpu.memory import round_up

_TRANSPOSED_RUN = 128  # A strided walk touches this many cache lines before it comes back to the first.
_COLUMNS = 16  # The fewest of a scatter's that a task takes: a cache line.
_SQUARE = 8  # The side of a block that is transposed in registers.


def _grid(size: int, layouts: Sequence[Layout]) -> tuple[int, int, int]:
    """Three axes, such that every layout has a single stride on each of the last two."""
    runs = (itertools.accumulate((count for count, _ in layout.dims[:0:-1]), operator.mul) for layout in layouts)
    cuts = {size, *itertools.chain.from_iterable(runs)} - {1}
    inner = _common_divisor(cuts)
    middle = _common_divisor({cut // inner for cut in cuts} - {1})
    return size // inner // middle, middle, inner


def _common_divisor(numbers: set[int]) -> int:
    """The greatest. If some vary: the least of them, or else a power of two, that divides them all at any size."""
    if not varies(list(numbers)):
        return math.gcd(*numbers) or 1
    least = min(numbers, key=now)
    if all(now(number) % now(least) == 0 and always(number % least, 0) for number in numbers):
        return least
    return min(lanes_dividing(number, 1 << 20) for number in numbers)


def _is_transposition(shape: tuple[int, int, int], writes: Sequence[Write]) -> bool:
    """Whether the one write runs along the last axis, and what it reads along the axis before."""
    (place, value), *others = writes
    if others or any(size < _SQUARE for size in shape[1:]) or math.prod(shape) < TASK_ELEMENTS or not is_cheap(writes):
        return False
    written, *read = (each.layout.split(shape) for each in (place, *places([value])))
    if not written or written[2][0][1] != 1:
        return False
    steps = {(axes[1][0][1], axes[2][0][1]) if axes else (-1, -1) for axes in read}
    return all(down in (0, 1) and (down or not across) for down, across in steps) and any(
        across > 1 for _, across in steps
    )


def _write_transposition(build: Build, shape: tuple[int, int, int], write: Write) -> None:
    code = build.step()
    run = min(_TRANSPOSED_RUN, round_up(shape[2], _SQUARE))
    planes, _, lines = build.blocks((shape[0], ceil_div(shape[2], run), shape[1]), cost=run, unit=_SQUARE)
    plane_span, row_span, column_span = code.divide(shape, (planes, lines, run))
    with (
        code.loop(*plane_span) as plane,
        code.vectors(row_span, shape[1], _SQUARE) as (_, row),
        code.vectors(column_span, shape[2], _SQUARE) as (_, column),
    ):
        cursors = [Cursor(shape, (plane, row, column + lane), _SQUARE, axis=1) for lane in range(_SQUARE)]
        for lane, value in enumerate(transpose([evaluate(code, write.value, at) for at in cursors])):
            store(code, write.place, Cursor(shape, (plane, row + lane, column), _SQUARE), value)


def write_map(build: Build, size: int, writes: Sequence[Write]) -> None:
    layouts = [place.layout for place in touched(writes)]
    shape = _grid(size, layouts)
    if _is_transposition(shape, writes):
        _write_transposition(build, shape, writes[0])
        return
    # Pixels of three channels make poor vectors, but a line of them makes good ones.
    axis, across = (1, 2) if shape[2] < 4 and shape[1] >= 16 else (2, 1)
    code = build.step()
    lanes = code.lanes_for(shape[axis], FLOAT32)
    sizes = (shape[0], shape[across], shape[axis])
    if any(layout.dims and abs(layout.dims[-1][1]) > 1 for layout in layouts) or axis == 1:
        run = _TRANSPOSED_RUN if axis == 2 else 16 * _TRANSPOSED_RUN
        planes, _, lines = build.blocks((sizes[0], ceil_div(sizes[2], run), sizes[1]), cost=min(run, sizes[2]))
        blocks = [planes, lines if axis == 2 else sizes[1], run]
    else:
        blocks = build.blocks(sizes, unit=lanes)
    outer_span, middle_span, inner_span = code.divide(sizes, blocks)
    with (
        code.loop(*outer_span) as outer,
        code.loop(*middle_span) as middle,
        code.vectors(inner_span, sizes[2], lanes) as (_, inner),
    ):
        coordinates = (outer, middle, inner) if axis == 2 else (outer, inner, middle)
        finish(code, writes, Cursor(shape, coordinates, lanes, axis))


def generate_map(build: Build) -> None:
    write_map(build, build.kernel.size, build.kernel.writes)


def staged(build: Build, operand: Expr, size: int, dtype: DType) -> Place:
    """A row-major copy of an operand, made by a step of its own."""
    place = Place(build.workspace(dtype, size), Layout.contiguous(size))
    write_map(build, size, [Write(place, operand)])
    return place


def _shares_of_line(build: Build, shape: tuple[int, int, int]) -> int:
    """Among how many tasks each line of a scatter is divided, where lines are too few for the threads."""
    node, threads = build.anchor, build.machine.threads
    if threads == 1 or math.prod(shape) < threads * TASK_ELEMENTS:
        return 1
    # Each task reads all the indices. That pays if an update is a row, or among many threads if it misses the cache.
    if not node.attrs["unique"] and shape[2] < _COLUMNS and (threads < 8 or node.nbytes < build.machine.l2_bytes):
        return 1
    return ceil_div(threads, bucket(shape[0]) * ceil_div(bucket(shape[2]), _COLUMNS))


def generate_scatter(build: Build) -> None:
    """Each task owns whole lines, or a stretch of their destination, so updates of one element apply in order."""
    node, (indices, updates), ((place, _),) = build.anchor, build.kernel.operands, build.kernel.writes
    axis, combine, count = node.attrs["axis"], node.attrs["combine"], node.inputs[1].shape[node.attrs["axis"]]
    target = (math.prod(node.shape[:axis]), node.shape[axis], math.prod(node.shape[axis + 1 :]))
    shape = (target[0], count, target[2])
    if place.buffer.role == "state":
        _check_indices(build, indices, shape, node.shape[axis])
    code = build.step()
    lanes = lanes_dividing(target[2], code.isa.lanes(node.dtype)) if _is_uniform(indices, shape) else 1
    shares, unique = _shares_of_line(build, shape), node.attrs["unique"]
    planes, columns = build.blocks(shape[::2], cost=count, unit=_COLUMNS)
    shared = count if unique else target[1]
    outer_span, share, inner_span = code.divide(
        (shape[0], shared, shape[2]), (planes, ceil_div(shared, shares), columns)
    )
    with (
        code.loop(*outer_span) as outer,
        code.loop(*share if unique else Span(0, code.size(count))) as entry,
        code.loop(*inner_span, lanes) as inner,
    ):
        source = Cursor(shape, (outer, entry, inner), lanes)
        index = code.checked(evaluate_all(code, [indices], source)[0].lane(0), target[1], node.source)
        with nullcontext() if unique or shares == 1 else code.when((index >= share.start) & (index < share.stop)):
            at, (value,) = Cursor(target, (outer, index, inner), lanes), evaluate_all(code, [updates], source)
            if combine != "replace":
                value = OPS[combine](evaluate(code, Expr("load", value.dtype, place=place), at), value)
            store(code, place, at, value)


def _is_uniform(indices: Expr, shape: tuple[int, int, int]) -> bool:
    """Whether the indices are the same all along the last axis."""
    return all(place.layout.is_uniform(shape[2]) for place in places([indices]))


def _check_indices(build: Build, indices: Expr, shape: tuple[int, int, int], size: int) -> None:
    """Fail before the first update, so that a bad index leaves the state as it was."""
    code = build.step()
    with (
        code.loop(0, code.size(shape[0])) as outer,
        code.loop(0, code.size(shape[1])) as entry,
        code.loop(0, 1 if _is_uniform(indices, shape) else code.size(shape[2])) as inner,
    ):
        code.checked(evaluate(code, indices, Cursor(shape, (outer, entry, inner))), size, build.anchor.source)
