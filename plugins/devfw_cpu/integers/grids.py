"""Tensors whose values are `(codes - zero) * scale`, for codes of one byte."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from devfw.ir import Constant, Node, Shape, ops, opset
from devfw.ir.dtypes import FLOAT32, INT8, INT32, UINT8
from devfw.kit import Quantized, always
from devfw_cpu.integers.whole import Bounds, whole_bounds

BYTES = (INT8, UINT8)
_REACH = 32  # Ops to look back through in a weight's recipe.


class Grid(NamedTuple):
    """`zero` is int32 and within the range of the codes. It and `scale` have the codes' rank, and broadcast to them."""

    codes: Node
    zero: Node
    scale: Node | None = None

    @staticmethod
    def of_codes(codes: Node, zero: int = 0) -> Grid:
        return Grid(codes, ops.full((1,) * codes.ndim, zero, INT32))

    @property
    def parameters(self) -> list[Node]:
        return [self.zero] if self.scale is None else [self.zero, self.scale]

    def is_uniform_along(self, axes: Sequence[int]) -> bool:
        return all(always(parameter.shape[axis], 1) for parameter in self.parameters for axis in axes)

    def moved(self, codes: Node, move: Callable[[Node], Node] = lambda parameter: parameter) -> Grid:
        def moved(parameter: Node) -> Node:
            return ops.reshape(parameter, (1,) * codes.ndim) if always(parameter.size, 1) else move(parameter)

        return Grid(codes, *map(moved, self.parameters))

    def value(self) -> Node:
        steps = ops.cast(self.codes, FLOAT32) - ops.cast(self.zero, FLOAT32)
        return steps if self.scale is None else steps * self.scale


def _are_same(a: Node, b: Node) -> bool:
    """Whether two parameters are sure to be equal."""
    while a.op == b.op == "reshape" and always(a.size, 1):
        a, b = a.inputs[0], b.inputs[0]
    number = ops.scalar_value(a)
    is_same_constant = isinstance(a, Constant) and isinstance(b, Constant) and a.key == b.key
    return a is b or is_same_constant or (number is not None and number == ops.scalar_value(b))


class Grids:
    """Ask about a graph's nodes in order, so that each finds the answers for its inputs."""

    def __init__(self) -> None:
        self._known: dict[Node, Grid | None] = {}

    def of(self, node: Node, reach: int = _REACH) -> Grid | None:
        if node not in self._known:
            is_possible = reach and node.dtype in (FLOAT32, INT32)
            self._known[node] = self._find(node, reach - 1) if is_possible else None
        return self._known[node]

    def _find(self, result: Node, reach: int) -> Grid | None:
        node = ops.origin(result)
        if node.op == "dequantize":
            return _of_packed(result)
        if node.op == "cast" and node.inputs[0].dtype in BYTES:
            return Grid.of_codes(node.inputs[0])
        if node.op in ("sub", "mul"):
            return self._of_arithmetic(node, reach)
        if node.op == "concat":
            return _joined([self.of(part, reach) for part in node.inputs], node.attrs["axis"])
        if node.op not in (*opset.VIEWS, "pad", "pool") or (grid := self.of(node.inputs[0], reach)) is None:
            return None
        return _viewed(grid, node) if node.op in opset.VIEWS else _windowed(grid, node)

    def _of_arithmetic(self, node: Node, reach: int) -> Grid | None:
        x, other = node.inputs
        if node.dtype != FLOAT32 or not always(x.shape, node.shape) or always(other.size, node.size):
            return None
        grid, other = self.of(x, reach) or _of_steps(x), ops.reshape(other, (1,) * (x.ndim - other.ndim) + other.shape)
        if grid is None or grid.scale is not None:
            return None
        if node.op == "mul":
            return grid._replace(scale=other)
        shift, zero = whole_bounds(other), whole_bounds(grid.zero)
        if shift and zero and Bounds(shift.low + zero.low, shift.high + zero.high).within(Bounds.of(grid.codes.dtype)):
            return grid._replace(zero=_collapsed(grid.zero + ops.cast(other, INT32)))
        return None


def _collapsed(zero: Node) -> Node:
    """One number in place of a constant that repeats it."""
    bounds = whole_bounds(zero) if isinstance(zero, Constant) else None
    return ops.full((1,) * zero.ndim, int(bounds.low), INT32) if bounds and bounds.low == bounds.high else zero


def _of_steps(x: Node) -> Grid | None:
    """Floats that have been rounded and clipped, and so fit in bytes."""
    bounds = None if ops.is_fixed(x) else whole_bounds(x)
    if bounds is None or not bounds.low <= 0 <= bounds.high <= bounds.low + 255:
        return None
    zero = int(-bounds.low)
    return Grid.of_codes(ops.cast(x + zero, UINT8), zero)


