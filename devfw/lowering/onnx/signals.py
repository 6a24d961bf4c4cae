"""Fourier transforms. ONNX holds the two parts of a complex number along a last axis."""

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32, Array, DType
from devfw.lowering.aten import fourier
from devfw.lowering.aten.common import along, axis_of, equal, iota, positions, require, select
from devfw.lowering.aten.joins import stack
from devfw.lowering.aten.views import windows
from devfw.lowering.onnx.entry import Number, onnx
from devfw.lowering.onnx.shapes import pad
from devfw.lowering.pairs import Complex

_UNSCALED, _BY_LENGTH = 0, 2  # torch's numbers for how a transform is normalized.


def _complex(x: Node) -> Complex:
    return Complex.unpacked(pad(x, (0, 2 - x.shape[-1]), 0, [-1]))


@onnx("DFT")
def dft(
    x: Node, length: Number = None, axis: Number = None, *, opset: int, inverse: int = 0, onesided: int = 0
) -> Node:
    axis = axis_of(x, int((-2 if opset >= 20 else 1) if axis is None else axis))
    require(x.shape[-1] in (1, 2) and axis < x.ndim - 1, f"{x} is no signal along axis {axis}")
    size, wide = x.shape[axis], ops.widen(x)
    if inverse and onesided:
        return ops.cast(
            stack([fourier.to_real(_complex(wide), [axis], _BY_LENGTH, length or 2 * (size - 1))], -1), x.dtype
        )
    wide = pad(wide, (0, (length or size) - size), 0, [axis])
    if x.shape[-1] == 1 and not inverse:
        result = fourier.of_real(select(wide, -1, 0), [axis], _UNSCALED, bool(onesided))
    else:
        result = fourier.complex_transform(_complex(wide), [axis], _BY_LENGTH if inverse else _UNSCALED, not inverse)
        result = result.each(ops.narrow, axis, 0, (length or size) // 2 + 1) if onesided else result
    return ops.cast(result.packed(), x.dtype)


@onnx("STFT")
def stft(x: Node, step: Number, window: Node | None = None, length: Number = None, *, onesided: int = 1) -> Node:
    signal = ops.widen(x if x.ndim == 3 else stack([x], -1))
    frames = windows(signal, 1, length or (x.shape[1] if window is None else window.size), step)
    frames = frames if window is None else frames * along(ops.widen(window), 2, 4)
    bins = dft(frames, opset=20, onesided=onesided)
    # torch exports atan2 with the test `imag > 0`. An exact zero, as in the first bin, would give -pi for torch's pi.
    is_zero = along(equal(iota(2), 1), 3, 4) & equal(bins, 0)
    return ops.cast(ops.where(is_zero, float(np.finfo(FLOAT32).tiny), bins), x.dtype)


def _mel_filters(count: int, length: int, rate: int, lowest: float, highest: float) -> Array:
    """Triangles whose corners are evenly spaced in pitch, and rounded down to bins."""
    pitches = np.linspace(np.log1p(lowest / 700), np.log1p(highest / 700), count + 2, endpoint=False)
    corners = (length + 1) * 700 * np.expm1(pitches) // rate
    left, peak, right, bins = corners[:-2], corners[1:-1], corners[2:], positions(length // 2 + 1)[:, None]
    rising, falling = (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    return np.where(bins == peak, 1, np.maximum(np.where(bins < peak, rising, falling), 0))


@onnx("MelWeightMatrix")
def mel_filters(
    count: Number, length: Number, rate: Number, lowest: Number, highest: Number, *, output_datatype: DType = FLOAT32
) -> Node:
    require(count > 0 and 0 < length < 2**28 // count and rate > 0, "the numbers of bins or the rate are impossible")
    return ops.table((length // 2 + 1, count), output_datatype, _mel_filters, count, length, rate, lowest, highest)
