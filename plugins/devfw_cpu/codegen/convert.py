"""Casts between all the scalar types, with the meaning of `devfw.ir.dtypes.convert`."""

from devfw.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, HALVES, INT32, INT64, UINT8, DType
from devfw_cpu.codegen.values import Value, type_name
from devfw_cpu.isa import architecture

_SIGN = -(2**31)
_INFINITY = 0x7F800000
_REBIAS = (127 - 15) << 23  # Moves an exponent between float16's bias and float32's.


def convert(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    if x.dtype in HALVES:
        return convert(_from_float16(x) if x.dtype == FLOAT16 else _from_bfloat16(x), dtype)
    if dtype == BOOL:
        return x.nonzero()
    if dtype in HALVES:
        single = convert(x, FLOAT32)
        return _to_float16(single) if dtype == FLOAT16 else _to_bfloat16(single)
    unsigned = x.dtype in (BOOL, UINT8)
    if dtype in (FLOAT32, FLOAT64):
        if x.is_real:
            return x.change("fpext" if dtype == FLOAT64 else "fptrunc", dtype)
        return (convert(x, INT32) if x.dtype.itemsize < 4 else x).change("sitofp", dtype)
    if x.is_real:
        return convert(_truncate(x), dtype)
    if x.dtype == BOOL or dtype.itemsize > x.dtype.itemsize:
        return x.change("zext" if unsigned else "sext", dtype)
    return x.change("trunc" if dtype.itemsize < x.dtype.itemsize else "bitcast", dtype)


def _truncate(x: Value) -> Value:
    """LLVM leaves the result undefined for a number out of range. This gives the processor's own, as numpy does."""
    if architecture() == "aarch64":  # The nearest integer, and 0 for NaN.
        vector = f"v{x.lanes}" if x.lanes > 1 else ""
        name = f"llvm.fptosi.sat.{vector}i64.{vector}f{x.dtype.itemsize * 8}"
        return x.code.pure(x.code.declare(name, type_name(INT64, x.lanes), [x]), INT64, x.lanes, x)
    fits = x.intrinsic("fabs") < 2.0**63
    return fits.select(x, -(2.0**63)).change("fptosi", INT64)


def _from_bfloat16(x: Value) -> Value:
    return (x.change("zext", INT32) << 16).bits_as(FLOAT32)


def _to_bfloat16(x: Value) -> Value:
    bits = x.bits_as(INT32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return x.is_nan().select(0x7FC0, rounded).change("trunc", BFLOAT16)


def _half_type(x: Value) -> str:
    return "half" if x.lanes == 1 else f"<{x.lanes} x half>"


def _from_float16(x: Value) -> Value:
    code = x.code
    if code.isa.converts_halves:
        half = code.pure(f"bitcast {x} to {_half_type(x)}", FLOAT16, x.lanes, x)
        single = code.constant(0, FLOAT32, x.lanes).type
        return code.pure(f"fpext {_half_type(x)} {half.name} to {single}", FLOAT32, x.lanes, half)
    bits = x.change("sext", INT32)
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + _REBIAS
    subnormal = (magnitude.change("sitofp", FLOAT32) * 2.0**-24).bits_as(INT32)
    unsigned = (magnitude < 0x400).select(subnormal, (magnitude < 0x7C00).select(normal, normal | _INFINITY))
    return (unsigned | (bits & _SIGN)).bits_as(FLOAT32)


def _to_float16(x: Value) -> Value:
    code = x.code
    if code.isa.converts_halves:
        half = code.pure(f"fptrunc {x} to {_half_type(x)}", FLOAT16, x.lanes, x)
        return code.pure(f"bitcast {_half_type(x)} {half.name} to {half.type}", FLOAT16, x.lanes, half)
    size = x.intrinsic("fabs")
    bits = size.bits_as(INT32)
    normal = (bits - _REBIAS + 0xFFF + ((bits >> 13) & 1)) >> 13
    # Beside 0.5, float32 has the spacing of float16's subnormals, so the addition does the rounding.
    subnormal = (size + 0.5).bits_as(INT32) - 0x3F000000
    finite = (size < 2.0**-14).select(subnormal, normal.at_most(0x7C00))
    return (x.is_nan().select(0x7E00, finite) | ((x.bits_as(INT32) >> 16) & 0x8000)).change("trunc", FLOAT16)
