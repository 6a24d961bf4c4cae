"""Matrix products."""

import math
from contextlib import nullcontext
from functools import partial

from devfw.ir import Node
from devfw.ir.dtypes import FLOAT32
from devfw.kit import Expr, Place, ceil_div
from devfw_cpu.codegen.values import Index, Pointer, Value
from devfw_cpu.kernels import decoding, gemm, strassen
from devfw_cpu.kernels.access import Cursor, evaluate, locate
from devfw_cpu.kernels.blocks import Sizes
from devfw_cpu.kernels.codes import Format, format_of
from devfw_cpu.kernels.integer_gemm import IntegerGemm
from devfw_cpu.kernels.maps import staged
from devfw_cpu.kernels.panels import dense_format
from devfw_cpu.kernels.step import Build, Span, Step
from devfw_cpu.memory import round_up


def generate_matmul(build: Build) -> None:
    node, right = build.anchor, build.anchor.inputs[1]
    batches, (depth, columns) = math.prod(right.shape[:-2]), right.shape[-2:]
    sizes = Sizes(batches, node.size // (batches * columns), 1, depth, columns)

    def in_right(batch: Index, k: Index, column: Index, lanes: int) -> Cursor:
        return Cursor((batches, depth, columns), (batch, k, column), lanes)

    def in_result(batch: Index, row: Index, column: Index, lanes: int) -> Cursor:
        return Cursor((batches, sizes.rows, columns), (batch, row, column), lanes)

    if build.is_integer:
        fill = partial(_fill_table, _left_in_rows(build), sizes)
        build.step()
        IntegerGemm(build, sizes, in_result).write(fill)
        return
    form = format_of(right, build.isa)
    packed = gemm.packed_weights(build, form)
    if packed is None:
        form = dense_format(build.isa, node.dtype, depth)
    elif sizes.rows <= decoding.most_rows(form) and node.dtype == FLOAT32:
        _multiply_few_rows(build, sizes, form, packed, in_result)
        return
    weights, declined = packed or gemm.pack_each_run(build, sizes, form, in_right), None
    fill = partial(_fill_table, _left_in_rows(build), sizes)
    if packed and strassen.applies(build, sizes, form):
        declined = strassen.Strassen(build, sizes, packed, in_result).write()
    code = build.step()
    with code.when(declined(code)) if declined else nullcontext():
        gemm.Gemm(build, sizes, form, weights, in_result).write(fill)


def _fill_table(left: Place, sizes: Sizes, code: Step, table: Pointer, batch: Value, rows: Span) -> Pointer | None:
    with code.loop(*rows) as row:
        (start,), _ = locate(code, left, Cursor((sizes.batches, sizes.rows, sizes.depth), (batch, row, 0)))
        (table + (row - rows.start)).store(start.address)
    return code.pointer(left.buffer) if left.layout.is_contiguous and sizes.batches == 1 else None


def has_whole_rows(left: Node, operand: Expr) -> bool:
    """Whether each row of a left operand lies in one piece."""
    depth = left.shape[-1]
    axes = operand.plain.layout.split((left.size // depth, depth)) if operand.plain else None
    return axes is not None and axes[1] in ((), ((depth, 1),))


def _left_in_rows(build: Build) -> Place:
    left, operand, dtype = build.anchor.inputs[0], build.kernel.operands[0], build.left_dtype
    if operand.plain and operand.plain.buffer.dtype == dtype and has_whole_rows(left, operand):
        return operand.plain
    return staged(build, operand, left.size, dtype)


def _multiply_few_rows(build: Build, sizes: Sizes, form: Format, weights: gemm.Weights, at: gemm.Locate) -> None:
    """Memory is the limit here, so each task streams its panels once, in their stored form."""
    code, width, chunks = build.step(), build.isa.panel_width(FLOAT32), sizes.depth // form.group
    grid = (sizes.batches, sizes.columns)
    # Each task copies the left operand, so they are made larger than usual.
    block = max(build.blocks(grid, cost=sizes.depth // 4 + 1, unit=width)[1], min(4 * width, round_up(grid[1], width)))
    batch, columns = code.divide(grid, (1, block))
    left = code.scratch(FLOAT32, sizes.rows * (sizes.depth + sizes.depth // form.part))
    lanes, depth = code.lanes_for(sizes.depth, FLOAT32), code.size(sizes.depth)
    with code.loop(0, code.size(sizes.rows)) as row, code.vectors(Span(0, depth), sizes.depth, lanes) as (_, k):
        cursor = Cursor((sizes.batches, sizes.rows, sizes.depth), (batch.start, row, k), lanes)
        (left + row * depth + k).store(evaluate(code, build.kernel.operands[0], cursor))

    sums, panels = code.scratch(FLOAT32, sizes.rows * block), (columns.stop - columns.start + (width - 1)) // width
    first = batch.start * code.size(ceil_div(sizes.columns, width)) + columns.start // width
    stored = weights(code) + first * code.size(chunks * form.chunk_bytes)
    code.call(code.routine(decoding.multiplier(form, int(sizes.rows))), left, code.size(chunks), stored, panels, sums)
    gemm.write_sums(build, sums, panels * width, (batch, Span(0, code.size(sizes.rows)), columns), sizes, at)
