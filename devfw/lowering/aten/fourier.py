"""Discrete Fourier transforms of any length.

A short transform is one product with a matrix, which every backend does well. A long one is split into short ones, as
Cooley and Tukey split it, and a large prime becomes a convolution of a length that does split, as Bluestein has it.
"""

import math
import operator
from typing import Any

import numpy as np

from devfw.ir import Node, dtypes, ops
from devfw.ir.dtypes import Array, DType
from devfw.ir.ops.basic import PRECISE
from devfw.lowering.aten.common import Ints, axis_of, equal, iota, positions, require
from devfw.lowering.aten.complex_parts import on_either, real_part
from devfw.lowering.aten.joins import constant_pad
from devfw.lowering.aten.promotion import floating
from devfw.lowering.aten.views import flatten, take, transpose
from devfw.lowering.pairs import Complex

Signal = Complex | Node

_RADIX = 128  # Beyond this, a matrix costs more than one more pass over memory does.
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


def _by_matrix(x: Signal, length: int, sign: int, count: int, real: bool) -> Any:
    given = ops.concat([x.real, x.imag], -1) if isinstance(x, Complex) else x
    roots = _roots(positions(length), length, sign)[np.outer(positions(x.shape[-1]), positions(count)) % length]
    rows = np.concatenate([roots, 1j * roots]) if isinstance(x, Complex) else roots
    matrix = rows.real if real else np.concatenate([rows.real, rows.imag], 1)
    key = f"{PRECISE}dft {length, sign, x.shape[-1], count, matrix.shape} {given.dtype}"
    flat = ops.reshape(given, (math.prod(x.shape[:-1]), len(matrix)))
    product = ops.reshape(
        ops.matmul(flat, ops.constant(matrix, given.dtype, key=key)), (*x.shape[:-1], matrix.shape[1])
    )
    return product if real else Complex(ops.narrow(product, -1, 0, count), ops.narrow(product, -1, count, count))


def _in_two_steps(x: Signal, length: int, sign: int, factor: int, count: int) -> Complex:
    """At least the first `count` results. Half of a real signal's are the conjugates of the others."""
    rest = length // factor

    def columns(part: Node) -> Node:
        padded = constant_pad(part, (0, length - part.shape[-1]))
        return transpose(ops.reshape(padded, (*x.shape[:-1], factor, rest)), -1, -2)

    kept, rounds = factor if isinstance(x, Complex) else factor // 2 + 1, -(-count // factor)
    first = _by_matrix(x.each(columns) if isinstance(x, Complex) else columns(x), factor, sign, kept, False)
    twiddles = _roots(np.outer(positions(rest), positions(kept)), length, sign)
    turned = first * _constant(twiddles, first.real.dtype, "twiddles", rest, factor, kept, sign)
    second: Complex = _transform(turned.each(transpose, -1, -2), rest, sign, rounds if kept == factor else rest)
    if kept == factor:
        return second.each(transpose, -1, -2).each(flatten, -2)
    is_mirrored = positions(count) % factor >= kept
    column, row = np.divmod(np.where(is_mirrored, length - positions(count), positions(count)), factor)
    bins = second.each(flatten, -2).each(take, -1, row * rest + column)
    return Complex(bins.real, bins.imag * ops.constant(np.where(is_mirrored, -1, 1), bins.real.dtype))


def _as_convolution(x: Signal, length: int, sign: int) -> Complex:
    dtype, padded = real_part(x).dtype, 1 << (2 * length - 2).bit_length()
    chirp = _roots(positions(length) ** 2, 2 * length, sign)
    response = np.fft.fft(np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()) / padded
    chirped = _constant(chirp, dtype, "chirp", length, sign)
    spectrum = _transform(chirped.each(ops.narrow, 0, 0, x.shape[-1]) * x, padded, -1, padded)
    filtered: Complex = _transform(spectrum * _constant(response, dtype, "response", length, sign), padded, 1, length)
    return filtered * chirped


def _first_factor(length: int) -> int | None:
    """The one that keeps the steps most nearly equal."""
    ideal = math.log(length) / max(math.ceil(math.log(length, _RADIX)), 2)
    divisors = [factor for factor in range(2, min(length, _LARGEST_MATRIX + 1)) if length % factor == 0]
    return min(divisors, key=lambda factor: abs(math.log(factor) - ideal), default=None)


def _transform(x: Signal, length: int, sign: int, count: int, *, real: bool = False) -> Any:
    """The first `count` results along the last axis, which zeros fill up to `length`. With `real`, their real parts."""
    factor = _first_factor(length) if length > _RADIX else None
    if length <= _LARGEST_MATRIX and (factor is None or real or isinstance(x, Node)):
        return _by_matrix(x, length, sign, count, real)
    whole = _as_convolution(x, length, sign) if factor is None else _in_two_steps(x, length, sign, factor, count)
    result = whole.each(ops.narrow, -1, 0, count)
    return result.real if real else result


def _length(size: int) -> int:
    """A transform's own length is fixed in a plan. Its other axes may vary."""
    require(size >= 1, "a transform needs at least one point")
    return operator.index(size)


def _scale(lengths: Ints, normalization: int) -> float:
    """torch's numbers stand for no scaling, the root of the number of points, and that number."""
    require(normalization in (0, 1, 2), f"unknown normalization {normalization}")
    return math.pow(math.prod(map(_length, lengths)), -normalization / 2)


@on_either("_fft_c2c")
def complex_transform(x: Complex, dims: Ints, normalization: int, forward: bool) -> Complex:
    for dim in dims:
        length = _length(x.shape[dim])
        x = _transform(x.each(ops.move_axis, dim, -1), length, -1 if forward else 1, length).each(
            ops.move_axis, -1, dim
        )
    return x * _scale([x.shape[dim] for dim in dims], normalization)


def _is_real_bin(count: int, length: int) -> Node:
    return equal(iota(count), 0) | equal(iota(count) * 2, length)


@on_either("_fft_r2c")
def of_real(x: Node, dims: Ints, normalization: int, onesided: bool) -> Complex:
    """Two bins have no imaginary part. A rounding error there would decide between the angles pi and -pi."""
    axis, length = axis_of(x, dims[-1]), _length(x.shape[dims[-1]])
    count = length // 2 + 1 if onesided else length
    bins = _transform(ops.move_axis(ops.cast(x, dtypes.widened(floating(x.dtype))), axis, -1), length, -1, count)
    bins = Complex(bins.real, ops.where(_is_real_bin(count, length), 0, bins.imag)).each(ops.move_axis, -1, axis)
    return complex_transform(bins, dims[:-1], 0, True) * _scale([x.shape[dim] for dim in dims], normalization)


@on_either("_fft_c2r")
def to_real(x: Complex, dims: Ints, normalization: int, length: int) -> Node:
    """Each bin also stands for its mirror image, whose term is the conjugate of its own."""
    length = _length(length)
    count = min(operator.index(x.shape[dims[-1]]), length // 2 + 1)
    bins = complex_transform(x, dims[:-1], 0, False).each(ops.move_axis, dims[-1], -1).each(ops.narrow, -1, 0, count)
    scale = ops.constant(_scale([length, *(x.shape[dim] for dim in dims[:-1])], normalization), bins.real.dtype)
    weighted = bins * ops.where(_is_real_bin(count, length), scale, scale * 2)
    return ops.move_axis(_transform(weighted, length, 1, length, real=True), -1, dims[-1])
