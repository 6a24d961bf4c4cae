"""Rounding a matrix to codes of 8 or 4 bits."""

import math

import numpy as np

from devfw.ir.dtypes import FLOAT16, FLOAT32, UINT8, Array
from devfw.program.packed import Packed
from devfw.support.parallel import parallel_map

GROUP = 32  # int8 has groups too: with one scale a row, outliers cost distilgpt2 over 1% in perplexity.

_BLOCK_ELEMENTS = 1 << 17  # Packed at a time, which keeps the search in a core's cache.
_SHORTEST_BLOCK = 16  # Groups whose scales share a step.
# The steps that a group's range may be given. More than 15 clip its ends, for finer steps among the rest.
_INT4_REACHES = (14.5, 15.0, 15.5, 16.0)


def rounded(matrix: Array, bits: int) -> Packed | None:
    """None if a value is not finite."""
    step = math.ceil(_BLOCK_ELEMENTS / matrix.shape[1])

    def pack_block(start: int) -> Packed | None:
        rows = np.ascontiguousarray(matrix[start : start + step], FLOAT32)
        return (_int4_rows if bits == 4 else _int8_rows)(rows) if np.isfinite(rows).all() else None

    results = parallel_map(pack_block, range(0, len(matrix), step))
    blocks = [block for block in results if block is not None]
    if len(blocks) < len(results):
        return None
    packed = Packed.joined(blocks)
    return packed if isinstance(packed.scales, Packed) else packed._replace(scales=_narrowed(packed.scales))


def _narrowed(scales: Array) -> Array:
    """Halves, unless the weight is so large or so small that they would lose its scales."""
    fits = np.finfo(FLOAT16).tiny <= np.abs(scales).max() <= np.finfo(FLOAT16).max
    return scales.astype(FLOAT16) if fits else scales


def _ratio(numerator: Array, denominator: Array) -> Array:
    quotient: Array = numerator / np.where(denominator == 0, np.float32(np.inf), denominator)
    return quotient


def _int8_rows(rows: Array) -> Packed:
    """A row that does not divide into groups is one group."""
    groups = rows.reshape(len(rows), 1 if rows.shape[1] % GROUP else rows.shape[1] // GROUP, -1)
    scales = np.abs(groups).max(2, keepdims=True) / 127
    codes = np.rint(_ratio(groups, scales)).clip(-127, 127) + 128
    return Packed(codes.astype(UINT8).reshape(rows.shape), scales[..., 0], 8)


def _int4_rows(rows: Array) -> Packed:
    """Scales and offsets are rounded to 8 bits themselves, and the codes are chosen for what is left of them."""
    groups = np.ascontiguousarray(rows.reshape(-1, GROUP).T)  # numpy is quickest along the long axis.
    count = rows.shape[1] // GROUP
    block = next(size for size in range(min(_SHORTEST_BLOCK, count), count + 1) if count % size == 0)
    (scales, scale), (offsets, offset) = (_in_bytes(x.reshape(len(rows), -1, block)) for x in _best_grids(groups))
    codes = np.rint(_ratio(groups - offset, scale)).clip(0, 15).astype(UINT8)
    return Packed((codes[0::2] | codes[1::2] << 4).T.reshape(len(rows), -1), scales, 4, offsets)


def _best_grids(groups: Array) -> tuple[Array, Array]:
    """Each group tries several roundings, fits a scale and an offset to each by least squares, and keeps the best."""
    low, high, mean = groups.min(0), groups.max(0), groups.mean(0)
    span = high - low
    unit = _ratio(groups - mean, span)  # Near 1 whatever the weight's size, so that no square overflows.
    middle, zero = _ratio((low + high) / 2 - mean, span), _ratio(-mean, span)
    grids = [(np.full_like(span, reach), 7.5 - middle * reach) for reach in _INT4_REACHES]
    # A weight that has been through 4 bits without offsets keeps its values.
    slope = _ratio(8 * span, np.maximum(-low, high))
    grids.append((slope, np.where(-low > high, np.float32(8), np.float32(7)) - zero * slope))
    best_gain, best_scale, best_centre = (np.zeros_like(span) for _ in range(3))
    for slope, shift in grids:
        steps = np.rint(unit * slope + shift).clip(0, 15)
        centre, agreement = steps.mean(0), np.einsum("ij,ij->j", steps, unit)
        scale = _ratio(agreement, np.einsum("ij,ij->j", steps, steps) - GROUP * centre * centre)
        is_better = (gain := scale * agreement) > best_gain  # The gain is how far the squared error falls.
        best_gain = np.maximum(gain, best_gain)
        best_scale, best_centre = np.where(is_better, scale, best_scale), np.where(is_better, centre, best_centre)
    return best_scale * span, mean - best_centre * best_scale * span


def _in_bytes(blocks: Array) -> tuple[Packed, Array]:
    """[rows, blocks, groups] as codes on each block's step, and the flat values that those stand for."""
    low, high = blocks.min(2, keepdims=True), blocks.max(2, keepdims=True)
    fraction, exponent = np.frexp(np.where(-low > high, low, high) / -128)
    step = np.ldexp(np.rint(fraction * 2048) / 2048, exponent)  # Without the fit's noise, round scales stay round.
    counts = np.rint(_ratio(blocks, step)).clip(-128, 127)
    return Packed((counts + 128).astype(UINT8).reshape(len(blocks), -1), step[..., 0], 8), (counts * step).ravel()
