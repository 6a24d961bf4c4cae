"""Evaluating fused expressions, and storing their results, at a place in a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from devfw.ir.dtypes import BOOL, FLOATS, INT64
from devfw.kit import Expr, Place, Write, always, places, walk
from devfw_cpu.codegen import pointwise
from devfw_cpu.codegen.convert import convert
from devfw_cpu.codegen.values import Index, Pointer, Value, join
from devfw_cpu.kernels.step import Step
from devfw_cpu.memory import CACHE_LINE

_CHEAP_OPS = {"result", "literal", "add", "sub", "mul", "div", "maximum", "minimum"}
_CHEAP_LENGTH = 16

Dims = Sequence[tuple[int, int]]


class Cursor(NamedTuple):
    """`lanes` neighbours along `axis` of a row-major `shape`.

    Where `lanes` divides the axis, it also divides the coordinate.
    """

    shape: Sequence[int]
    coordinates: Sequence[Index]
    lanes: int = 1
    axis: int = -1


def digits(code: Step, index: Index, sizes: Sequence[int]) -> list[Index]:
    """The coordinates of a row-major index."""
    found = []
    for size in reversed(sizes[1:]):
        found.append(index % code.stride(size) if size > 1 else 0)
        index = index // code.stride(size)
    return [index, *reversed(found)] if sizes else []


def moved(code: Step, pointer: Pointer, index: Index, dims: Dims) -> Pointer:
    """`pointer`, after the move that (size, stride) `dims` give `index`."""
    for digit, (_, stride) in zip(digits(code, index, [size for size, _ in dims]), dims, strict=True):
        if stride and not (isinstance(digit, int) and digit == 0):
            pointer += digit * code.stride(stride)
    return pointer


def locate(code: Step, place: Place, at: Cursor) -> tuple[list[Pointer], bool]:
    """The address of each lane, or one for them all, and whether the lanes follow each other from that one."""
    start, axes = code.pointer(place.buffer, place.layout.offset), place.layout.split(at.shape)
    axis = at.axis % len(at.shape)
    if axes is None:
        units = [code.stride(math.prod(at.shape[after + 1 :])) for after in range(len(at.shape))]
        flat = sum(coordinate * unit for coordinate, unit in zip(at.coordinates, units, strict=True))
        return [moved(code, start, flat + lane * units[axis], place.layout.dims) for lane in range(at.lanes)], False
    for other, dims in enumerate(axes):
        if other != axis:
            start = moved(code, start, at.coordinates[other], dims)
    dims, position = axes[axis], at.coordinates[axis]
    if len(dims) > 1 and not always(dims[-1][0] % at.lanes, 0):
        return [moved(code, start, position + lane, dims) for lane in range(at.lanes)], False
    pointers, stride = [moved(code, start, position, dims)], dims[-1][1] if dims else 0
    if stride in (0, 1):
        return pointers, stride == 1
    return [pointers[0] + lane * code.stride(stride) for lane in range(at.lanes)], False


def _each_lane(pointers: list[Pointer], contiguous: bool, lanes: int) -> list[Pointer]:
    return pointers if len(pointers) == lanes else [pointers[0] + lane * contiguous for lane in range(lanes)]


def _along_row(code: Step, row: Pointer, index: Value) -> Value:
    """Indices that count up, as most of a padded or a rolled row's do, need one load."""
    is_run = index.equals(index.lane(0) + code.vector(range(index.lanes), INT64)).fold(Value.__and__)
    loaded = code.variable(code.constant(0, row.dtype, index.lanes))
    with code.when(is_run):
        loaded.value = (row + index.lane(0)).load(index.lanes)
    with code.when(~is_run):
        loaded.value = join([(row + index.lane(lane)).load() for lane in range(index.lanes)])
    return loaded.value


def _takes_every_other(place: Place, at: Cursor) -> bool:
    """As the parts of complex numbers and of rotary pairs do."""
    axes = place.layout.split(at.shape)
    dims = axes[at.axis] if axes and at.lanes > 2 else ()
    return bool(dims) and always(dims[-1][1], 2) and (len(dims) == 1 or always(dims[-1][0] % at.lanes, 0))


def _every_other(first: Pointer, lanes: int) -> Value:
    """The two loads overlap, so as not to pass the last element."""
    positions = [2 * lane + (2 * lane >= lanes) for lane in range(lanes)]
    return first.load(lanes).shuffle(positions, (first + (lanes - 1)).load(lanes))


