"""3x3 convolution by Winograd's minimal filtering: a 4x4 tile of outputs takes 36 multiplications in place of 144.

A task transforms a block of input tiles, multiplies them by the transformed weights at each of a tile's points, and
transforms the sums back, all within its own cache.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from devfw.ir import Constant, dtypes
from devfw.ir.dtypes import FLOAT32, Array
from devfw.kit import bucket, ceil_div
from devfw_cpu.codegen.values import ADDRESS, Index, Pointer, Value
from devfw_cpu.isa import Isa
from devfw_cpu.kernels import gemm
from devfw_cpu.kernels.access import Cursor, digits, finish
from devfw_cpu.kernels.panels import in_panels
from devfw_cpu.kernels.step import Build, Span
from devfw_cpu.kernels.tiles import Product
from devfw_cpu.kernels.windows import axes_of, image_of
from devfw_cpu.memory import Empty, round_up, spread

# The polynomials are evaluated at 0, at infinity, and at these with both signs. Points near 1 and far from each other
# keep the rounding error small.
_POINTS = {2: (1.0,), 4: (0.625, 1.5)}
_FEWEST_CHANNELS = 16  # With fewer, the transforms cost more than they save.
_FEWEST_TILES = 9  # With fewer, fetching the larger weights does.
_TRANSFORM_COST = 24  # Transforming a tile's input costs about as much as multiplying it by this many columns.


class _Matrices(NamedTuple):
    input: Array
    weight: Array
    output: Array


@cache
def _matrices(tile: int) -> _Matrices:
    """The Toom-Cook construction. Rows 1 and 2, 3 and 4 of the points are pairs of opposite sign."""
    points = np.array([0.0, *(sign * point for point in _POINTS[tile] for sign in (1, -1))])
    others = [np.delete(points, index) for index in range(len(points))]
    rows = [np.append(np.poly(roots)[::-1], 0) for roots in others] + [np.poly(points)[::-1]]
    divisors = np.array([*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1.0])

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    return _Matrices(np.array(rows).round(12), powers(3) / divisors[:, None], powers(tile).T)


@dataclass(frozen=True)
class Transformed:
    """The weight as [panels][points][channels][width]."""

    isa: Isa
    tile: int

    def pack(self, constant: Constant, empty: Empty) -> Array:
        matrix, (outputs, _, _, channels) = _matrices(self.tile).weight, constant.shape
        taps = dtypes.convert(constant.value, FLOAT32).reshape(outputs, 9, channels)
        # Panels come last. A ragged last one repeats columns, which two tasks then write, so the copies must be equal.
        points = np.kron(matrix, matrix).astype(FLOAT32) @ taps
        panels = in_panels(points.reshape(outputs, -1), self.isa, FLOAT32, empty)
        return panels.reshape(len(panels), -1, channels, panels.shape[-1])


def tile_size(build: Build) -> int | None:
    """The side of an output tile, if the method pays. The batch has no say, so a new one packs nothing again."""
    node, weight = build.anchor, build.anchor.inputs[1]
    suits = all((axis.taps, axis.stride, axis.dilation) == (3, 1, 1) for axis in axes_of(node)) and node.ndim == 4
    suits = suits and node.attrs["groups"] == 1 and min(weight.shape[0], weight.shape[-1]) >= _FEWEST_CHANNELS
    if not (build.machine.winograd and suits and node.dtype == FLOAT32 and isinstance(weight, Constant)):
        return None
    for tile in (4, 2):
        tiles = math.prod(ceil_div(size, tile) for size in node.shape[1:3])
        if tiles >= _FEWEST_TILES and all(size >= tile for size in node.shape[1:3]):
            return tile
    return None


def _combine(coefficients: Sequence[float], values: Sequence[Value]) -> Value:
    """The sum of products, starting from a term that needs no multiplication if there is one."""
    terms = sorted(
        ((float(c), x) for c, x in zip(coefficients, values, strict=True) if c), key=lambda term: term[0] != 1
    )
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = total + value if factor == 1 else total - value if factor == -1 else value.multiply_add(factor, total)
    return total


def _to_points(tile: int, pixels: Sequence[Value]) -> list[Value]:
    matrix = _matrices(tile).input
    points = [_combine(matrix[0], pixels)]
    for row in matrix[1:-1:2]:  # Opposite points share their even and odd parts.
        even, odd = _combine(row[::2], pixels[::2]), _combine(row[1::2], pixels[1::2])
        points += [even + odd, even - odd]
    return [*points, _combine(matrix[-1], pixels)]


def _to_pixels(tile: int, points: Sequence[Value]) -> list[Value]:
    pairs = list(zip(points[1:-1:2], points[2:-1:2], strict=True))
    parts = [[a + b for a, b in pairs], [a - b for a, b in pairs]]
    return [
        _combine([row[0], *row[1:-1:2], row[-1]], [points[0], *parts[power % 2], points[-1]])
        for power, row in enumerate(_matrices(tile).output)
    ]


def _store_line(start: Pointer, stride: int, values: Sequence[Value]) -> None:
    for position, value in enumerate(values):
        (start + position * stride).store(value)


class _Winograd:
    def __init__(self, build: Build, tile: int) -> None:
        self._build, self._tile, self._side, self._image = build, tile, tile + 2, image_of(build)
        self._code, node = build.step(), build.anchor
        self._channels, self._columns = node.inputs[0].shape[-1], node.shape[-1]
        self._grid = (node.shape[0], *(ceil_div(size, tile) for size in node.shape[1:3]))
        self._lanes, self._width = build.isa.lanes(FLOAT32), build.isa.panel_width(FLOAT32)
        self._blocks = self._choose_blocks()
        self._point_stride = spread(self._channels)
        self._tile_stride = spread(self._side**2 * self._point_stride)
        self._inputs = self._code.scratch(FLOAT32, self._blocks[0] * self._tile_stride)
        self._sums = self._code.scratch(FLOAT32, self._blocks[0] * self._side**2 * self._width)
        self._half_done = self._code.scratch(FLOAT32, (self._side**2 + self._tile) * self._lanes)

    def _choose_blocks(self) -> tuple[int, int]:
        machine, tiles = self._build.machine, bucket(math.prod(self._grid))
        fitting = machine.l2_bytes // 2 // (self._side**2 * self._channels * 4)
        most = min(max(fitting, 3 * machine.isa.tile_rows), tiles)

        def duration(block: tuple[int, int]) -> float:
            rows, columns = block
            tasks = ceil_div(tiles, rows) * ceil_div(self._columns, columns)
            products = machine.isa.cost_of_column(rows) * columns
            return ceil_div(tasks, machine.threads) * (products + _TRANSFORM_COST * rows)

        widths = {round_up(ceil_div(self._columns, parts), self._width) for parts in range(1, machine.threads + 1)}
        return min(((rows, columns) for rows in range(min(4, most), most + 1) for columns in widths), key=duration)

    def write(self) -> None:
        code, points, place = self._code, self._side**2, self._build.kernel.operands[1].plain
        assert place is not None
        tiles, columns = code.divide((math.prod(self._grid), self._columns), self._blocks)
        table = code.scratch(ADDRESS, self._blocks[0])
        with code.loop(*tiles) as number:
            home = self._inputs + (number - tiles.start) * self._tile_stride
            (table + (number - tiles.start)).store(home.address)
            self._transform_input(number, home)
        weights = code.packed(place.buffer, Transformed(code.isa, self._tile), FLOAT32)
        matrix = self._channels * self._width
        last = code.size(ceil_div(self._columns, self._width) * points - 1)
        with code.loop(*columns, self._width) as column:
            routine = gemm.panel_routine(code, FLOAT32, self._columns, column)
            with code.loop(0, points) as point:
                number = column // self._width * points + point
                product = Product(
                    table=table,
                    rows=tiles.stop - tiles.start,
                    offset=point * self._point_stride,
                    depth=self._channels,
                    panel=weights + number * matrix,
                    sums=self._sums + point * self._width,
                    sums_stride=points * self._width,
                )
                upcoming = weights + (number + 1).at_most(last) * matrix
                code.call(routine, *product.fetching_one(upcoming, matrix * FLOAT32.itemsize))
            with code.loop(*tiles) as number:
                sums = self._sums + (number - tiles.start) * (points * self._width)
                self._transform_output(number, sums, Span(column, (column + self._width).at_most(columns.stop)))

    def _corner(self, number: Value) -> list[Index]:
        batch, row, column = digits(self._code, number, self._grid)
        return [batch, row * self._tile, column * self._tile]

    def _pixel_table(self, number: Value) -> Pointer:
        """The address of each pixel under a tile, row by row. One in the padding gets a run of zeros."""
        code, image, side = self._code, self._image, self._side
        (batch, top, left), (rows, columns) = self._corner(number), axes_of(self._build.anchor)
        start = code.pointer(image.place.buffer, image.place.layout.offset) + batch * code.stride(image.strides[0])
        zeros, table = code.zeros(FLOAT32, self._channels), code.scratch(ADDRESS, side * side)
        with code.loop(0, side) as down, code.loop(0, side) as across:
            y, x = rows.source(code, top, down), columns.source(code, left, across)
            inside = y.within(code.stride(rows.inputs)) & x.within(code.stride(columns.inputs))
            pixel = start + y * code.stride(image.strides[1]) + x * code.stride(image.strides[2])
            (table + down * side + across).store(inside.select(pixel.address, zeros.address))
        return table

    def _line(self, start: Pointer, stride: int) -> list[Value]:
        """The vectors of one row or column of a tile's points."""
        return [(start + position * stride).load(self._lanes) for position in range(self._side)]

    def _transform_input(self, number: Value, home: Pointer) -> None:
        code, side, lanes, table = self._code, self._side, self._lanes, self._pixel_table(number)
        with code.vectors(Span(0, self._channels), self._channels, lanes) as (_, channel):
            for row in range(side):
                pixels = [Pointer((table + (row * side + column)).load(), FLOAT32) for column in range(side)]
                values = [(pixel + channel).load(lanes) for pixel in pixels]
                _store_line(self._half_done + row * lanes, side * lanes, _to_points(self._tile, values))
            with code.loop(0, side) as across:
                points = _to_points(self._tile, self._line(self._half_done + across * (side * lanes), lanes))
                _store_line(home + channel + across * self._point_stride, side * self._point_stride, points)

    def _transform_output(self, number: Value, sums: Pointer, columns: Span) -> None:
        code, tile, side, lanes, node = self._code, self._tile, self._side, self._lanes, self._build.anchor
        (batch, top, left), results = self._corner(number), self._half_done + side * side * lanes
        height, width = (code.size(node.shape[1]) - top).at_most(tile), (code.size(node.shape[2]) - left).at_most(tile)
        with code.vectors(columns, self._columns, lanes) as (count, column):
            with code.loop(0, side) as across:
                points = self._line(sums + (count - columns.start) + across * self._width, side * self._width)
                _store_line(self._half_done + across * lanes, side * lanes, _to_pixels(tile, points))
            with code.loop(0, height) as down:
                _store_line(
                    results, lanes, _to_pixels(tile, self._line(self._half_done + down * (side * lanes), lanes))
                )
                with code.loop(0, width) as across:
                    at = Cursor(node.shape, (batch, top + down, left + across, column), lanes)
                    finish(code, self._build.kernel.writes, at, (results + across * lanes).load(lanes))


def generate(build: Build, tile: int) -> None:
    _Winograd(build, tile).write()
