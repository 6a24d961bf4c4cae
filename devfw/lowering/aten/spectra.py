"""The short-time Fourier transform, its inverse, and windows."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from devfw.ir import Constant, Node, ops
from devfw.ir.dtypes import FLOAT32, Array, DType
from devfw.lowering.aten.common import aten, positions, require
from devfw.lowering.aten.complex_math import multiply
from devfw.lowering.aten.complex_parts import on_either, real_part
from devfw.lowering.aten.dft import Signal
from devfw.lowering.aten.fourier import complex_transform, of_real, to_real
from devfw.lowering.aten.joins import constant_pad, pad
from devfw.lowering.aten.views import flatten, slice_axis, transpose, windows
from devfw.lowering.pairs import Complex

_LEAST_OVERLAP = 1e-11  # torch's bound.


def _each(x: Signal, function: Callable[..., Node], *args: Any) -> Any:
    return x.each(function, *args) if isinstance(x, Complex) else function(x, *args)


def _times(a: Signal, b: Signal) -> Any:
    return a * ops.cast(b, a.dtype) if isinstance(a, Node) and isinstance(b, Node) else multiply(a, b)


def _centred(window: Signal | None, width: int | None, length: int, dtype: DType) -> Any:
    width = length if width is None else width
    window = ops.full((width,), 1, dtype) if window is None else window
    require(window.shape == (width,) and 0 < width <= length, f"the window {window} does not fit {length} points")
    return _each(window, constant_pad, ((length - width) // 2, (length - width + 1) // 2))


@on_either("stft")
def stft(
    x: Signal,
    length: int,
    hop: int | None = None,
    width: int | None = None,
    window: Signal | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    as_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Signal:
    hop = length // 4 if hop is None else hop
    if align_to_window and width is not None:
        x = _each(x, constant_pad, ((length - width) // 2,) * 2)
    require(hop > 0 and 0 < length <= x.shape[-1], f"{x} has no frames of {length} points, {hop} apart")
    frames = _each(x, windows, x.ndim - 1, length, hop)
    frames = _times(frames, _centred(window, width, length, real_part(x).dtype))
    if isinstance(frames, Complex):
        bins, as_complex = complex_transform(frames, [-1], int(normalized), True), as_complex is not False
    else:
        bins = of_real(frames, [-1], int(normalized), onesided is not False)
    bins = bins.each(transpose, -1, -2)
    return bins if as_complex else bins.packed()


@on_either("stft.center")
def centred_stft(
    x: Signal,
    length: int,
    hop: int | None,
    width: int | None,
    window: Signal | None,
    center: bool,
    mode: str,
    *rest: Any,
) -> Signal:
    return stft(_each(x, pad, (length // 2,) * 2, mode) if center else x, length, hop, width, window, *rest)


def _overlapped(frames: Node, hop: int) -> Node:
    """The sum of frames that start `hop` apart. Read one entry short, each row of a table starts one entry later."""
    *batch, count, length = frames.shape
    hops = -(-length // hop)
    parts = ops.reshape(constant_pad(frames, (0, hops * hop - length)), (*batch, count, hops, hop))
    rows = flatten(constant_pad(transpose(parts, -2, -3), (0, 0, 0, hops)), -3)
    span = (count + hops - 1) * hop
    skewed = ops.reshape(ops.narrow(rows, -1, 0, hops * span), (*batch, hops, span))
    return ops.narrow(ops.reduce(skewed, "sum", [-2]), -1, 0, (count - 1) * hop + length)


@on_either("istft")
def istft(
    bins: Complex,
    length: int,
    hop: int | None = None,
    width: int | None = None,
    window: Signal | None = None,
    center: bool = True,
    normalized: bool = False,
    _onesided: bool | None = None,
    samples: int | None = None,
    as_complex: bool = False,
) -> Any:
    hop, scaling = length // 4 if hop is None else hop, 1 if normalized else 2
    require(hop > 0 and bins.shape[-2] in (length, length // 2 + 1), f"{bins} holds no frames of {length} points")
    spectra, window = bins.each(transpose, -1, -2), _centred(window, width, length, bins.real.dtype)
    frames = complex_transform(spectra, [-1], scaling, False) if as_complex else to_real(spectra, [-1], scaling, length)
    energy = (window * window.conjugate()).real if isinstance(window, Complex) else window * window
    start = length // 2 if center else 0
    end = start + samples if samples is not None else -start or None

    def summed(part: Node) -> Node:
        return slice_axis(_overlapped(part, hop), -1, start, end)

    envelope = summed(ops.expand(energy, (bins.shape[-1], length)))
    if isinstance(envelope, Constant):
        require(bool((envelope.value >= _LEAST_OVERLAP).all()), "the windows leave a gap, so no inverse exists")

    def signal(part: Node) -> Node:
        divided = summed(part) / ops.cast(envelope, part.dtype)
        return divided if samples is None else constant_pad(divided, (0, samples - divided.shape[-1]))

    return _each(_times(frames, window), signal)


def _bin_frequencies(length: int, spacing: float, count: int, negatives: int) -> Array:
    return np.roll(positions(count) - negatives, -negatives) / (length * spacing)


def _frequencies(onesided: bool, length: int, spacing: float = 1.0, dtype: DType | None = None, *_: object) -> Node:
    count, negatives = (length // 2 + 1, 0) if onesided else (length, length // 2)
    return ops.table((count,), FLOAT32 if dtype is None else dtype, _bin_frequencies, length, spacing, count, negatives)


aten("fft_fftfreq")(functools.partial(_frequencies, False))
aten("fft_rfftfreq")(functools.partial(_frequencies, True))


def _cosines(phase: Array, *weights: float) -> Array:
    return np.asarray(sum(weight * np.cos(math.tau * order * phase) for order, weight in enumerate(weights)))


def _hamming(phase: Array, alpha: float = 0.54, beta: float = 0.46) -> Array:
    return _cosines(phase, alpha, -beta)


def _kaiser(phase: Array, beta: float = 12.0) -> Array:
    return np.i0(2 * beta * np.sqrt(phase * (1 - phase))) / np.i0(beta)


# Each window over [0, 1], and its overloads with ever more arguments: the length, `periodic`, then its own.
_WINDOWS: dict[str, tuple[Callable[..., Array], tuple[str, ...]]] = {
    "hann": (lambda phase: _cosines(phase, 0.5, -0.5), ()),
    "blackman": (lambda phase: _cosines(phase, 0.42, -0.5, 0.08), ()),
    "bartlett": (lambda phase: 1 - abs(2 * phase - 1), ()),
    "hamming": (_hamming, ("periodic_alpha", "periodic_alpha_beta")),
    "kaiser": (_kaiser, ("beta",)),
}


def _window_values(name: str, length: int, periodic: bool = True, *own: float) -> Array:
    return _WINDOWS[name][0](positions(length) / (length - (not periodic)), *own) if length > 1 else np.ones(length)


def _window(name: str, count: int, *args: Any) -> Node:
    dtype, *_ = (*args[count:], None)
    return ops.table(args[:1], FLOAT32 if dtype is None else dtype, _window_values, name, *args[:count])


for _name, (_, _own) in _WINDOWS.items():
    for _count, _overload in enumerate(("default", "periodic", *_own), 1):
        aten(f"{_name}_window.{_overload}")(functools.partial(_window, _name, _count))
