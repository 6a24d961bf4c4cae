"""Making complex tensors, and the ops that treat their two parts alike: each is the real op, lowered twice."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from devfw.ir import Node, ops
from devfw.ir.dtypes import BOOL, DType
from devfw.ir.node import Scalar
from devfw.lowering.aten import control, creation
from devfw.lowering.aten.common import aten, cos, full_name, sin, truth
from devfw.lowering.folding import COMPUTED
from devfw.lowering.pairs import ON_COMPLEX, PART_TYPES, Complex
from devfw.lowering.table import TABLE, Lowering

Value: TypeAlias = Complex | Node | complex | Scalar


def on_complex(*names: str) -> Callable[[Lowering], Lowering]:
    """Enter a function as the meaning of these ATen calls where an argument is complex."""

    def enter(function: Lowering) -> Lowering:
        ON_COMPLEX.update(dict.fromkeys(map(full_name, names), function))
        return function

    return enter


def on_either(*names: str) -> Callable[[Lowering], Lowering]:
    """The same for any arguments."""
    return lambda function: aten(*names)(on_complex(*names)(function))


def real_part(value: Any) -> Any:
    """Of a tensor, a number or a type, or of each in a tuple. All else stays as it is."""
    if isinstance(value, tuple):
        return tuple(map(real_part, value))
    if isinstance(value, np.dtype):
        return PART_TYPES.get(value, value)
    return value.real if isinstance(value, Complex | complex) else value


def imaginary_part(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(imaginary_part, value))
    if isinstance(value, Node):
        return ops.full(value.shape, 0, value.dtype)
    return value.imag if isinstance(value, Complex | complex) else None if value is None else 0


@on_either("complex")
def joined(real: Node, imag: Node) -> Complex:
    shape = ops.broadcast_shapes(real.shape, imag.shape)
    return Complex(real, imag).each(ops.widen).each(ops.expand, shape)


@on_either("polar")
def polar(length: Node, angle: Node) -> Complex:
    return joined(length * cos(angle), length * sin(angle))


@on_either("conj", "_conj", "conj_physical", "_conj_physical")
def conjugate(x: Complex | Node) -> Complex | Node:
    return x.conjugate() if isinstance(x, Complex) else x


on_either("view_as_complex")(Complex.unpacked)
on_either("view_as_real")(Complex.packed)
on_either("real")(real_part)
on_either("imag")(imaginary_part)
on_complex("sym_size.int")(control.size)
on_complex("sym_numel")(control.numel)
ON_COMPLEX[COMPUTED] = lambda x: x.each(TABLE[COMPUTED]) if isinstance(x, Complex) else x
aten("_neg_view")(lambda x: -x)


def _converted(x: Complex | Node, dtype: DType | None = None, *_: object) -> Complex | Node:
    if dtype is None or dtype == x.dtype:
        return x
    if dtype in PART_TYPES:
        return Complex(real_part(x), imaginary_part(x)).each(ops.cast, PART_TYPES[dtype])
    return truth(real_part(x)) | truth(imaginary_part(x)) if dtype == BOOL else ops.cast(real_part(x), dtype)


on_complex("_to_copy", "to.dtype", "to.dtype_layout")(_converted)
on_complex("to.device")(lambda x, _device, dtype, *_: _converted(x, dtype))
on_complex("type_as", "to.other")(lambda x, other, *_: _converted(x, other.dtype))
ON_COMPLEX["prims.convert_element_type.default"] = _converted


@on_complex("copy", "fill.Scalar", "fill.Tensor")
def copy(x: Complex | Node, source: Value, *_: object) -> Complex | Node:
    real, imag = (creation.copy(real_part(x), part(source)) for part in (real_part, imaginary_part))
    return _converted(Complex(real, imag), x.dtype)


def _part_by_part(name: str, values: tuple[int, ...], *args: Any) -> Any:
    """`values` are the positions of the arguments whose numbers reach the result. With none, those numbers are real."""
    real = TABLE[name](*real_part(args))
    if any(isinstance(x, np.dtype) and x not in PART_TYPES for x in args):
        return real
    if not values:
        return joined(real, imaginary_part(real))
    imag = TABLE[name](*(imaginary_part(x) if at in values else real_part(x) for at, x in enumerate(args)))
    return list(map(joined, real, imag)) if isinstance(real, list) else joined(real, imag)


_ALIKE = {
    (): """zeros zeros_like zero new_zeros ones ones_like new_ones eye eye.m empty.memory_format empty_like new_empty
        empty_strided empty_permuted new_empty_strided""",
    (0,): """clone alias detach contiguous lift_fresh lift_fresh_copy resolve_conj resolve_neg scalar_tensor neg
        _neg_view view reshape _unsafe_view view_as reshape_as flatten.using_ints unflatten.int unsqueeze squeeze
        squeeze.dim squeeze.dims permute transpose.int t expand expand_as repeat repeat_interleave.self_int
        slice.Tensor narrow select.int split.Tensor split.sizes split_with_sizes unsafe_split.Tensor
        unsafe_split_with_sizes chunk unbind.int flip roll diagonal unfold tril triu cat concat concatenate stack
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
        index.Tensor _unsafe_index.Tensor index_select gather take embedding im2col col2im as_strided unfold_backward
        slice_backward select_backward diagonal_backward sum sum.dim_IntList mean mean.dim cumsum""",
    (1,): "full full_like",
    (2,): "new_full",
    (0, 1): "slice_scatter select_scatter diagonal_scatter as_strided_scatter",
    (0, 2): "constant_pad_nd masked_fill.Scalar masked_fill.Tensor index_put _unsafe_index_put",
    (0, 3): "pad index_copy index_fill.int_Scalar index_fill.int_Tensor scatter.src scatter.value scatter_add",
    (1, 2): "where.self where.ScalarSelf where.ScalarOther where.Scalar",
}
for _values, _names in _ALIKE.items():
    for _name in _names.split():
        on_complex(_name)(functools.partial(_part_by_part, full_name(_name), _values))