def _of_packed(weight: Node) -> Grid | None:
    packed = Quantized.of(weight)
    if packed is None or packed.bits != 8 or packed.scales.shape[1] != 1:
        return None
    scale = ops.cast(packed.scales, FLOAT32)
    if packed.offsets is None:
        return Grid.of_codes(packed.codes, packed.bias)._replace(scale=scale)
    # An offset comes from a zero point if it is exactly what the lowering would make of one.
    offsets = ops.cast(packed.offsets, FLOAT32)
    zero = ops.pointwise("round", -offsets / scale)
    bounds, error = whole_bounds(zero), whole_bounds(zero * scale + offsets)
    if bounds is None or not bounds.within(Bounds.of(UINT8)) or error != (0, 0):
        return None
    return Grid(packed.codes, _collapsed(ops.cast(zero, INT32)), scale)


def _viewed(grid: Grid, view: Node) -> Grid:
    if view.op == "permute":
        return grid.moved(ops.permute(grid.codes, **view.attrs), lambda x: ops.permute(x, **view.attrs))
    if view.op == "reshape":
        return grid.moved(ops.reshape(grid.codes, view.shape), lambda x: _reshaped(x, grid.codes.shape, view.shape))
    if view.op == "expand":
        return grid.moved(ops.expand(grid.codes, view.shape))
    axis = view.attrs["axis"]

    def sliced(x: Node) -> Node:
        return x if always(x.shape[axis], 1) else ops.strided_slice(x, count=view.shape[axis], **view.attrs)

    return grid.moved(ops.strided_slice(grid.codes, count=view.shape[axis], **view.attrs), sliced)


def _reshaped(parameter: Node, old: Shape, new: Shape) -> Node:
    """A parameter after its tensor's reshape. It grows only within the runs of axes along which it differs."""
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        ends = (j for j in range(cuts[-1][1], len(new) + 1) if always(math.prod(old[:i]), math.prod(new[:j])))
        cuts += [(i, j) for j in [next(ends, None)] if j is not None]
    before: list[int] = []
    after: list[int] = []
    for (i, j), (next_i, next_j) in zip(cuts, [*cuts[1:], (len(old), len(new))], strict=True):
        is_uniform = always(math.prod(parameter.shape[i:next_i]), 1)
        before += [1] * (next_i - i) if is_uniform else old[i:next_i]
        after += [1] * (next_j - j) if is_uniform else new[j:next_j]
    return ops.reshape(ops.expand(parameter, before), after)


def _windowed(grid: Grid, node: Node) -> Grid | None:
    """Padding with zeros, and the maximum of a window that is never all padding."""
    zero, scale = ops.scalar_value(grid.zero), 1 if grid.scale is None else ops.scalar_value(grid.scale)
    if node.op == "pad":
        axes = [axis for axis, widths in enumerate(node.attrs["widths"]) if not always(widths, (0, 0))]
        is_on_grid = zero is not None and node.attrs["value"] == 0 and grid.is_uniform_along(axes)
        return grid.moved(ops.pad(grid.codes, node.attrs["widths"], zero or 0)) if is_on_grid else None
    spans = zip(node.attrs["window"], node.attrs["padding"], node.attrs["dilation"], strict=True)
    is_filled = all(max(pair) < (extent if gap == 1 else 1) for extent, pair, gap in spans)
    if node.attrs["kind"] != "max" or not is_filled or zero is None or scale is None or not scale > 0:
        return None
    return grid.moved(ops.cast(ops.pool(grid.codes, **node.attrs), grid.codes.dtype))


def _joined(parts: Sequence[Grid | None], axis: int) -> Grid | None:
    grids = [grid for grid in parts if grid is not None]
    if len(grids) < len(parts) or len({(grid.codes.dtype, grid.scale is None) for grid in grids}) > 1:
        return None
    parameters = []
    for each in zip(*(grid.parameters for grid in grids), strict=True):
        if all(always(x.size, 1) and _are_same(x, each[0]) for x in each):
            parameters.append(each[0])
        elif all(isinstance(grid.codes, Constant) for grid in grids):
            sizes = [int(size) for size in np.max([x.shape for x in each], axis=0)]
            shapes = ([*sizes[:axis], grid.codes.shape[axis], *sizes[axis + 1 :]] for grid in grids)
            parameters.append(ops.concat(list(map(ops.expand, each, shapes)), axis))
        else:
            return None
    return Grid(ops.concat([grid.codes for grid in grids], axis), *parameters)
