"""Discrete Fourier transforms of any length.

A short transform is one product with a matrix, which every backend does well. A long one is split into short ones, as
Cooley and Tukey split it, and a large prime becomes a convolution of a length that does split, as Bluestein has it.
"""

import math
from typing import Any

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import Array, DType
from devfw.ir.node import Shape
from devfw.ir.ops.basic import PRECISE
from devfw.lowering.aten.common import positions
from devfw.lowering.aten.complex_parts import real_part
from devfw.lowering.aten.joins import constant_pad
from devfw.lowering.aten.views import flatten, take, unsqueeze
from devfw.lowering.pairs import Complex, as_pairs
from devfw.sizes import now

Signal = Complex | Node

_RADIX = 128  # Beyond this, a matrix costs more than one more pass over memory does.
_COLUMNS = 32  # A product with fewer wastes part of each tile.
_LARGEST_MATRIX = 512  # For a prime, and for a real transform, whose matrix is a quarter of the size.


def _roots(turns: Array, length: int, sign: int) -> Array:
    """`exp(sign * 2 pi i * turns / length)`, exact on the axes."""
    turns = turns % length
    roots = np.exp(sign * 2j * np.pi / length * turns)
    return np.where(4 * turns % length == 0, roots.round() + 0.0, roots)


def _constant(values: Array, dtype: DType, *key: object) -> Complex:
    return Complex(
        *(ops.constant(getattr(values, part), dtype, key=f"{part} {key} {dtype}") for part in ("real", "imag"))
    )


def _matrix(points: int, length: int, sign: int, count: int) -> Array:
    """A row for each point, and a column for each result."""
    return _roots(positions(length), length, sign)[np.outer(positions(points), positions(count)) % length]


def _by_matrix(x: Signal, length: int, sign: int, count: int, real: bool) -> Any:
    rows, is_packed = _matrix(x.shape[-1], length, sign, count), isinstance(x, Complex) and x.source is not None
    given = x
    if isinstance(given, Complex):
        given = given.packed() if is_packed else ops.concat([given.real, given.imag], -1)
        rows = np.stack([rows, 1j * rows], int(is_packed)).reshape(-1, count)
    matrix = rows.real if real else as_pairs(rows).reshape(len(rows), -1)
    key = f"{PRECISE}dft {length, sign, x.shape[-1], count, is_packed, matrix.shape} {given.dtype}"
    flat = ops.reshape(given, (math.prod(x.shape[:-1]), len(matrix)))
    product = ops.matmul(flat, ops.constant(matrix, given.dtype, key=key))
    if real:
        return ops.reshape(product, (*x.shape[:-1], count))
    return Complex.unpacked(ops.reshape(product, (*x.shape[:-1], count, 2)))


def _down_columns(x: Signal, length: int, sign: int, count: int, real: bool) -> Any:
    """The same along the axis before the last. The matrix stands on the left, so that nothing is transposed."""
    columns, given = _matrix(x.shape[-2], length, sign, count).T, x
    if isinstance(given, Complex):
        columns, given = np.concatenate([columns, 1j * columns], 1), ops.concat([given.real, given.imag], -2)
    # It has the product's rank already, since a reshaped constant would lose its key.
    matrix = (columns.real if real else np.concatenate([columns.real, columns.imag]))[(None,) * (given.ndim - 2)]
    key = f"{PRECISE}dft of columns {length, sign, x.shape[-2], count, matrix.shape} {given.dtype}"
    product = ops.matmul(ops.constant(matrix, given.dtype, key=key), given)
    return product if real else Complex(ops.narrow(product, -2, 0, count), ops.narrow(product, -2, count, count))


def _twiddles(shape: Shape, length: int, sign: int, dtype: DType) -> Complex:
    return _constant(_roots(np.outer(*map(positions, shape)), length, sign), dtype, "twiddles", shape, length, sign)


def _turned(x: Complex, length: int, sign: int) -> Complex:
    return x * _twiddles(x.shape[-2:], length, sign, x.real.dtype)


def _picked(pairs: Node, places: Array, is_mirrored: Array) -> Complex:
    """The numbers at `places` of the last axis, or their conjugates. Beyond its end are zeros."""
    size = pairs.shape[-2]
    picked = take(flatten(pairs, -2), -1, 2 * np.minimum(places, size - 1)[..., None] + [0, 1])
    signs = np.where(is_mirrored[..., None], [1, -1], 1) * (places[..., None] < size)
    return Complex.unpacked(picked if (signs == 1).all() else picked * ops.constant(signs, picked.dtype))


