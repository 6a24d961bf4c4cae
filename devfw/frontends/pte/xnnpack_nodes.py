"""Each kind of XNNPACK node, as calls.

XNNPACK's images are channels-last and ATen's are not, so permutes surround the calls on images. They cancel against
those of their neighbours when the method is lowered.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from devfw.errors import ProgramError, Unsupported
from devfw.frontends.pte.builder import Builder
from devfw.frontends.pte.xnnpack_values import Value
from devfw.ir.dtypes import FLOAT32, INT8
from devfw.program import Argument
from devfw.program.binary import Table

_NONE = 0xFFFFFFFF
_TRANSPOSE_RIGHT = 1
_SAME_PADDING = 4
_LEGACY_RESIZE = 4
_ALIGN_CORNERS = 8
_KEEP_DIMS = 64
_TO_CHANNELS_FIRST, _TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)

Results: TypeAlias = dict[int, Argument]  # By the slot that names the value written.


class Fields:
    """The fields of one node, by slot."""

    def __init__(
        self, table: Table, builder: Builder, read: Callable[[int], Argument], declared: Callable[[int], Value]
    ) -> None:
        self.table, self.builder, self._read, self._declared = table, builder, read, declared
        self.operands: list[Argument] = []

    def number(self, slot: int) -> int:
        return self.table.integer(slot, "I")

    def pair(self, slot: int) -> tuple[int, int]:
        return self.number(slot), self.number(slot + 1)

    def declared(self, slot: int) -> Value:
        return self._declared(self.number(slot))

    def dims(self, slot: int) -> tuple[int, ...]:
        return self.declared(slot).dims

    def tensor(self, slot: int) -> Argument:
        self.operands.append(self._read(self.number(slot)))
        return self.operands[-1]

    def like(self, slot: int, x: Argument) -> Argument:
        """An optional tensor, in the type of `x`: a graph of halves keeps some weights as floats."""
        return None if self.number(slot) == _NONE else self.builder.cast(self.tensor(slot), self.builder.node(x).dtype)

    def image(self, slot: int) -> Argument:
        return self.builder.permute(self.tensor(slot), _TO_CHANNELS_FIRST)

    def call_on_image(self, op: str, *args: Argument) -> Argument:
        return self.builder.permute(self.builder.call(op, *args), _TO_CHANNELS_LAST)

    def padding(self, flags_slot: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """(top, bottom) and (left, right)."""
        if self.number(flags_slot) & _SAME_PADDING:
            raise Unsupported("devfw lacks XNNPACK's TensorFlow padding, which ExecuTorch does not write")
        top, right, bottom, left = map(self.number, range(4))
        return (top, bottom), (left, right)


Lift: TypeAlias = Callable[[Fields], Results]


@dataclass(frozen=True)
class Kind:
    lift: Lift
    only_moves: bool = False  # Each element of the result is one of its operands'.


def _unary(op: str, *rest: Argument) -> Kind:
    return Kind(lambda node: {1: node.builder.call(op, node.tensor(0), *rest)})


def _binary(op: str, *rest: Argument) -> Kind:
    return Kind(lambda node: {2: node.builder.call(op, node.tensor(0), node.tensor(1), *rest)})


def _with_slope(op: str, *rest: Argument) -> Kind:
    return Kind(lambda node: {2: node.builder.call(op, node.tensor(1), node.table.real(0, "f"), *rest)})


def _prelu(node: Fields) -> Results:
    """Unlike ATen's, its slope broadcasts from the last axis."""
    call, x = node.builder.call, node.tensor(0)
    return {2: call("aten.where.self", call("aten.gt.Scalar", x, 0), x, call("aten.mul.Tensor", x, node.like(1, x)))}


def _fully_connected(node: Fields) -> Results:
    x = node.tensor(0)
    has_byte_factors = node.declared(0).is_dynamically_quantized and node.declared(1).dtype == INT8
    if has_byte_factors and node.builder.node(x).dtype == FLOAT32:
        x = node.builder.call("xnnpack.round_rows.default", x)
    weight = node.like(1, x)
    if node.number(4) & _TRANSPOSE_RIGHT:
        weight = node.builder.permute(weight, (1, 0))
    return {3: node.builder.call("aten.linear.default", x, weight, node.like(2, x))}


