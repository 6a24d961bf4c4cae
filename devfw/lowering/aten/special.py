"""Special functions, from series and Newton's method. Each is accurate to its type, float64 included."""

import math
from collections.abc import Sequence

from numpy.polynomial import Polynomial

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT64
from devfw.lowering.aten.common import absolute, aten, cos, equal, erf, exp, floor, log, log1p, require, sin, sqrt
from devfw.lowering.aten.promotion import elementwise, floating, for_arithmetic

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)  # B2, B4 and so on.
_TAIL = 2  # From here on, 1 - erf(x) has lost too many digits.


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """The constant term comes first."""
    total: Node = ops.constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _scaled_tail(x: Node) -> Node:
    """exp(x * x) * erfc(x) for x >= _TAIL, by Laplace's continued fraction."""
    fraction = x
    for depth in range(56 if x.dtype == FLOAT64 else 14, 0, -1):
        fraction = x + depth / 2 / fraction
    return 1 / math.sqrt(math.pi) / fraction


@elementwise("erfc", to_float=True)
def erfc(x: Node) -> Node:
    return ops.where(x < _TAIL, 1 - erf(x), exp(-x * x) * _scaled_tail(x))


@elementwise("special_erfcx", to_float=True)
def erfcx(x: Node) -> Node:
    return ops.where(x < _TAIL, (1 - erf(x)) * exp(x * x), _scaled_tail(x))


@elementwise("special_log_ndtr", to_float=True)
def log_ndtr(x: Node) -> Node:
    scaled = absolute(x) * math.sqrt(0.5)
    return ops.where(x < 0, log(erfcx(scaled) / 2) - scaled * scaled, log1p(-erfc(scaled) / 2))


def _inverse_erf(size: Node, rest: Node) -> Node:
    """The y >= 0 with erf(y) = size. `rest` is 1 - size, which the caller may know more exactly."""
    # Winitzki's formula is right to 0.2%, and each step of Halley's method triples the digits.
    near = size < 0.5
    logarithm = ops.where(near, log1p(-size * size), log(rest * (1 + size)))
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    guess = sqrt(-logarithm / 0.147 / (sqrt(middle * middle - logarithm / 0.147) + middle))
    for _ in range(3 if size.dtype == FLOAT64 else 2):
        step = ops.where(near, erf(guess) - size, rest - erfc(guess)) * exp(guess * guess) * (math.sqrt(math.pi) / 2)
        guess = guess - step / (1 + guess * step)
    return ops.where(equal(rest, 0), math.inf, guess)


@elementwise("erfinv", to_float=True)
def erfinv(x: Node) -> Node:
    value = _inverse_erf(absolute(x), 1 - absolute(x))
    return ops.where(x < 0, -value, value)


@elementwise("special_ndtri", to_float=True)
def ndtri(p: Node) -> Node:
    value = _inverse_erf(absolute(2 * p - 1), 2 * ops.minimum(p, 1 - p)) * math.sqrt(2)
    return ops.where(p < 0.5, -value, value)


def _stirling_range(x: Node) -> tuple[int, Sequence[float]]:
    """From which argument on the asymptotic series is accurate, and the Bernoulli numbers that it then needs."""
    return (10, _BERNOULLI) if x.dtype == FLOAT64 else (3, _BERNOULLI[:4])


def _half_turns(x: Node) -> Node:
    """pi * x, less the whole multiples of pi that would cost its sine's precision."""
    return math.pi * (x - ops.pointwise("round", x))


