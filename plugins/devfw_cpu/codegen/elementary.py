"""Elementary functions on vectors.

The float32 functions that models spend time in are inline, and good to a few units in the last place. Their
coefficients are minimax fits of the relative error, or Taylor's. The rest, and all of float64, go lane by lane to the
C library.
"""

import math
from collections.abc import Sequence

from devfw.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from devfw_cpu.codegen.values import Value, join

# log(2) in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # Adding this rounds to an integer, which then lies in the sum's low bits.
_ROUNDER_BITS = 0x4B400000
_DOUBLE_ROUNDER = 1.5 * 2**52
# A quarter turn in two parts. The first times a count of 24 bits is exact in float64.
_QUARTER_HIGH = math.floor(math.pi / 2 * 2**28) / 2**28
_QUARTER_LOW = math.pi / 2 - _QUARTER_HIGH + math.cos(math.pi / 2)

_EXP = (1.0, 1.0, 0.499999996, 0.166665772, 0.0416668536, 0.00836316228, 0.00139013005)
_TANH_ABOVE = (1.0, 0.133797187, 0.00349403541, 2.05834938e-05, 1.33190866e-08)
_TANH_BELOW = (1.0, 0.467130339, 0.0258710765, 0.000328309417, 7.76202603e-07)
_ERF_ABOVE = (1.12837915, 0.190407131, 0.0527488141, 0.00376564634, 0.000284883531, 2.050084e-06)
_ERF_BELOW = (1.0, 0.502076667, 0.114109389, 0.0149692753, 0.00116254291, 3.80917234e-05)


def from_library(name: str, *operands: Value) -> Value:
    code, dtype, lanes = operands[0].code, operands[0].dtype, max(x.lanes for x in operands)
    symbol = name + "f" if dtype == FLOAT32 else name
    results = []
    for position in range(lanes):
        scalars = [x.lane(position) for x in operands]
        results.append(code.pure(code.declare(symbol, scalars[0].type, scalars), dtype, 1, *scalars))
    return join(results)


def _where_usual(is_usual: Value, result: Value, name: str, *operands: Value) -> Value:
    """`result`, or in the other lanes the library's, which is called only if there are any."""
    code = result.code
    chosen, held = code.variable(result), [code.variable(x) for x in operands]
    with code.when(~is_usual.fold(Value.__and__)):
        chosen.value = is_usual.select(result, from_library(name, *(x.value for x in held)))
    return chosen.value


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).bits_as(FLOAT32)


