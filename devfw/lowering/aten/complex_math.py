"""Arithmetic that mixes the parts of complex numbers."""

import functools
import math
from collections.abc import Callable
from typing import Any

from devfw.ir import Node, ops
from devfw.lowering.aten import logic, products
from devfw.lowering.aten.arithmetic import copysign, hypot
from devfw.lowering.aten.common import absolute, cos, equal, exp, full_name, log, sin, sqrt
from devfw.lowering.aten.complex_parts import Value, imaginary_part, joined, on_complex, polar, real_part
from devfw.lowering.aten.promotion import as_tensor, floating, result_type
from devfw.lowering.aten.transcendental import atan2, cosh, sinh
from devfw.lowering.pairs import Complex, is_complex
from devfw.lowering.table import TABLE

_MOST_FACTORS = 16  # A whole power up to here is a product, which is exact where a logarithm would round.


def _promoted(*values: Value) -> list[Complex]:
    dtype = floating(result_type(*real_part(values)))
    return [joined(as_tensor(real_part(x), dtype), as_tensor(imaginary_part(x), dtype)) for x in values]


@on_complex("mul.Tensor", "mul.Scalar")
def multiply(a: Value, b: Value) -> Complex:
    """A real factor scales each part, so that no infinity meets a zero."""
    first, second = _promoted(a, b)
    return first * (second if is_complex(b) else second.real) if is_complex(a) else second * first.real


@on_complex("add.Tensor", "add.Scalar")
def add(a: Value, b: Value, alpha: complex = 1) -> Complex:
    first, second = _promoted(a, b)
    second = second if alpha == 1 else multiply(second, alpha)
    return Complex(first.real + second.real, first.imag + second.imag)


on_complex("sub.Tensor", "sub.Scalar")(lambda a, b, alpha=1: add(a, b, -alpha))
on_complex("rsub.Tensor", "rsub.Scalar")(lambda a, b, alpha=1: add(b, a, -alpha))


@on_complex("div.Tensor", "div.Scalar")
def divide(a: Value, b: Value) -> Complex:
    """The divisor is scaled down first, since its square may overflow."""
    top, bottom = _promoted(a, b)
    if not is_complex(b):
        return top.each(lambda part: part / bottom.real)
    largest = ops.maximum(absolute(bottom.real), absolute(bottom.imag))
    is_zero = equal(largest, 0)
    unit = Complex(ops.where(is_zero, 1, bottom.real / largest), ops.where(is_zero, 0, bottom.imag / largest))
    squared = unit.real * unit.real + unit.imag * unit.imag
    return (top * unit.conjugate()).each(lambda part: part / squared / largest)


@on_complex("abs")
def length(z: Complex) -> Node:
    return hypot(z.real, z.imag)


@on_complex("angle")
def angle(z: Complex) -> Node:
    return atan2(z.imag, z.real)


@on_complex("sgn")
def direction(z: Complex) -> Complex:
    size = length(z)
    return z.each(lambda part: ops.where(equal(size, 0), 0, part / size))


@on_complex("exp")
def exponential(z: Complex) -> Complex:
    turned = polar(exp(z.real), z.imag)
    return Complex(turned.real, ops.where(equal(z.imag, 0), z.imag, turned.imag))


@on_complex("log")
def logarithm(z: Complex) -> Complex:
    return Complex(log(length(z)), angle(z))


@on_complex("sqrt")
def root(z: Complex) -> Complex:
    """The larger part comes from a sum, and the other from it, so that nothing cancels."""
    large = sqrt(length(z) / 2 + absolute(z.real) / 2)
    small = ops.where(equal(large, 0), 0, absolute(z.imag) / (2 * large))
    return Complex(ops.where(z.real >= 0, large, small), copysign(ops.where(z.real >= 0, small, large), z.imag))


@on_complex("pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar")
def power(base: Value, exponent: Value) -> Complex:
    z, w = _promoted(base, exponent)
    if isinstance(exponent, int | float) and exponent in range(1, _MOST_FACTORS + 1):
        return functools.reduce(Complex.__mul__, [z] * int(exponent))
    result, at_zero = exponential(logarithm(z) * w), _equals(z, 0) & (w.real >= 0)
    return Complex(
        ops.where(at_zero, ops.cast(_equals(w, 0), result.real.dtype), result.real), ops.where(at_zero, 0, result.imag)
    )


def _equals(a: Value, b: Value) -> Node:
    first, second = _promoted(a, b)
    return equal(first.real, second.real) & equal(first.imag, second.imag)


on_complex("eq.Tensor", "eq.Scalar")(_equals)
on_complex("ne.Tensor", "ne.Scalar")(lambda a, b: ~_equals(a, b))
on_complex("isnan")(lambda z: logic.is_nan(z.real) | logic.is_nan(z.imag))
on_complex("isinf")(lambda z: logic.is_infinite(z.real) | logic.is_infinite(z.imag))
on_complex("reciprocal")(lambda z: divide(1, z))
on_complex("rsqrt")(lambda z: divide(1, root(z)))
on_complex("log2")(lambda z: divide(logarithm(z), math.log(2)))
on_complex("log10")(lambda z: divide(logarithm(z), math.log(10)))
on_complex("sin")(lambda z: Complex(sin(z.real) * cosh(z.imag), cos(z.real) * sinh(z.imag)))
on_complex("cos")(lambda z: Complex(cos(z.real) * cosh(z.imag), -sin(z.real) * sinh(z.imag)))
on_complex("sinh")(lambda z: Complex(sinh(z.real) * cos(z.imag), cosh(z.real) * sin(z.imag)))
on_complex("cosh")(lambda z: Complex(cosh(z.real) * cos(z.imag), sinh(z.real) * sin(z.imag)))


@on_complex("linalg_vector_norm")
def vector_norm(z: Complex | Node, *rest: Any) -> Any:
    return TABLE["aten.linalg_vector_norm.default"](length(*_promoted(z)), *real_part(rest))


def _product(lower: Callable[..., Node], a: Complex, b: Complex, bias: Complex | None = None, *rest: Any) -> Complex:
    """Each part of the bias goes with one of the four real products."""
    real = lower(a.real, b.real, real_part(bias), *rest) - lower(a.imag, b.imag, None, *rest)
    return Complex(real, lower(a.real, b.imag, imaginary_part(bias), *rest) + lower(a.imag, b.real, None, *rest))


@on_complex("matmul", "mm", "bmm", "mv", "dot")
def matmul(a: Complex, b: Complex) -> Complex:
    return _product(lambda x, y, _: products.matmul(x, y), a, b)


on_complex("vdot")(lambda a, b: matmul(a.conjugate(), b))


@on_complex("addmm", "baddbmm", "addmv")
def addmm(bias: Complex, a: Complex, b: Complex, beta: complex = 1, alpha: complex = 1) -> Complex:
    product = multiply(matmul(a, b), alpha)
    return add(product, bias, beta) if beta else product


def _layer(name: str, *args: Any) -> Complex:
    return _product(TABLE[name], *args)


_LAYERS = """linear convolution conv1d conv2d conv3d conv1d.padding conv2d.padding conv3d.padding
    conv_transpose1d conv_transpose2d.input conv_transpose3d.input"""
for _name in _LAYERS.split():
    on_complex(_name)(functools.partial(_layer, full_name(_name)))
