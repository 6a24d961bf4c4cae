"""Products of narrow integers, and rounding to an integer."""

from devfw.ir.dtypes import FLOAT32, INT8, INT16, INT32
from devfw_cpu import dots
from devfw_cpu.codegen.values import Value, type_name
from devfw_cpu.dots import Dot

_NEAREST_BIAS = 1.5 * 2**23  # Added to a small float, it leaves the nearest integer in the low bits.
_NEAREST_BIAS_BITS = 0x4B400000


def _call(name: str, lanes: int, *operands: Value) -> Value:
    code = operands[0].code
    return code.pure(code.declare(f"llvm.{name}", type_name(INT32, lanes), operands), INT32, lanes, *operands)


def add_dots(dot: Dot, total: Value, operands: Value, weights: Value) -> Value:
    """`total`, plus in each lane the products of the numbers in its word of `operands` and its word of `weights`."""
    lanes, operands = total.lanes, operands.splat(total.lanes)
    total.code.features.update(dot.features)
    if dot == dots.SDOT:
        return _call("aarch64.neon.sdot.v4i32.v16i8", lanes, total, operands.view(INT8), weights.view(INT8))
    if dot != dots.PLAIN:
        return _call(f"x86.avx512.vpdpbusd.{32 * lanes}", lanes, total, operands, weights)
    return _in_order(total + _pair_sums(operands, weights))


def _in_order(total: Value) -> Value:
    """LLVM would regroup a chain of integer sums into a tree, which needs more registers than there are."""
    return total.bits_as(FLOAT32).intrinsic("arithmetic.fence").bits_as(INT32)


def _pair_sums(a: Value, b: Value) -> Value:
    pairs, lanes = [a.view(INT16), b.view(INT16)], a.lanes
    if a.code.isa.has_avx and lanes >= 8:
        return _call("x86.avx512.pmaddw.d.512" if lanes == 16 else "x86.avx2.pmadd.wd", lanes, *pairs)
    products = pairs[0].change("sext", INT32) * pairs[1].change("sext", INT32)
    return products.shuffle(range(0, 2 * lanes, 2)) + products.shuffle(range(1, 2 * lanes, 2))


def add_short_products(dot: Dot, total: Value, x: Value, weights: Value) -> Value:
    """`total + x * weights` for int32 that fit in 16 bits. The upper halves of `weights` have been cleared."""
    if not total.code.isa.has_avx or total.lanes < 8:
        return total + x * (weights << 16 >> 16)
    if dot == dots.PLAIN:
        return _in_order(total + _pair_sums(x, weights))
    total.code.features.update((*dot.features, "fast-dpwssd"))  # Or LLVM would split the instruction in two.
    return _call(f"x86.avx512.vpdpwssd.{32 * total.lanes}", total.lanes, total, x, weights)


def nearest(x: Value, low: Value, high: Value) -> Value:
    """The nearest int32 after a clip, which takes NaN to `low`. The bounds are below 2 ** 22."""
    clipped = (x > low).select(x, low)
    clipped = (clipped < high).select(clipped, high)
    return (clipped + _NEAREST_BIAS).bits_as(INT32) - _NEAREST_BIAS_BITS