@elementwise("lgamma", to_float=True)
def lgamma(x: Node) -> Node:
    shift, bernoulli = _stirling_range(x)
    mirrored = ops.where(x < 0, 1 - x, x)
    small = mirrored < shift
    large = ops.where(small, mirrored + shift, mirrored)
    passed = math.prod((mirrored + step for step in range(1, shift)), start=mirrored)
    series = _polynomial(1 / (large * large), [b / (2 * k * (2 * k - 1)) for k, b in enumerate(bernoulli, 1)]) / large
    value = (large - 0.5) * (log(large) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    value = value - ops.where(small, log(passed), 0)
    value = ops.where(x < 0, math.log(math.pi) - log(absolute(sin(_half_turns(x)))) - value, value)
    value = ops.where(equal(x, 1) | equal(x, 2), 0, value)
    return ops.where(equal(absolute(x), math.inf), math.inf, value)


@elementwise("digamma", to_float=True)
def digamma(x: Node) -> Node:
    shift, bernoulli = _stirling_range(x)
    mirrored = ops.where(x < 0, 1 - x, x)
    large = mirrored + shift
    square = 1 / (large * large)
    series = _polynomial(square, [b / (2 * k) for k, b in enumerate(bernoulli, 1)]) * square
    value = log(large) - 0.5 / large - series - sum((1 / (mirrored + step) for step in range(1, shift)), 1 / mirrored)
    reflected = ops.where(equal(x, floor(x)), math.nan, value - math.pi * cos(_half_turns(x)) / sin(_half_turns(x)))
    return ops.where(x < 0, reflected, value)


@aten("polygamma")
def polygamma(order: int, x: Node) -> Node:
    require(order >= 0, "the order of a derivative cannot be negative")
    dtype = floating(x.dtype)
    x = for_arithmetic(x, dtype)
    return ops.cast(_polygamma(int(order), x) if order else digamma(x), dtype)


def _polygamma(order: int, x: Node) -> Node:
    """Hurwitz's zeta function, by its first terms and the Euler-Maclaurin formula. Left of zero it is reflected."""
    shift, bernoulli = _stirling_range(x)
    mirrored, shift = ops.where(x < 0, 1 - x, x), shift + 3
    large = mirrored + shift
    terms = [b * math.comb(2 * k + order - 1, order) / (2 * k) for k, b in enumerate(bernoulli, 1)]
    tail = 1 / order + 0.5 / large + _polynomial(1 / (large * large), [0, *terms])
    head = (ops.pointwise("pow", mirrored + step, -order - 1) for step in range(shift))
    zeta = sum(head, ops.pointwise("pow", large, -order) * tail)
    derivative = Polynomial([0, 1])  # Of the cotangent, in terms of the cotangent.
    for _ in range(order):
        derivative = derivative.deriv() * Polynomial([-math.pi, 0, -math.pi])
    angle = math.pi * x if order == 1 else _half_turns(x)  # torch's trigamma rounds so, which shows near the poles.
    poles = math.pi * _polynomial(cos(angle) / sin(angle), derivative.coef.astype(float).tolist())
    size = zeta * float(math.factorial(order))
    value = ops.where(x < 0, -size - poles, size if order % 2 else -size)
    return (
        value if order == 1 else ops.where((x <= 0) & equal(x, floor(x)), math.inf if order % 2 else -math.inf, value)
    )


def _scaled_bessel(order: int, x: Node) -> Node:
    """exp(-|x|) times the modified Bessel function of order 0 or 1."""
    limit, near_terms, far_terms = (20, 36, 20) if x.dtype == FLOAT64 else (8, 15, 9)
    size = absolute(x)
    near = [(limit / 2) ** (2 * k) / (math.factorial(k) * math.factorial(k + order)) for k in range(near_terms)]
    far = [math.prod(((2 * j + 1) ** 2 - 4 * order) / (8 * (j + 1)) for j in range(k)) for k in range(far_terms)]
    rising = _polynomial(size * size / limit**2, near) * exp(-size)
    falling = _polynomial(1 / size, far) / sqrt(2 * math.pi * size)
    if order == 0:
        return ops.where(size < limit, rising, falling)
    return ops.where(size < limit, rising * x / 2, ops.where(x < 0, -falling, falling))


@elementwise("special_i0e", to_float=True)
def i0e(x: Node) -> Node:
    return _scaled_bessel(0, x)


@elementwise("special_i1e", to_float=True)
def i1e(x: Node) -> Node:
    return _scaled_bessel(1, x)


@elementwise("i0", "special_modified_bessel_i0", to_float=True)
def i0(x: Node) -> Node:
    return i0e(x) * exp(absolute(x))


@elementwise("special_i1", "special_modified_bessel_i1", to_float=True)
def i1(x: Node) -> Node:
    return i1e(x) * exp(absolute(x))
