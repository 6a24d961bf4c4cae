"""The microkernel for AMX, which multiplies tiles of 16 rows by 16 words."""

from functools import cache

import numpy as np

from devfw.ir.dtypes import INT8, INT32, INT64, UINT8
from devfw_cpu import dots, isa
from devfw_cpu.codegen import jit
from devfw_cpu.codegen.function import Function
from devfw_cpu.codegen.values import Index, Pointer, Value
from devfw_cpu.kernels.step import Step
from devfw_cpu.kernels.tiles import product_function
from devfw_cpu.memory import CACHE_LINE

SIDE = 16
MOST_ROWS = 2 * SIDE
_LEFT, _RIGHT = 4, 6  # The first tile for each operand. The four before hold sums.

_SHAPES = np.zeros(64, UINT8)  # Palette 1, and then the bytes in a row and the rows of each tile.
_SHAPES[0], _SHAPES[16:32:2], _SHAPES[48:56] = 1, 4 * SIDE, SIDE


def _instruction(code: Function, name: str, tiles: tuple[int, ...], *operands: Value) -> None:
    code.features.update(dots.AMX.features)
    numbers = [code.constant(tile, INT8) for tile in tiles]
    code.statement(code.declare(f"llvm.x86.{name}", "void", [*numbers, *operands]))


def claim_tiles(code: Step) -> None:
    _instruction(code, "ldtilecfg", (), code.table(_SHAPES).address)


def release_tiles(code: Step) -> None:
    """Or each switch of threads would save them."""
    _instruction(code, "tilerelease", ())


def _move(code: Function, name: str, tile: int, start: Pointer, stride: Index) -> None:
    _instruction(code, name, (tile,), start.address, code.index(stride) * 4)


@cache
def microkernel(vectors: int) -> jit.Routine:
    """For a `Product` of at most `MOST_ROWS` rows that are evenly spaced, and a depth of whole tiles.

    It reads and writes whole tiles of rows, so there must be room for those.
    """
    code, product, _ = product_function(isa.AVX512, INT32)
    width, depth = isa.AVX512.panel_width(INT32), code.index(product.depth)
    first, second = ((product.table + row).load() for row in (0, 1))
    left, stride = Pointer(first, INT32), (second.change("ptrtoint", INT64) - first.change("ptrtoint", INT64)) >> 2
    turns = depth // SIDE
    share = (turns + 2 * product.upcoming_bytes - 1) // turns
    for height in (2, 1):
        with code.when(((code.index(product.rows) + (SIDE - 1)) // SIDE).equals(height)):
            tiles = [(row, column) for row in range(height) for column in range(vectors)]
            for row, column in tiles:
                _instruction(code, "tilezero", (2 * row + column,))
            with code.loop(0, turns) as turn:
                for row, column in tiles:
                    if column == 0:
                        _move(code, "tileloadd64", _LEFT + row, left + stride * (row * SIDE) + turn * SIDE, stride)
                    if row == 0:
                        weights = product.panel + turn * (SIDE * width) + column * SIDE
                        _move(code, "tileloaddt164", _RIGHT + column, weights, width)
                    _instruction(code, "tdpbusd", (2 * row + column, _LEFT + row, _RIGHT + column))
                with code.loop(0, share, CACHE_LINE) as offset:
                    (product.panel.to(UINT8) + (turn * share + product.upcoming) + offset).prefetch(level=2)
            for row, column in tiles:
                home = product.sums + product.sums_stride * (row * SIDE) + column * SIDE
                _move(code, "tilestored64", 2 * row + column, home, product.sums_stride)
    return jit.load(code)