def _batch_matmul(node: Fields) -> Results:
    left = node.tensor(0)
    right = node.like(1, left)
    if node.number(3) & _TRANSPOSE_RIGHT:
        right = node.builder.call("aten.transpose.int", right, -1, -2)
    return {2: node.builder.call("aten.matmul.default", left, right)}


def _attention(node: Fields) -> Results:
    call, q, k, v = node.builder.call, node.tensor(0), node.tensor(1), node.tensor(2)
    if node.builder.node(k).ndim < node.builder.node(q).ndim:  # One key head serves every query head.
        k, v = (call("aten.unsqueeze.default", x, -3) for x in (k, v))
    scaled = call("aten.mul.Tensor", q, node.like(3, q))
    scores = call("aten.matmul.default", scaled, call("aten.transpose.int", k, -1, -2))
    if (mask := node.like(4, q)) is not None:
        scores = call("aten.add.Tensor", scores, mask, 1)
    return {5: call("aten.matmul.default", call("aten._softmax.default", scores, -1, False), v)}


def _convolve(node: Fields, x: Argument, weight: Argument, *, transposed: bool = False) -> Results:
    rows, columns = node.padding(19)
    padding = rows[0], columns[0]
    if padding != (rows[1], columns[1]):
        if transposed:
            raise Unsupported("devfw lacks XNNPACK's transposed convolution with uneven padding")
        x, padding = node.builder.call("aten.constant_pad_nd.default", x, (*columns, *rows), 0), (0, 0)
    settings = node.pair(6), padding, node.pair(8), transposed, node.pair(13), node.number(12)
    return {18: node.call_on_image("aten.convolution.default", x, weight, node.like(17, x), *settings)}


def _convolution(filter_axes: Sequence[int]) -> Kind:
    def lift(node: Fields) -> Results:
        x = node.image(15)
        return _convolve(node, x, node.builder.permute(node.like(16, x), filter_axes))

    return Kind(lift)


def _transposed_convolution(node: Fields) -> Results:
    """The filter is [O, kh, kw, I / groups], and ATen's is [I, O / groups, kh, kw]."""
    builder, x = node.builder, node.image(15)
    window, (inputs, outputs), groups = node.pair(4), node.pair(10), node.number(12)
    grouped = builder.reshape(node.like(16, x), (groups, outputs, *window, inputs))
    weight = builder.reshape(builder.permute(grouped, (0, 4, 1, 2, 3)), (groups * inputs, outputs, *window))
    return _convolve(node, x, weight, transposed=True)


def _max_pool(node: Fields) -> Results:
    settings = node.pair(4), node.pair(6), node.padding(12), node.pair(8)
    return {11: node.builder.call("xnnpack.max_pool2d.default", node.tensor(10), *settings)}


def _average_pool(node: Fields) -> Results:
    settings = node.pair(4), node.pair(6), node.padding(12)
    return {11: node.builder.call("xnnpack.avg_pool2d.default", node.tensor(10), *settings)}


def _argmax_pool(node: Fields) -> Results:
    results = node.builder.call_for(2, "xnnpack.argmax_pool2d.default", node.tensor(6), node.pair(4), node.padding(9))
    return dict(zip((7, 8), results, strict=True))


def _global_average_pool(node: Fields) -> Results:
    return {1: node.builder.call("aten.mean.dim", node.tensor(0), (-3, -2), bool(node.number(2) & _KEEP_DIMS), None)}


def _resize(node: Fields) -> Results:
    if node.number(4) & _LEGACY_RESIZE:
        raise Unsupported("devfw lacks XNNPACK's TensorFlow resize, which ExecuTorch does not write")
    corners = bool(node.number(4) & _ALIGN_CORNERS)
    return {3: node.call_on_image("aten.upsample_bilinear2d.vec", node.image(2), node.pair(0), corners, None)}


def _transpose(node: Fields) -> Results:
    return {3: node.builder.permute(node.tensor(2), node.table.numbers(1, "I"))}