def _in_two_steps(x: Signal, length: int, sign: int, factor: int, count: int) -> Complex:
    """Half of a real signal's results are the conjugates of the others, and are not computed."""
    rest, kept = length // factor, factor if isinstance(x, Complex) else factor // 2 + 1

    def folded(part: Node) -> Node:
        return ops.reshape(constant_pad(part, (0, length - part.shape[-1])), (*x.shape[:-1], factor, rest))

    first = _down_columns(x.each(folded) if isinstance(x, Complex) else folded(x), factor, sign, kept, False)
    second = transform(_turned(first, length, sign), rest, sign, -(-count // factor) if kept == factor else rest)
    is_mirrored = positions(count) % factor >= kept
    column, row = np.divmod(np.where(is_mirrored, length - positions(count), positions(count)), factor)
    return _picked(flatten(second.packed(), -3, -2), row * second.shape[-1] + column, is_mirrored)


def _real_in_two_steps(half: Complex, length: int, sign: int, factor: int) -> Node:
    """The steps of a real signal, backwards. A bin may stand conjugated at its mirror image, for the same real part."""
    rest, rows = length // factor, positions(factor // 2 + 1)[:, None]
    bins = rows + factor * positions(rest)
    is_mirrored = (2 * rows % factor != 0) & (2 * bins > length)
    picked = _picked(half.packed(), np.where(is_mirrored, length - bins, bins), is_mirrored)
    first = transform(picked, rest, sign, rest)
    return flatten(_down_columns(_turned(first, length, sign), factor, sign, factor, True), -2)


def _as_convolution(x: Signal, length: int, sign: int, count: int) -> Complex:
    dtype, padded = real_part(x).dtype, 1 << (2 * length - 2).bit_length()
    chirp = _roots(positions(length) ** 2, 2 * length, sign)
    response = np.fft.fft(np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()) / padded
    chirped = _constant(chirp, dtype, "chirp", length, sign)
    spectrum = transform(chirped.each(ops.narrow, 0, 0, x.shape[-1]) * x, padded, -1, padded)
    filtered: Complex = transform(spectrum * _constant(response, dtype, "response", length, sign), padded, 1, count)
    return filtered * chirped.each(ops.narrow, 0, 0, count)


def _first_factor(length: int) -> int | None:
    """It keeps the steps nearly equal, and leaves enough columns. A short length and a large prime have none."""
    if length <= _RADIX:
        return None
    ideal = min(math.log(length) / max(math.ceil(math.log(length, _RADIX)), 2), math.log(length / _COLUMNS))
    divisors = [factor for factor in range(2, min(length, _LARGEST_MATRIX + 1)) if length % factor == 0]
    return min(divisors, key=lambda factor: abs(math.log(factor) - ideal), default=None)


def transform(x: Signal, length: int, sign: int, count: int, *, real: bool = False) -> Any:
    """The first `count` results along the last axis, which zeros fill up to `length`.

    With `real`, `x` is at most half of a spectrum, and the results are the real parts of all.
    """
    factor = _first_factor(length)
    if length <= _LARGEST_MATRIX and (factor is None or real or isinstance(x, Node)):
        return _by_matrix(x, length, sign, count, real)
    if real and factor:
        assert isinstance(x, Complex)
        return _real_in_two_steps(x, length, sign, factor)
    result = _in_two_steps(x, length, sign, factor, count) if factor else _as_convolution(x, length, sign, count)
    return result.real if real else result


def _in_two_steps_down(x: Complex, sign: int, factor: int) -> Complex:
    """Both steps along the axis before the last, which then need not be moved."""
    (*outer, length, width), rest = x.shape, x.shape[-2] // factor
    first = _down_columns(x.each(ops.reshape, (*outer, factor, rest * width)), factor, sign, factor, False)
    twiddles = _twiddles((factor, rest), length, sign, x.real.dtype).each(unsqueeze, -1)
    second: Complex = _down_columns(
        first.each(ops.reshape, (*outer, factor, rest, width)) * twiddles, rest, sign, rest, False
    )
    return second.each(ops.move_axis, -3, -2).each(flatten, -3, -2)


def along(x: Complex, axis: int, length: int, sign: int) -> Complex:
    width, factor = math.prod(x.shape[axis + 1 :]), _first_factor(length)
    if factor and length // factor <= _RADIX and now(width) >= _COLUMNS:
        columns = x.each(ops.reshape, (*x.shape[:axis], length, width))
        return _in_two_steps_down(columns, sign, factor).each(ops.reshape, x.shape)
    result: Complex = transform(x.move_axis(axis, -1), length, sign, length)
    return result.move_axis(-1, axis)
