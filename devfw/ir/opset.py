"""The closed set of ops. `devfw.ir.ops` documents each one, and `devfw.ir.meaning` defines it in numpy."""

from collections.abc import Container, Iterator, Mapping

from devfw.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8
from devfw.ir.node import Node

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

# "size" gives the int64 in its attribute `value`, which varies. Only a backend with the hook `resize` meets it.

# The version of the set in which each op arrived. A plugin is never given a node that is newer than itself.
SINCE = dict.fromkeys(("input", "constant", "size", *POINTWISE, *VIEWS, *MOVES, *ROW_OPS, *HEAVY), 1)

# Likewise for what a node may hold. What is not listed is as new as `VERSION`, so an omission reaches no older plugin.
# A node leaves out a new attribute where it has no effect. An attribute that names a choice is listed with each choice.
_STORED = _NUMBER | {BOOL, UINT8, INT8, INT16, FLOAT16, BFLOAT16}
_SLIDING = ("stride", "padding", "dilation")
_ATTRIBUTES = {
    1: {
        "size": ("value",),
        "permute": ("axes",),
        "slice": ("axis", "start", "step"),
        "pad": ("widths", "value"),
        **dict.fromkeys(("concat", "gather", "gather_elements"), ("axis",)),
        "scatter": ("axis", "unique", *(f"combine={way}" for way in ("replace", "add", "mul", "maximum", "minimum"))),
        "reduce": tuple(f"kind={kind}" for kind in ("sum", "prod", "max", "min", "argmax", "argmin")),
        "scan": tuple(f"kind={kind}" for kind in ("sum", "prod", "max", "min")),
        "argsort": ("descending",),
        "softmax": ("log",),
        "norm": ("eps", "center"),
        "conv": (*_SLIDING, "groups"),
        "pool": (*_SLIDING, "window", "kind=max", "kind=sum", "kind=argmax"),
        "attention": ("scale", "softcap", "extras=mask", "extras=limit"),
    }
}
_TYPES = {
    1: {
        **{op: types | {BOOL} if op in PREDICATES else types for op, types in (UNARY | BINARY).items()},
        **dict.fromkeys(("cast", *VIEWS, *MOVES), _STORED),
        "size": {INT64},
        "where": _NUMBER | {BOOL},
        **dict.fromkeys(("reduce", "scan", "argsort", "pool"), _NUMBER),
        **dict.fromkeys(("softmax", "norm"), _FLOAT),
        **dict.fromkeys(("matmul", "conv"), _STORED - {BOOL}),
        "attention": _FLOAT | {FLOAT16, BFLOAT16, INT32},
    }
}


def since(node: Node) -> tuple[int, str]:
    """The first version of the set that has all that `node` uses, and the newest of those things."""
    found = [(SINCE[node.op], node.op)]
    for name in _attribute_names(node):
        found.append((_arrival(_ATTRIBUTES, node.op, name), f"{node.op} with {name}"))
    for dtype in {x.dtype for x in (node, *node.inputs)}:
        found.append((_arrival(_TYPES, node.op, dtype), f"{node.op} on {dtype}"))
    return max(found, key=lambda entry: entry[0])


def _attribute_names(node: Node) -> Iterator[str]:
    for name, value in node.attrs.items():
        items = value if isinstance(value, tuple) else (value,)
        if all(isinstance(item, str) for item in items):
            yield from (f"{name}={item}" for item in items)
        else:
            yield name


def _arrival(tables: Mapping[int, Mapping[str, Container[object]]], op: str, feature: object) -> int:
    return min((version for version, table in tables.items() if feature in table.get(op, ())), default=VERSION)
