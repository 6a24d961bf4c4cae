"""New tensors, copies and casts. Memory that torch leaves uninitialised is zero."""

import functools
import math

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import FLOAT32, FLOATS, INT64, Array, DType
from devfw.ir.node import Scalar
from devfw.lowering.aten.common import Ints, Operand, along, aten, equal, iota, positions, progression, require
from devfw.lowering.aten.promotion import as_tensor, result_type
from devfw.lowering.table import lowers


@aten("clone", "alias", "detach", "contiguous", "lift_fresh_copy", "lift_fresh", "resolve_conj", "resolve_neg")
def identity(x: Node, *_: object) -> Node:
    return x


@lowers("prims.convert_element_type.default")
@aten("_to_copy", "to.dtype", "to.dtype_layout")
def to(x: Node, dtype: DType | None = None, *_: object) -> Node:
    return x if dtype is None else ops.cast(x, dtype)


@aten("to.device")
def to_device(x: Node, _device: None, dtype: DType, *_: object) -> Node:
    return ops.cast(x, dtype)


@aten("type_as", "to.other")
def type_as(x: Node, other: Node, *_: object) -> Node:
    return ops.cast(x, other.dtype)


@aten("copy", "fill.Scalar", "fill.Tensor")
def copy(x: Node, source: Operand, *_: object) -> Node:
    source = as_tensor(source, x.dtype)
    return ops.expand(ops.reshape(source, source.shape[max(source.ndim - x.ndim, 0) :]), x.shape)


@aten("full")
def full(shape: Ints, value: Scalar, dtype: DType | None = None, *_: object) -> Node:
    return ops.full(shape, value, result_type(value) if dtype is None else dtype)


@aten("full_like")
def full_like(x: Node, value: Scalar, dtype: DType | None = None, *_: object) -> Node:
    return new_full(x, x.shape, value, dtype)


@aten("new_full")
def new_full(x: Node, shape: Ints, value: Scalar, dtype: DType | None = None, *_: object) -> Node:
    return ops.full(shape, value, x.dtype if dtype is None else dtype)


def _filled(value: float, shape: Ints, dtype: DType | None = None, *_: object) -> Node:
    return full(shape, value, dtype)


def _filled_like(value: float, x: Node, dtype: DType | None = None, *_: object) -> Node:
    return full_like(x, value, dtype)


def _new_filled(value: float, x: Node, shape: Ints, dtype: DType | None = None, *_: object) -> Node:
    return new_full(x, shape, value, dtype)


aten("zeros", "_efficientzerotensor", "empty.memory_format")(functools.partial(_filled, 0.0))
aten("zeros_like", "empty_like", "zero")(functools.partial(_filled_like, 0.0))
aten("new_zeros", "new_empty")(functools.partial(_new_filled, 0.0))
aten("ones")(functools.partial(_filled, 1.0))
aten("ones_like")(functools.partial(_filled_like, 1.0))
aten("new_ones")(functools.partial(_new_filled, 1.0))


@aten("empty_strided", "empty_permuted")
def empty_strided(shape: Ints, _layout: Ints, dtype: DType | None = None, *_: object) -> Node:
    return full(shape, 0.0, dtype)


@aten("new_empty_strided")
def new_empty_strided(x: Node, shape: Ints, _strides: Ints, dtype: DType | None = None, *_: object) -> Node:
    return new_full(x, shape, 0, dtype)


@aten("scalar_tensor")
def scalar_tensor(value: Scalar, dtype: DType | None = None, *_: object) -> Node:
    return ops.constant(value, FLOAT32 if dtype is None else dtype)


@aten("arange.start_step")
def arange(start: Scalar, end: Scalar, step: Scalar = 1, dtype: DType | None = None, *_: object) -> Node:
    dtype = result_type(start, end, step, 0) if dtype is None else dtype
    is_whole = result_type(start, end, step) not in FLOATS
    count = math.ceil(max(-((start - end) // step), 0) if is_whole and dtype == INT64 else (end - start) / step)
    require(count >= 0, "the step leads away from the end")
    if dtype not in FLOATS and not is_whole:
        start, step = math.trunc(start), math.trunc(step)
    return ops.table((count,), dtype, progression, start, step, count)


@aten("arange.start")
def arange_from(start: Scalar, end: Scalar, dtype: DType | None = None, *_: object) -> Node:
    return arange(start, end, 1, dtype)


@aten("arange")
def arange_to(end: Scalar, dtype: DType | None = None, *_: object) -> Node:
    return arange(0, end, 1, dtype)


@aten("linspace")
def linspace(start: Scalar, end: Scalar, steps: int, dtype: DType | None = None, *_: object) -> Node:
    dtype = FLOAT32 if dtype is None else dtype
    if dtype not in FLOATS:
        start, end = int(start), int(end)
    return ops.table((steps,), dtype, _evenly_spaced, start, end, steps)


def _evenly_spaced(start: Scalar, end: Scalar, steps: int) -> Array:
    index, step = positions(steps), (end - start) / max(steps - 1, 1)
    return np.where(index < max(steps // 2, 1), start + step * index, end - step * (steps - 1 - index))


def diagonal_number(rows: int, columns: int) -> Node:
    """For each element of a matrix, how far above the main diagonal it lies."""
    return iota(columns) - along(iota(rows), 0, 2)


@aten("eye.m")
def eye(rows: int, columns: int, dtype: DType | None = None, *_: object) -> Node:
    return ops.cast(equal(diagonal_number(rows, columns), 0), FLOAT32 if dtype is None else dtype)


@aten("eye")
def square_eye(size: int, dtype: DType | None = None, *_: object) -> Node:
    """From 256 on, torch's decomposition counts in uint16."""
    return eye(size, size, dtype)


def _clamped(diagonal: int) -> int:
    """No matrix has a diagonal beyond int32."""
    return max(min(diagonal, 2**31 - 1), -(2**31))


@aten("tril")
def tril(x: Node, diagonal: int = 0) -> Node:
    return ops.where(diagonal_number(*x.shape[-2:]) <= _clamped(diagonal), x, 0)


@aten("triu")
def triu(x: Node, diagonal: int = 0) -> Node:
    return ops.where(diagonal_number(*x.shape[-2:]) >= _clamped(diagonal), x, 0)
