"""Finding the packed form behind a quantized weight."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from devfw.ir import dtypes, ops
from devfw.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from devfw.ir.node import Constant, Node

REACH = 16  # Ops to look back through. No exporter puts more between a weight and its use.


class Quantized(NamedTuple):
    """The operands of `ops.dequantize`, which describes them. All are constants."""

    codes: Node
    scales: Node
    bits: int
    offsets: Node | None = None
    high: Node | None = None

    @staticmethod
    def of(matrix: Node | None) -> Quantized | None:
        """The packed form of an [N, K] matrix, such as another one's scales, if it has one."""
        return None if matrix is None or matrix.ndim != 2 else _packed(matrix, REACH, transposed=False)

    @property
    def depth(self) -> int:
        return self.codes.shape[1] * (1 if self.bits == 8 else 2)

    @property
    def group(self) -> int:
        """How many values share a scale."""
        return self.depth // self.scales.shape[1]

    @property
    def bias(self) -> int:
        """What is taken from each code before it is scaled."""
        return 1 << self.bits - 1 if self.offsets is None else 0

    @property
    def block(self) -> int | None:
        """How many groups share a step, if the scales and any offsets are each 8-bit codes times such a step."""
        inner = [Quantized.of(part) for part in (self.scales, self.offsets) if part is not None]
        blocks = {part.group if part and part.bits == 8 and part.offsets is None else None for part in inner}
        return blocks.pop() if len(blocks) == 1 else None

    @property
    def form(self) -> Hashable:
        """What weights must have in common to stay packed when their rows are joined."""
        return self.bits, self.group, _form(self.scales), _form(self.offsets)

    def picked(self, entries: int, indices: Node) -> Node:
        """The float32 [indices, values] of some of the `entries` equal runs of rows. Nothing else is unpacked."""

        def pick(part: Node) -> Node:
            if (inner := Quantized.of(part)) is not None:
                return inner.picked(entries, indices)
            return ops.gather(ops.reshape(part, (entries, -1)), indices, 0)

        codes = ops.cast(pick(self.codes), INT32)
        if self.bits < 8:
            codes = _fields(codes, (indices.size, -1, 1), 4, (2,))
        if self.high is not None:
            width = self.bits - 4
            high = _fields(ops.cast(pick(self.high), INT32), (indices.size, -1, 1, 4, 1), width, (4 // width, 1, 2))
            codes = ops.reshape(codes, high.shape) + high * 16

        def by_group(part: Node) -> Node:
            return ops.reshape(ops.cast(pick(part), FLOAT32), (indices.size, -1, 1))

        steps = ops.reshape(ops.cast(codes - self.bias, FLOAT32), (indices.size, -1, self.group))
        values = steps * by_group(self.scales)
        return ops.reshape(values if self.offsets is None else values + by_group(self.offsets), (indices.size, -1))


def _fields(bytes_: Node, shape: Sequence[int], width: int, arrangement: Sequence[int]) -> Node:
    shifts = ops.constant(np.arange(0, 8, width).reshape(arrangement), INT32)
    return ops.pointwise("shr", ops.reshape(bytes_, shape), shifts) & (1 << width) - 1


def _form(part: Node | None) -> Hashable:
    inner = Quantized.of(part)
    return inner.form if inner else None if part is None else part.dtype


def from_bytes(x: Node, scales: Node, zeros: Node | None, bits: int = 8) -> Quantized:
    """`(x - zeros) * scales`, for int8 or uint8 [N, K] that fit in `bits`. The parameters broadcast to [N, groups]."""
    groups = ops.broadcast_shapes((x.shape[0], 1), scales.shape, () if zeros is None else zeros.shape)
    scales, bias = ops.expand(scales, groups), 2 ** (bits - 1) if x.dtype == INT8 else 0
    offsets = None if bias and zeros is None else -(bias if zeros is None else zeros + bias) * scales
    codes = ops.cast(x, INT32) + bias if bias else x
    if bits == 4:
        even, odd = (ops.strided_slice(codes, 1, start, codes.shape[1] // 2, 2) for start in (0, 1))
        codes = even + odd * 16
    return Quantized(ops.cast(codes, UINT8), scales, bits, offsets)


def quantized(weight: Node) -> Quantized | None:
    """The packed [N, K] form of a matmul's [K, N] operand, if it has one. Casts to other floats are passed over."""
    return _packed(weight, REACH, transposed=True) if weight.ndim == 2 else None


def _packed(weight: Node, reach: int, *, transposed: bool) -> Quantized | None:
    node = ops.origin(weight)
    if node is weight or not reach:
        return None
    if node.op == "dequantize":
        codes, scales, *extras = node.inputs
        named = dict(zip(node.attrs["extras"], extras, strict=True))
        is_stored = isinstance(codes, Constant) and not transposed
        return Quantized(codes, scales, node.attrs["bits"], **named) if is_stored else None
    if node.op == "permute" or _is_between_floats(node):
        return _packed(node.inputs[0], reach - 1, transposed=transposed != (node.op == "permute"))
    if node.op == "slice":
        whole = _packed(node.inputs[0], reach - 1, transposed=transposed)
        return whole and _sliced(whole, node, along_rows=node.attrs["axis"] == int(transposed))
    if node.op != "concat":
        return _spelled_out(weight, transposed=transposed)
    parts = [part for x in node.inputs if (part := _packed(x, reach - 1, transposed=transposed))]
    if node.attrs["axis"] != int(transposed) or len(parts) < len(node.inputs) or len({part.form for part in parts}) > 1:
        return None
    joined = {name: ops.concat([getattr(part, name) for part in parts], 0) for name in _matrices(parts[0])}
    return Quantized(**joined, bits=parts[0].bits)


def _is_between_floats(node: Node) -> bool:
    return node.op == "cast" and {node.dtype, node.inputs[0].dtype} <= dtypes.FLOATS


def _matrices(packed: Quantized) -> dict[str, Node]:
    return {name: value for name, value in packed._asdict().items() if isinstance(value, Node)}


def _sliced(whole: Quantized, view: Node, *, along_rows: bool) -> Quantized | None:
    run = view.attrs["start"], view.shape[view.attrs["axis"]], view.attrs["step"]
    if along_rows:
        return Quantized(
            **{name: ops.strided_slice(x, 0, *run) for name, x in _matrices(whole).items()}, bits=whole.bits
        )
    is_plain = whole.bits == 8 and whole.scales.shape[1] == 1
    return whole._replace(codes=ops.strided_slice(whole.codes, 1, *run)) if is_plain else None


def _spelled_out(weight: Node, *, transposed: bool) -> Quantized | None:
    """Bytes cast to floats, perhaps less a zero point and times a scale, each for the tensor or for a row."""

    def in_rows(x: Node) -> Node:
        return ops.permute(ops.reshape(x, (1,) * (2 - x.ndim) + x.shape), (1, 0) if transposed else (0, 1))

    node, parameters = ops.origin(weight), {}
    for op in ("mul", "sub"):
        if node.op == op and node.dtype == FLOAT32:
            x, parameter = sorted(node.inputs, key=lambda x: -x.size) if op == "mul" else node.inputs
            node, parameters[op] = ops.origin(x), in_rows(parameter)
            while _is_between_floats(node):
                node = ops.origin(node.inputs[0])
    is_bytes = node.op == "cast" and node.dtype in dtypes.FLOATS and node.inputs[0].dtype in (INT8, UINT8)
    if not is_bytes or node.shape != weight.shape or any(x.shape[1] > 1 for x in parameters.values()):
        return None
    return from_bytes(in_rows(node.inputs[0]), parameters.get("mul", ops.constant(1, FLOAT32)), parameters.get("sub"))
