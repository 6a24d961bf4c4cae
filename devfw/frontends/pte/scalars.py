"""Arithmetic on sizes, and on integers that are read from tensors.

A size is a Python number when the method is lowered. An integer from a tensor, such as a language model's position,
stays a tensor of rank 0, so that a new position needs no new plan and no trip to the host.
"""

from collections.abc import Sequence

from devfw.errors import Unsupported
from devfw.frontends.pte.builder import Builder
from devfw.ir import Node
from devfw.ir.dtypes import FLOAT64, INT64, INTEGERS
from devfw.program import Argument, Ref

_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "mod": "remainder"}
_COMPARISONS = ("eq", "lt", "le", "gt", "ge")

# ExecuTorch's name for each operator, and the call that does it on sizes.
ON_SIZES = {
    **{name: f"operator.{name}" for name in (*_ARITHMETIC, *_COMPARISONS, "floordiv", "neg")},
    **{name: f"operator.{name}" for name in ("ceil", "trunc", "round")},
    **{f"sym_{name}": f"operator.{name}" for name in ("float", "int", "max", "min", "ite")},
    "sym_not": "operator.not_",
}
_ON_TENSORS = {
    **{name: f"aten.{aten}.Tensor" for name, aten in _ARITHMETIC.items()},
    **{name: f"aten.{name}.Tensor" for name in _COMPARISONS},
    "floordiv": "aten.floor_divide.default",
    "neg": "aten.neg.default",
    "sym_not": "aten.logical_not.default",
    "sym_max": "aten.maximum.default",
    "sym_min": "aten.minimum.default",
    "sym_ite": "aten.where.self",
}


def from_data(builder: Builder, value: Argument) -> bool:
    """Whether a number depends on the data in a tensor."""
    return value in builder.offsets


def _track(builder: Builder, value: Argument) -> Argument:
    builder.offsets[value] = value, 0
    return value


def item(builder: Builder, x: Argument) -> Argument:
    """The one element of `x`."""
    number = builder.reshape(x, ())
    return _track(builder, builder.cast(number, INT64) if builder.node(x).dtype in INTEGERS else number)


def _as_tensor(builder: Builder, value: Argument) -> Argument:
    example = builder.example(value)
    if isinstance(example, Node):
        return value
    dtype = FLOAT64 if isinstance(example, float) else INT64
    return builder.call("aten.scalar_tensor.default", value, dtype, None, None, None)


def compute(builder: Builder, name: str, args: Sequence[Argument]) -> Argument:
    """One of the operators in `ON_SIZES`."""
    dependent = [from_data(builder, arg) for arg in args]
    if not any(dependent):
        if any(isinstance(arg, Ref) for arg in args):
            return builder.call(ON_SIZES[name], *args)
        with builder.block():  # Numbers that never change leave no call, and so a loop's counter is known.
            folded: Argument = builder.example(builder.call(ON_SIZES[name], *args))
        return folded
    if name not in _ON_TENSORS:
        raise Unsupported(f"devfw cannot apply {name} to a number that is read from a tensor")
    alpha = (1,) if name in ("add", "sub") else ()
    result = _track(builder, builder.call(_ON_TENSORS[name], *(_as_tensor(builder, arg) for arg in args), *alpha))
    if alpha and (dependent == [True, False] or (name == "add" and dependent == [False, True])):
        moving, size = args if dependent[0] else reversed(args)
        base, offset = builder.offsets[moving]
        builder.offsets[result] = base, compute(builder, name, (offset, size))
    return result


def _positions(builder: Builder, op: str, start: Argument, end: Argument, step: Argument) -> Argument:
    """`arange(start, end, step)`, where data moves the range but cannot change its length."""
    first, last = builder.offsets.get(start), builder.offsets.get(end)
    if first is None or last is None or first[0] != last[0]:
        raise Unsupported(f"the shape that {op} gives depends on the data in a tensor, which devfw cannot run")
    length = compute(builder, "sub", (last[1], first[1]))
    steps = builder.call("aten.arange.start_step", 0, length, step, INT64, None, None, None)
    return builder.call("aten.add.Tensor", steps, start, 1)


def call_at_position(builder: Builder, op: str, args: Sequence[Argument]) -> Argument:
    """Stand in for a call that takes a position from data, or give None if the call can be made as it is."""
    if not any(from_data(builder, arg) for arg in args):
        if any(from_data(builder, size) for arg in args if isinstance(arg, tuple) for size in arg):
            raise Unsupported(f"the shape that {op} gives depends on the data in a tensor, which devfw cannot run")
        return None
    match op, args:
        case "aten.slice.Tensor", [x, axis, start, end, step]:
            return builder.call("aten.index_select.default", x, axis, _positions(builder, op, start, end, step))
        case "aten.slice_scatter.default", [x, source, int(axis), start, end, step]:
            indices = (*[None] * (axis % max(builder.node(x).ndim, 1)), _positions(builder, op, start, end, step))
            return builder.call("aten.index_put.default", x, indices, source, False)
        case "aten.select.int", [x, int(axis), index]:
            indices = (*[None] * (axis % max(builder.node(x).ndim, 1)), index)
            return builder.call("aten.index.Tensor", x, indices)
        case "aten.arange.start_step", [start, end, step, *_]:
            return _positions(builder, op, start, end, step)
        case "aten.scalar_tensor.default", [number, *_]:
            return number
    return None
