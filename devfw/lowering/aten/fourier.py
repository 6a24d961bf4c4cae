"""The ops of `torch.fft`: their axes, scaling and halved spectra."""

import math
import operator

import numpy as np

from devfw.ir import Node, dtypes, ops
from devfw.ir.dtypes import Array
from devfw.lowering.aten import dft
from devfw.lowering.aten.common import Ints, axis_of, positions, require
from devfw.lowering.aten.complex_parts import on_either
from devfw.lowering.aten.promotion import floating
from devfw.lowering.pairs import Complex


def _length(size: int) -> int:
    """A transform's own length is fixed in a plan. Its other axes may vary."""
    require(size >= 1, "a transform needs at least one point")
    return operator.index(size)


def _scale(lengths: Ints, normalization: int) -> float:
    """torch's numbers stand for no scaling, the root of the number of points, and that number."""
    require(normalization in (0, 1, 2), f"unknown normalization {normalization}")
    return math.pow(math.prod(map(_length, lengths)), -normalization / 2)


def _scaled(x: Complex, scale: float) -> Complex:
    """Parts that lie side by side stay so."""
    return x if scale == 1 else x * scale if x.source is None else Complex.unpacked(x.source * scale)


@on_either("_fft_c2c")
def complex_transform(x: Complex, dims: Ints, normalization: int, forward: bool) -> Complex:
    for dim in dims:
        x = dft.along(x, dim % x.ndim, _length(x.shape[dim]), -1 if forward else 1)
    return _scaled(x, _scale([x.shape[dim] for dim in dims], normalization))


def _is_real_bin(count: int, length: int) -> Array:
    """For both parts of each."""
    return np.repeat(2 * positions(count) % length == 0, 2).reshape(count, 2)


@on_either("_fft_r2c")
def of_real(x: Node, dims: Ints, normalization: int, onesided: bool) -> Complex:
    """Two bins have no imaginary part. A rounding error there would decide between the angles pi and -pi."""
    axis, length = axis_of(x, dims[-1]), _length(x.shape[dims[-1]])
    count = length // 2 + 1 if onesided else length
    bins = dft.transform(ops.move_axis(ops.cast(x, dtypes.widened(floating(x.dtype))), axis, -1), length, -1, count)
    is_zero = ops.constant(_is_real_bin(count, length) & [False, True])
    bins = Complex.unpacked(ops.where(is_zero, 0, bins.packed())).move_axis(-1, axis)
    return _scaled(complex_transform(bins, dims[:-1], 0, True), _scale([x.shape[dim] for dim in dims], normalization))


@on_either("_fft_c2r")
def to_real(x: Complex, dims: Ints, normalization: int, length: int) -> Node:
    """Each bin also stands for its mirror image, whose term is the conjugate of its own."""
    length = _length(length)
    count = min(operator.index(x.shape[dims[-1]]), length // 2 + 1)
    pairs = ops.narrow(complex_transform(x, dims[:-1], 0, False).move_axis(dims[-1], -1).packed(), -2, 0, count)
    scale = _scale([length, *(x.shape[dim] for dim in dims[:-1])], normalization)
    weighted = Complex.unpacked(pairs * ops.constant(np.where(_is_real_bin(count, length), 1, 2) * scale, pairs.dtype))
    return ops.move_axis(dft.transform(weighted, length, 1, length, real=True), -1, dims[-1])
