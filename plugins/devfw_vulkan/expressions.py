"""From fused expressions to the bodies of hooks: calls into shaders/lib."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from devfw.ir.dtypes import BY_NAME, FLOAT16, FLOAT32, INT64, DType
from devfw.kit import Buffer, Expr, IndexCheck, Layout, Write, places, varies, walk
from devfw_vulkan.launch import FAULT_FLAG, Hook, Launch, float_bits
from devfw_vulkan.linker import FIRST_CALL, Operand, Value

_INDEX: Value = (0,)
_RESULT: Value = (1,)
_STEP: Value = (1,)


@dataclass(eq=False)
class Codes(Buffer):
    """Quantized weights. Offsets count codes, and a load gives a code's signed value as a float."""

    bits: int = 8


def storage(buffer: Buffer) -> str:
    return f"codes{buffer.bits}" if isinstance(buffer, Codes) else _NAMES[buffer.dtype]


_NAMES = {dtype: name for name, dtype in BY_NAME.items()}  # Asking numpy for a name is slow.


def rewritten(roots: Sequence[Expr], change: Callable[[Expr], Expr]) -> list[Expr]:
    """`change` gets each expression once, with its arguments already changed."""
    new: dict[Expr, Expr] = {}
    for expr in walk(roots):
        new[expr] = change(dataclasses.replace(expr, args=tuple(new[arg] for arg in expr.args)))
    return [new[root] for root in roots]


def _is_one(expr: Expr) -> bool:
    return expr.op == "literal" and expr.value == 1


def _added_to_one(expr: Expr, op: str) -> Expr | None:
    """`x`, if `expr` is `1 + op(x)`."""
    for one, other in itertools.permutations(expr.args) if expr.op == "add" else ():
        if other.op == op and _is_one(one):
            return other.args[0]
    return None


def _negated_logit(expr: Expr) -> Expr | None:
    """`-x`, if `expr` is the sigmoid or the SiLU of `x`."""
    found = _added_to_one(expr.args[1], "exp") if expr.op == "div" else None
    return found if found and (_is_one(expr.args[0]) or (found.op, found.args) == ("neg", expr.args[:1])) else None