def _load(code: Step, expr: Expr, at: Cursor, index: Value | None) -> Value:
    assert expr.place is not None
    pointers, contiguous = locate(code, expr.place, at)
    if index is None and _takes_every_other(expr.place, at):
        return convert(_every_other(pointers[0], at.lanes), expr.dtype)
    if index is not None:
        size, stride = expr.value
        move = code.checked(index, size, expr.source) * code.stride(stride)
        if move.lanes > 1 and len(pointers) == 1 and not contiguous and always(stride, 1):
            return convert(_along_row(code, pointers[0], move), expr.dtype)
        if move.lanes > 1:
            pointers, contiguous = _each_lane(pointers, contiguous, at.lanes), False
        pointers = [pointer + move.lane(lane) for lane, pointer in enumerate(pointers)]
    stored = pointers[0].load(at.lanes) if contiguous else join([pointer.load() for pointer in pointers])
    return convert(stored, expr.dtype)


def _pointwise(code: Step, expr: Expr, args: list[Value]) -> Value:
    number = expr.args[-1].value if expr.args[-1].op == "literal" else math.nan
    if expr.dtype in FLOATS and not math.isnan(number):
        if expr.op in pointwise.WITH_NUMBER:
            return pointwise.WITH_NUMBER[expr.op](*args)
        if expr.op == "pow" and number in pointwise.POWERS:
            return pointwise.POWERS[number](args[0])
    return pointwise.OPS[expr.op](*args)


def evaluate_all(code: Step, roots: Sequence[Expr], at: Cursor, result: Value | None = None) -> list[Value]:
    """The values of `roots`. One that is the same in every lane comes as a scalar."""
    values: dict[Expr, Value] = {}
    loaded: dict[Place, Value] = {}
    for expr in walk(roots):
        args = [values[arg] for arg in expr.args]
        if expr.op == "result":
            assert result is not None
            value = result
        elif expr.op == "literal":
            value = code.constant(expr.value, BOOL) if expr.dtype == BOOL else code.number(expr.value, expr.dtype, expr)
        elif expr.plain:
            if expr.plain not in loaded:
                loaded[expr.plain] = _load(code, expr, at, None)
            value = loaded[expr.plain]
        elif expr.op == "load":
            value = _load(code, expr, at, args[0])
        elif expr.op == "cast":
            value = convert(args[0], expr.dtype)
        elif expr.op == "narrow":
            value = convert(convert(args[0], expr.value), expr.dtype)
        else:
            value = _pointwise(code, expr, args)
        values[expr] = value
    return [values[root] for root in roots]


def evaluate(code: Step, expr: Expr, at: Cursor) -> Value:
    return evaluate_all(code, [expr], at)[0].splat(at.lanes)


def store(code: Step, place: Place, at: Cursor, value: Value) -> None:
    pointers, contiguous = locate(code, place, at)
    value = convert(value, place.buffer.dtype)
    if contiguous:
        pointers[0].store(value.splat(at.lanes))
    else:
        for lane, pointer in enumerate(pointers):
            pointer.store(value.lane(lane))


def finish(code: Step, writes: Sequence[Write], at: Cursor, result: Value | None = None) -> None:
    """Make a kernel's writes, given what its anchor has computed."""
    for write, value in zip(writes, evaluate_all(code, [write.value for write in writes], at, result), strict=True):
        store(code, write.place, at, value)


def touched(writes: Sequence[Write]) -> list[Place]:
    return list(dict.fromkeys([*places(write.value for write in writes), *(write.place for write in writes)]))


def prefetch(code: Step, writes: Sequence[Write], at: Cursor) -> None:
    """Ask for the cache lines that `finish` will touch, in the tensors that are as large as the result."""
    for place in touched(writes):
        if all(stride for _, stride in place.layout.dims):
            pointers, contiguous = locate(code, place, at)
            for lane in range(0, at.lanes if contiguous else 0, CACHE_LINE // place.buffer.dtype.itemsize):
                (pointers[0] + lane).prefetch()


def is_cheap(writes: Sequence[Write]) -> bool:
    """Whether an epilogue is short enough to be written out many times."""
    expressions = walk(write.value for write in writes)
    return len(expressions) <= _CHEAP_LENGTH and all(expr.op in _CHEAP_OPS or expr.plain for expr in expressions)
