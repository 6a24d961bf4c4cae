"""Arithmetic on sizes, and on integers that are read from tensors.

A size is a Python number when the method is lowered. An integer from a tensor, such as a language model's position,
stays a tensor of rank 0, so that a new position needs no new plan and no trip to the host. It is read back only
for a call that needs a Python number, as one does whose result it sizes.
"""

from collections.abc import Sequence

from devfw.frontends.pte.builder import Builder
from devfw.ir import Node
from devfw.ir.dtypes import FLOATS, INT64, INTEGERS
from devfw.lowering.deferred import ITEM
from devfw.program import Argument, Ref, walk

_ARITHMETIC = {"add": "add", "sub": "sub", "mul": "mul", "mod": "remainder"}
_COMPARISONS = ("eq", "lt", "le", "gt", "ge")

# ExecuTorch's name for each operator, and the call that does it on sizes.
ON_SIZES = {
    **{name: f"operator.{name}" for name in (*_ARITHMETIC, *_COMPARISONS, "truediv", "floordiv", "neg")},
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


def _read(builder: Builder, value: Argument) -> Argument:
    """`value`, with a Python number in the place of each one that is held as a tensor."""
    return walk.substituted(value, lambda x: builder.call_like([1], ITEM, x)[0] if from_data(builder, x) else x)


def as_taken_by(builder: Builder, op: str, args: Sequence[Argument]) -> Sequence[Argument]:
    """Pointwise ops and ExecuTorch's own take a tensor for a number."""
    takes_tensors = not op.startswith("aten.") or op.endswith((".Scalar", ".Scalar_mode"))
    return args if takes_tensors else [_read(builder, arg) for arg in args]


def _as_tensor(builder: Builder, value: Argument) -> Argument:
    if isinstance(builder.example(value), Node):
        return value
    return builder.call("aten.scalar_tensor.default", value, INT64, None, None, None)


def _is_float(example: object) -> bool:
    return example.dtype in FLOATS if isinstance(example, Node) else isinstance(example, float)


def compute(builder: Builder, name: str, args: Sequence[Argument]) -> Argument:
    """One of the operators in `ON_SIZES`. Python's floats are wider than many devices', so they stay on the host."""
    dependent = [from_data(builder, arg) for arg in args]
    if not any(isinstance(arg, Ref) for arg in args) and not any(dependent):
        with builder.block():  # Numbers that never change leave no call.
            folded: Argument = builder.example(builder.call(ON_SIZES[name], *args))
        return folded
    on_host = (
        name not in _ON_TENSORS or builder.is_unknown(tuple(args)) or any(map(_is_float, builder.example(tuple(args))))
    )
    if on_host or not any(dependent):
        return builder.call_declared([1], ON_SIZES[name], *(_read(builder, arg) for arg in args))[0]
    alpha = (1,) if name in ("add", "sub") else ()
    result = _track(builder, builder.call(_ON_TENSORS[name], *(_as_tensor(builder, arg) for arg in args), *alpha))
    if alpha and (dependent == [True, False] or (name == "add" and dependent == [False, True])):
        moving, size = args if dependent[0] else reversed(args)
        base, offset = builder.offsets[moving]
        builder.offsets[result] = base, compute(builder, name, (offset, size))
    return result


def _positions(builder: Builder, start: Argument, end: Argument, step: Argument) -> Argument:
    """`arange(start, end, step)` if data moves the range but cannot change its length, or else None."""
    first, last = builder.offsets.get(start), builder.offsets.get(end)
    if first is None or last is None or first[0] != last[0] or from_data(builder, step):
        return None
    length = compute(builder, "sub", (last[1], first[1]))
    steps = builder.call("aten.arange.start_step", 0, length, step, INT64, None, None, None)
    return builder.call("aten.add.Tensor", steps, start, 1)


def call_at_position(builder: Builder, op: str, args: Sequence[Argument]) -> Argument:
    """Stand in for a call that takes a position from data and can leave it on the device, or else give None."""
    if builder.is_unknown(tuple(args)) or not any(from_data(builder, arg) for arg in args):
        return None
    match op, args:
        case "aten.slice.Tensor", [x, axis, start, end, step] if places := _positions(builder, start, end, step):
            return builder.call("aten.index_select.default", x, axis, places)
        case "aten.slice_scatter.default", [x, source, int(axis), start, end, step] if places := _positions(
            builder, start, end, step
        ):
            indices = (*[None] * (axis % max(builder.node(x).ndim, 1)), places)
            return builder.call("aten.index_put.default", x, indices, source, False)
        case "aten.select.int", [x, int(axis), index]:
            indices = (*[None] * (axis % max(builder.node(x).ndim, 1)), index)
            return builder.call("aten.index.Tensor", x, indices)
        case "aten.arange.start_step", [start, end, step, *_]:
            return _positions(builder, start, end, step)
        case "aten.scalar_tensor.default", [number, *_]:
            return number
    return None