class Lanes:
    """Evaluates expressions at `width` neighbouring indices, the first of which is a multiple of `width`."""

    def __init__(self, hook: Hook, width: int, index: Value = _INDEX, stepping: Stepping | None = None) -> None:
        self._hook, self._call, self._width, self._index, self._stepping = hook, hook.call, width, index, stepping
        self._values: dict[tuple[Expr, int], Value] = {}
        self.results: list[Value] = []

    def convert(self, value: Value, have: DType, want: DType) -> Value:
        return value if have == want else self._call(f"{_NAMES[want]}_from_{_NAMES[have]}", value)

    def value(self, expr: Expr, lane: int) -> Value:
        if (expr, lane) not in self._values:
            self._values[expr, lane] = self._evaluate(expr, lane)
        return self._values[expr, lane]

    def _evaluate(self, expr: Expr, lane: int) -> Value:
        if expr.op == "load":
            return self._load(expr, lane)
        if expr.op == "result":
            return self.results[lane if expr.value is None else expr.value]  # See gates.py.
        if expr.op == "literal":
            return self._literal(expr)
        if x := _added_to_one(expr, "erf"):
            return self._call("one_plus_erf", self.value(x, lane))
        if x := _negated_logit(expr):
            share = self._call("falling_sigmoid", self.value(x, lane))
            return self._call("mul_float32", self.value(expr.args[0], lane), share)
        args = [self.value(arg, lane) for arg in expr.args]
        if expr.op == "cast":
            return self.convert(args[0], expr.args[0].dtype, expr.dtype)
        return self._call(f"{expr.op}_{_NAMES[expr.value if expr.op == 'narrow' else expr.args[-1].dtype]}", *args)

    def _literal(self, expr: Expr) -> Value:
        # An integer is often a size, which varies between calls. A float rarely is, and the driver gains by seeing it.
        if expr.dtype == FLOAT32:
            return self._call("literal_float32", float_bits(expr.value))
        low = self._hook.number(expr, expr.value if varies(expr.value) else int(expr.value))
        if expr.dtype == INT64:
            return self._call("pair", low, self._hook.number((expr, "high"), expr.value >> 32))
        return self._call(f"literal_{_NAMES[expr.dtype]}", low)

    def _plus(self, value: Operand, count: int) -> Operand:
        return self._call("multiply_add", count, 1, value) if count else value

    def _offset_at(self, layout: Layout, index: Operand) -> Operand:
        hook = self._hook
        offset: Operand = hook.number(layout, layout.offset) if layout.offset else 0
        slowest = next((at for at, (_, stride) in enumerate(layout.dims) if stride), len(layout.dims))
        for at in range(len(layout.dims) - 1, slowest - 1, -1):
            (size, stride), digit = layout.dims[at], index
            if at:
                divisor = hook.divisor(("divisor", size), size)
                index = self._call("divide", digit, divisor)
                digit = self._call("remainder", digit, index, divisor)
            if stride:
                step = 1 if stride == 1 else hook.number(layout.dims[at:], stride)
                offset = digit if (step, offset) == (1, 0) else self._call("multiply_add", digit, step, offset)
        if self._stepping and (stride := self._stepping.stride(layout) or 0):
            offset = self._call(
                "multiply_add", _STEP, 1 if stride == 1 else hook.number((layout, "step"), stride), offset
            )
        return offset

    def offset(self, layout: Layout, lane: int = 0) -> Operand:
        for run in (8, 4):
            if run <= self._width and (layout.is_uniform(run) or layout.is_vector(run)):
                start = self._offset_at(layout, self._plus(self._index, lane - lane % run))
                return start if layout.is_uniform(run) else self._plus(start, lane % run)
        return self._offset_at(layout, self._plus(self._index, lane))

    def indexed(self, use: str, offset: Operand, index: Expr, lane: int, check: IndexCheck, stride: int) -> Value:
        """`offset` moved by a checked index from the data. `use` is load or store."""
        hook = self._hook
        position = self.convert(self.value(index, lane), index.dtype, INT64)
        size, code = hook.number((index, check, "size"), check.size), hook.number((index, check), check)
        valid = self._call("index_is_valid", position, size, hook.address(FAULT_FLAG), code)
        return self._call(f"{use}_offset", valid, position, hook.number((index, check, stride), stride), offset)

    def is_quad(self, buffer: Buffer, layout: Layout, lane: int, index: Expr | None, stride: int) -> bool:
        """Whether the four lanes around `lane` are one aligned vector in memory."""
        if self._width < 4 or buffer.dtype == INT64 or not layout.is_vector(4):
            return False
        first = lane - lane % 4
        return index is None or (stride % 4 == 0 and len({self.value(index, first + i) for i in range(4)}) == 1)

    def _load(self, expr: Expr, lane: int) -> Value:
        assert expr.place is not None
        (buffer, layout), index = expr.place, expr.args[0] if expr.args else None
        size, stride = expr.value or (0, 0)
        quad = expr.dtype == FLOAT32 and self.is_quad(buffer, layout, lane, index, stride)
        first = lane - lane % 4 if quad else lane
        offset = self.offset(layout, first)
        if index:
            offset = self.indexed("load", offset, index, first, IndexCheck(expr.source, size), stride)
        loaded = self._call(f"load{'4' * quad}_{storage(buffer)}", self._hook.address(buffer), offset)
        return self._call("lane", loaded, lane % 4) if quad else loaded

    def store(self, buffer: Buffer, offsets: Sequence[Operand], values: Sequence[Value]) -> None:
        """One offset with four values is a vector."""
        address = self._hook.address(buffer)
        if len(offsets) < len(values):
            is_native = buffer.dtype == FLOAT16 and self._hook.device.family.packs_halves
            self._hook.effect(f"store4_{'native_' * is_native}{storage(buffer)}", address, offsets[0], *values)
        else:
            for offset, value in zip(offsets, values, strict=True):
                self._hook.effect(f"store_{storage(buffer)}", address, offset, value)

    def evaluate(self, writes: Sequence[Write]) -> list[list[Value]]:
        return [[self.value(write.value, lane) for lane in range(self._width)] for write in writes]

    def write(self, writes: Sequence[Write]) -> None:
        # Every load comes before the first store, so that they all wait for memory together.
        for ((buffer, layout), _), lanes in zip(writes, self.evaluate(writes), strict=True):
            kept = lanes[:1] if layout.is_uniform(self._width) else lanes
            count = 1 if self.is_quad(buffer, layout, 0, None, 0) else len(kept)
            self.store(buffer, [self.offset(layout, lane) for lane in range(count)], kept)