def exp(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return from_library("exp", x)
    # Masks are full of huge negative numbers, and many processors take 100 times as long over a product that
    # underflows. So what must be zero is never computed.
    vanishes = x < -104.0
    bounded = vanishes.select(0.0, x.at_most(89.0))
    shifted = bounded.multiply_add(1 / math.log(2), _ROUNDER)
    whole, exponent = shifted - _ROUNDER, shifted.bits_as(INT32) - _ROUNDER_BITS
    near_one = _polynomial(whole.multiply_add(-_LN2_LOW, whole.multiply_add(-_LN2_HIGH, bounded)), _EXP)
    half = exponent >> 1  # Two factors reach the subnormals and infinity.
    return vanishes.select(0.0, near_one * _power_of_two(half) * _power_of_two(exponent - half))


def softmax_weight(x: Value) -> Value:
    """`exp(x)` for `x <= 0`, but zero where it is too small to count beside `exp(0)`."""
    if x.dtype != FLOAT32:
        return exp(x)
    shifted = x.multiply_add(1 / math.log(2), _ROUNDER + 127)  # The low bits are a biased exponent.
    near_one = _polynomial((shifted - (_ROUNDER + 127)).multiply_add(-math.log(2), x), _EXP)
    return (x < -64.0).select(0.0, near_one * (shifted.bits_as(INT32) << 23).bits_as(FLOAT32))


def _odd_step(x: Value, above: Sequence[float], below: Sequence[float], flat_from: float) -> Value:
    """An odd rational function that has just passed 1 at `flat_from`, and so saturates at exactly -1 and 1."""
    x = x.at_most(flat_from).at_least(-flat_from)
    square = x * x
    return (x * _polynomial(square, above) / _polynomial(square, below)).at_most(1.0).at_least(-1.0)


def tanh(x: Value) -> Value:
    return _odd_step(x, _TANH_ABOVE, _TANH_BELOW, 10.0) if x.dtype == FLOAT32 else from_library("tanh", x)


def erf(x: Value) -> Value:
    return _odd_step(x, _ERF_ABOVE, _ERF_BELOW, 4.3) if x.dtype == FLOAT32 else from_library("erf", x)


def _exponent_and_mantissa(x: Value) -> tuple[Value, Value]:
    """Of a positive number, both as floats. The mantissa lies between the square roots of 1/2 and 2."""
    subnormal = x < 2.0**-126
    bits = subnormal.select(x * 2.0**23, x).bits_as(INT32)
    exponent = (bits - 0x3F3504F3) >> 23
    return subnormal.select(exponent - 23, exponent).change("sitofp", FLOAT32), (bits - (exponent << 23)).bits_as(
        FLOAT32
    )


def _log_near_one(x: Value, terms: int) -> Value:
    ratio = (x - 1.0) / (x + 1.0)
    return ratio * _polynomial(ratio * ratio, [2 / (2 * term + 1) for term in range(terms)])


def log(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return from_library("log", x)
    whole, mantissa = _exponent_and_mantissa(x)
    series = _log_near_one(mantissa, 5)
    result = whole.multiply_add(_LN2_HIGH, whole.multiply_add(_LN2_LOW, series))
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)


def expm1(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return from_library("expm1", x)
    series = x * _polynomial(x, [1 / math.factorial(power) for power in range(1, 10)])
    return (x.intrinsic("fabs") < 0.6).select(series, exp(x) - 1.0)


def log1p(x: Value) -> Value:
    if x.dtype != FLOAT32:
        return from_library("log1p", x)
    # The quotient makes up for what the sum rounded away.
    rounded = x + 1.0
    return (rounded.equals(1.0) | x.equals(math.inf)).select(x, log(rounded) * (x / (rounded - 1.0)))


def power(base: Value, exponent: Value) -> Value:
    """In float64, since the result's exponent multiplies the error of the logarithm."""
    if base.dtype != FLOAT32:
        return from_library("pow", base, exponent)
    whole, mantissa, factor = (x.change("fpext", FLOAT64) for x in (*_exponent_and_mantissa(base), exponent))
    bits = (_log_near_one(mantissa, 7).multiply_add(1 / math.log(2), whole) * factor).at_most(200.0).at_least(-200.0)
    shifted = bits + (_DOUBLE_ROUNDER + 1023)  # The low bits are a biased exponent.
    fraction = bits - (shifted - (_DOUBLE_ROUNDER + 1023))
    near_one = _polynomial(fraction, [math.log(2) ** term / math.factorial(term) for term in range(9)])
    result = (near_one * (shifted.bits_as(INT64) << 52).bits_as(FLOAT64)).change("fptrunc", FLOAT32)
    is_usual = (base > 0.0) & (base < math.inf) & (exponent.intrinsic("fabs") < math.inf)
    return _where_usual(is_usual, result, "pow", base, exponent)


def _wave(x: Value, name: str, quarters_ahead: int) -> Value:
    if x.dtype != FLOAT32:
        return from_library(name, x)
    wide = x.change("fpext", FLOAT64)
    shifted = wide.multiply_add(2 / math.pi, _DOUBLE_ROUNDER)
    whole, quarter = shifted - _DOUBLE_ROUNDER, shifted.bits_as(INT64).change("trunc", INT32) + quarters_ahead
    angle = whole.multiply_add(-_QUARTER_LOW, whole.multiply_add(-_QUARTER_HIGH, wide)).change("fptrunc", FLOAT32)
    terms = [(-1) ** (term // 2) / math.factorial(term) for term in range(11)]
    cosine, sine = _polynomial(angle * angle, terms[::2]), angle * _polynomial(angle * angle, terms[1::2])
    result = (quarter & 1).nonzero().select(cosine, sine)
    return _where_usual(x.intrinsic("fabs") < 2.0**24, (quarter & 2).nonzero().select(-result, result), name, x)


def sin(x: Value) -> Value:
    return _wave(x, "sin", 0)


def cos(x: Value) -> Value:
    return _wave(x, "cos", 1)
