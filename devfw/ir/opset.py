"""The closed set of ops. `devfw.ir.ops` documents each one, and `devfw.ir.meaning` defines it in numpy."""

from devfw.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64

VERSION = 1

_FLOAT = frozenset({FLOAT32, FLOAT64})
_INTEGER = frozenset({INT32, INT64})
_NUMBER = _FLOAT | _INTEGER
_BITS = _INTEGER | {BOOL}

# Each pointwise op, with the operand types that it takes.
UNARY = {
    **dict.fromkeys(("neg", "abs"), _NUMBER),
    **dict.fromkeys(("floor", "round", "trunc", "sqrt", "exp", "expm1", "log", "log1p"), _FLOAT),
    **dict.fromkeys(("sin", "cos", "tanh", "erf", "isnan"), _FLOAT),
    "not": _BITS,
}
BINARY = {
    **dict.fromkeys(("add", "sub", "mul", "div", "rem", "pow", "maximum", "minimum", "lt", "le"), _NUMBER),
    **dict.fromkeys(("and", "or", "xor"), _BITS),
    **dict.fromkeys(("shl", "shr"), _INTEGER),
    "atan2": _FLOAT,
    "eq": _NUMBER | {BOOL},
}
PREDICATES = frozenset({"isnan", "eq", "lt", "le"})

POINTWISE = frozenset({*UNARY, *BINARY, "where", "cast"})
VIEWS = frozenset({"reshape", "permute", "expand", "slice"})
MOVES = frozenset({"concat", "pad", "gather", "gather_elements", "scatter"})
ROW_OPS = frozenset({"reduce", "scan", "argsort", "softmax", "norm"})
HEAVY = frozenset({"matmul", "conv", "pool", "attention"})

# The version of the set in which each op arrived. A plugin is never given an op newer than itself.
SINCE = dict.fromkeys(("input", "constant", *POINTWISE, *VIEWS, *MOVES, *ROW_OPS, *HEAVY), 1)