class Stepping(NamedTuple):
    """A hook's second parameter counts along the middle axis of `shape`, and its index is at the start of that."""

    shape: tuple[int, int, int]

    def stride(self, layout: Layout) -> int | None:
        axes = layout.split(self.shape)
        return None if axes is None or len(axes[1]) > 1 else axes[1][0][1] if axes[1] else 0

    def suits(self, expr: Expr) -> bool:
        return all(self.stride(place.layout) is not None for place in places([expr]))


def _finish(hook: Hook, value: Value, dtype: DType) -> None:
    """Make `value` the hook's result, which must come from its last call."""
    if value != (FIRST_CALL + len(hook.calls) - 1,):
        hook.effect(f"where_{_NAMES[dtype]}", hook.call("literal_bool", 1), value, value)


def read_scalar(launch: Launch, name: str, expr: Expr, dtype: DType, stepping: Stepping | None = None) -> None:
    lanes = Lanes(hook := launch.hook(name), 1, stepping=stepping)
    _finish(hook, lanes.convert(lanes.value(expr, 0), expr.dtype, dtype), dtype)


def read_quad(launch: Launch, name: str, expr: Expr, width: int = 4) -> None:
    lanes = Lanes(hook := launch.hook(name), width)
    hook.effect("quad", *(lanes.value(expr, lane % width) for lane in range(4)))


def read_raw_chunk(launch: Launch, name: str, expr: Expr, elements: int, stepping: Stepping | None = None) -> None:
    """The 16 bytes, of `elements` elements, that a plain vector load starts at."""
    assert expr.plain is not None
    hook = launch.hook(name)
    offset = Lanes(hook, 1, stepping=stepping).offset(expr.plain.layout)
    hook.effect("load_chunk", hook.address(expr.plain.buffer), offset, elements)


def read_chunk(
    launch: Launch, name: str, expr: Expr, dtype: DType, *, whole: bool, stepping: Stepping | None = None
) -> None:
    """Sixteen bytes of `dtype` (float32 or float16), or unless `whole` one element."""
    elements, place = 16 // dtype.itemsize, expr.plain
    if whole and place and storage(place.buffer) == _NAMES[dtype] and place.layout.is_vector(elements):
        read_raw_chunk(launch, name, expr, elements, stepping)
        return
    if expr.op == "narrow" and expr.value == dtype:
        expr = expr.args[0]  # Packing rounds.
    lanes = Lanes(hook := launch.hook(name), elements if whole else 1, stepping=stepping)
    values = [lanes.value(expr, lane) for lane in range(elements if whole else 1)]
    values += [hook.call("literal_float32", 0)] * (elements - len(values))
    if dtype == FLOAT16:
        hook.effect("chunk_of_words", *(hook.call("pack_float16", *values[i : i + 2]) for i in range(0, 8, 2)))
    else:
        hook.effect("chunk_of_floats", *values)


def write_quad(launch: Launch, name: str, writes: Sequence[Write], width: int) -> None:
    """A hook of an index and, unless the kernel is a map, a vec4 of results."""
    lanes = Lanes(hook := launch.hook(name), width)
    if name == "write":
        lanes.results = [hook.call("lane", _RESULT, lane) for lane in range(width)]
    lanes.write(writes)


def write_four_quads(launch: Launch, name: str, writes: Sequence[Write]) -> None:
    """A hook of four indices and a mat4 of results. All their loads wait for memory together."""
    hook = launch.hook(name)
    quads = [Lanes(hook, 4, hook.call("index_of_quad", _INDEX, at)) for at in range(4)]
    for at, lanes in enumerate(quads):
        lanes.results = [hook.call("lane_of_quad", _RESULT, at, lane) for lane in range(4)]
        lanes.evaluate(writes)
    for lanes in quads:
        lanes.write(writes)


def write_scalar(launch: Launch, name: str, writes: Sequence[Write], given: DType, result: DType) -> None:
    """A hook of an index and one value of type `given`, which stands for a result of type `result`."""
    lanes = Lanes(launch.hook(name), 1)
    lanes.results = [lanes.convert(_RESULT, given, result)]
    lanes.write(writes)
