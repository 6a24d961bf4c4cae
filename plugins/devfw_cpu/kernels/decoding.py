"""Routines that read weights in their stored form: one multiplies a few rows at once, one expands a panel for many."""

from functools import cache

from devfw.ir.dtypes import INT64, UINT8
from devfw_cpu.codegen import jit
from devfw_cpu.codegen.function import Function, Variable
from devfw_cpu.codegen.values import ADDRESS, Index, Pointer, Value
from devfw_cpu.kernels.codes import Codes, Format
from devfw_cpu.memory import CACHE_LINE

_PREFETCH_BYTES = 2048  # A little more than memory delivers to one core within its latency.
_SUMS_IN_FLIGHT = 8  # Two multiply-add units, each with a latency of four.


@cache
def expander(form: Format) -> jit.Routine:
    """`routine(chunks, count, panel)` writes `count` chunks out as a plain panel."""
    code = Function(form.isa, [ADDRESS, INT64, ADDRESS])
    chunks, count, panel = Pointer(code.arguments[0], UINT8), code.arguments[1], Pointer(code.arguments[2], form.dtype)
    lanes, width = form.isa.lanes(form.dtype), form.isa.panel_width(form.dtype)
    vectors = range(form.isa.tile_vectors)
    with code.loop(0, count) as number, code.loop(0, form.group // form.part) as within:
        chunk, target = chunks + number * form.chunk_bytes, panel + (number * form.group + within * form.part) * width
        part = form.part_of(chunk, within) if isinstance(form, Codes) else chunk
        numbers = [form.scale_and_offset(chunk, part, vector) for vector in vectors] if isinstance(form, Codes) else []
        with code.loop(0, form.part, form.stride) as k:
            for vector in vectors:
                for ahead, weight in enumerate(form.decode(part, k, vector)):
                    if isinstance(form, Codes):
                        scale, *offset = numbers[vector]
                        if form.needs_sums:
                            weight = weight.multiply_add(form.factors[ahead], -form.zero)
                        weight = weight.multiply_add(scale, *offset) if offset else weight * scale
                    (target + k * width + (ahead * width + vector * lanes)).store(weight)
    return jit.load(code)


def most_rows(form: Format) -> int:
    """How many rows `multiplier` has the registers for."""
    return max(1, form.isa.registers // (2 * form.isa.tile_vectors))


@cache
def multiplier(form: Format, rows: int) -> jit.Routine:
    """`routine(left, count, chunks, panels, sums)` multiplies [rows][count * group] by `panels` panels in one pass.

    It may change `left`, and uses an element after it for each row and part. `sums` is [rows][panels * width].
    """
    code = Function(form.isa, [ADDRESS, INT64, ADDRESS, INT64, ADDRESS])
    _Multiplier(code, form, rows).write()
    return jit.load(code)


class _Multiplier:
    def __init__(self, code: Function, form: Format, rows: int) -> None:
        self._code, self._form, self._rows = code, form, rows
        self._left, self._count = Pointer(code.arguments[0], form.dtype), code.arguments[1]
        self._parts = self._count * (form.group // form.part)  # In a row.
        self._part_sums = self._left + self._count * (rows * form.group)
        self._lanes, self._vectors = form.isa.lanes(form.dtype), form.isa.tile_vectors
        self._cells = [(row, vector) for row in range(rows) for vector in range(self._vectors)]
        self._chains = max(1, min(_SUMS_IN_FLIGHT // len(self._cells), form.part))

    def write(self) -> None:
        code, form, width = self._code, self._form, self._lanes * self._vectors
        chunks, panels, sums = Pointer(code.arguments[2], UINT8), code.arguments[3], code.arguments[4]
        if isinstance(form, Codes) and form.needs_sums:
            self._prepare_left(form)
        with code.loop(0, panels) as panel:
            totals = self._zeros(1 if isinstance(form, Codes) else self._chains)
            with code.loop(0, self._count) as number:
                chunk = chunks + (panel * self._count + number) * form.chunk_bytes
                if isinstance(form, Codes):
                    with code.loop(0, form.parts) as within:
                        self._add_scaled(form, totals, chunk, form.part_of(chunk, within), number * form.parts + within)
                else:
                    self._add_part(totals, chunk, number)
            for (row, vector), chains in zip(self._cells, totals, strict=True):
                (Pointer(sums, form.dtype) + (panels * row + panel) * width + vector * self._lanes).store(_sum(chains))

    def _zeros(self, chains: int) -> list[list[Variable]]:
        zero = self._code.constant(0, self._form.dtype, self._lanes)
        return [[self._code.variable(zero) for _ in range(chains)] for _ in self._cells]

    def _prepare_left(self, form: Codes) -> None:
        """Take the codes' factors, zero point and offsets out of the inner loop, and into the left operand."""
        code, lanes = self._code, max(form.stride, min(form.part & -form.part, 8))
        with code.loop(0, self._parts * self._rows) as number:
            total = code.variable(code.constant(0, form.dtype, lanes))
            with code.loop(0, form.part, lanes) as k:
                home = self._left + number * form.part + k
                values = home.load(lanes)
                total.value += values
                if form.bits < 8:
                    home.store(values * code.vector(form.factors, form.dtype))
            (self._part_sums + number).store(total.value.sum())

    def _add_scaled(
        self, form: Codes, totals: list[list[Variable]], chunk: Pointer, part: Pointer, number: Value
    ) -> None:
        partial = self._zeros(self._chains)

        def sum_of(row: int) -> Value:
            return (self._part_sums + self._parts * row + number).load()

        if form.zero:
            for (row, _), chains in zip(self._cells, partial, strict=True):
                chains[0].value = (sum_of(row) * -form.zero).splat(self._lanes)
        self._add_part(partial, part, number)
        for (row, vector), (total,), chains in zip(self._cells, totals, partial, strict=True):
            scale, *offsets = form.scale_and_offset(chunk, part, vector)
            total.value = _sum(chains).multiply_add(scale, total.value)
            for offset in offsets:
                total.value = offset.multiply_add(sum_of(row), total.value)

    def _add_part(self, sums: list[list[Variable]], part: Pointer, number: Value) -> None:
        form = self._form
        turn = max(form.stride, min(form.part & -form.part, 8 if self._rows > 1 else 32))
        turn_bytes = form.chunk_bytes * turn // form.group
        with self._code.loop(0, form.part // turn) as turns:
            for line in range(0, turn_bytes, CACHE_LINE):
                (part + turns * turn_bytes + (_PREFETCH_BYTES + line)).prefetch()
            for offset in range(0, turn, form.stride):
                self._add_step(sums, part, number, turns * turn, offset)

    def _add_step(self, sums: list[list[Variable]], part: Pointer, number: Value, start: Index, offset: int) -> None:
        form = self._form
        decoded = [form.decode(part, start + offset, vector) for vector in range(self._vectors)]
        for ahead, weights in enumerate(zip(*decoded, strict=True), offset):
            rows = [self._left + (self._parts * row + number) * form.part + start + ahead for row in range(self._rows)]
            elements = [row.load() for row in rows]
            for (row, vector), chains in zip(self._cells, sums, strict=True):
                total = chains[ahead % len(chains)]
                total.value = weights[vector].multiply_add(elements[row], total.value)


def _sum(chains: list[Variable]) -> Value:
    return sum((chain.value for chain in chains[1:]), chains[0].value)