def _reshape(node: Fields) -> Results:
    return {3: node.builder.reshape(node.tensor(2), [size or -1 for size in node.table.numbers(1, "I")])}


def _per_axis(node: Fields, x: Argument, slot: int) -> list[tuple[int, int]]:
    """Two lists in neighbouring slots, each with an entry for every axis of `x`."""
    first, second = node.table.numbers(slot, "I"), node.table.numbers(slot + 1, "I")
    if not len(first) == len(second) == node.builder.node(x).ndim:
        raise ProgramError(f"the file is damaged: {node.builder.label} does not fit the rank of its operand")
    return list(zip(first, second, strict=True))


def _slice(node: Fields) -> Results:
    x = node.tensor(3)
    for axis, (start, size) in enumerate(_per_axis(node, x, 1)):
        if start or size not in (0, node.builder.node(x).shape[axis]):
            x = node.builder.call("aten.slice.Tensor", x, axis, start, start + size if size else None, 1)
    return {4: x}


def _pad(node: Fields) -> Results:
    x = node.tensor(3)
    pairs = _per_axis(node, x, 0)
    growth = [after - before for before, after in zip(node.dims(3), node.dims(4), strict=False)]
    if len(pairs) == 4 and growth != list(map(sum, pairs)):  # Before release 0.6, they are always in ATen's order.
        pairs = [pairs[axis] for axis in _TO_CHANNELS_LAST]
    widths = tuple(width for pair in reversed(pairs) for width in pair)
    return {4: node.builder.call("aten.constant_pad_nd.default", x, widths, node.table.real(2, "f"))}


def _concatenate(count: int) -> Kind:
    def lift(node: Fields) -> Results:
        parts = tuple(map(node.tensor, (1, 2, 3, 4, 7)[:count]))
        return {5: node.builder.call("aten.cat.default", parts, node.table.integer(0, "i"))}

    return Kind(lift, only_moves=True)


# A clamp, a change of type and a copy all come about in writing the result.
_SAME = Kind(lambda node: {1: node.tensor(0)})

# By the node's tag in the file.
KINDS = {
    1: _binary("aten.add.Tensor", 1),
    2: Kind(_fully_connected),
    3: _unary("aten._softmax.default", -1, False),
    4: _unary("aten.sigmoid.default"),
    5: Kind(_transpose, only_moves=True),
    6: _SAME,  # Clamp
    7: _convolution(_TO_CHANNELS_FIRST),
    8: _binary("aten.div.Tensor"),
    9: Kind(_resize),
    10: Kind(_pad),
    11: Kind(_average_pool),
    12: _binary("aten.minimum.default"),
    13: _convolution((3, 0, 1, 2)),  # Depthwise
    14: Kind(_max_pool, only_moves=True),
    15: _binary("aten.mul.Tensor"),
    16: _binary("aten.sub.Tensor", 1),
    17: _unary("aten.floor.default"),
    18: _SAME,  # Convert
    19: Kind(_global_average_pool),
    20: Kind(_reshape, only_moves=True),
    21: Kind(_argmax_pool),
    22: _unary("aten.sqrt.default"),
    23: _unary("aten.ceil.default"),
    24: _unary("aten.hardswish.default"),
    25: _with_slope("aten.leaky_relu.default"),
    26: _binary("aten.maximum.default"),
    27: _unary("aten.neg.default"),
    28: _unary("aten.pow.Tensor_Scalar", 2),
    29: _with_slope("aten.elu.default", 1, 1),
    30: _unary("aten.abs.default"),
    31: Kind(_prelu),
    32: _concatenate(2),
    33: _concatenate(3),
    34: _concatenate(4),
    35: Kind(_slice, only_moves=True),
    36: Kind(_attention),
    37: Kind(_batch_matmul),
    38: _concatenate(5),
    39: Kind(_transposed_convolution),
    40: _unary("aten.rsqrt.default"),
    41: _unary("aten.log.default"),
    42: _unary("aten.gelu.default", "none"),
    43: _unary("aten.tanh.default"),
    44: _unary("aten.exp.default"),
    45: _unary("aten.sin.default"),
    46: _SAME,  # Copy
    47: _unary("aten.cos.default"),
}
