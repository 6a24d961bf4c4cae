"""From a tensor's sizes and strides to the calls that read it from its storage's value, or write it back.

Nearly every view is a window: the storage is cut into axes, and each of those is sliced. Such calls fold into the
strides of the kernels. Any other view is a gather.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from devfw.program import Ref
from devfw.program.builder import Builder
from devfw.pytorch.device.storage import Layout, memory_order

_VIEW, _PERMUTE = "aten.view.default", "aten.permute.default"


class _Window(NamedTuple):
    """Axis `i` of the storage has `extents[i]` entries, and the view takes `sizes[i]` of them from `starts[i]`.

    It is axis `order[i]` of the view. The storage may have one more, of which the view takes one entry.
    """

    extents: list[int]
    starts: list[int]
    sizes: list[int]
    order: list[int]

    @staticmethod
    def of(tensor: torch.Tensor, layout: Layout) -> _Window | None:
        shape, strides = tensor.shape, tensor.stride()
        window = _Window([], [], [], memory_order(shape, strides))
        span, offset = layout.size, tensor.storage_offset()
        for axis in window.order:
            size, stride = (shape[axis], strides[axis]) if shape[axis] > 1 and strides[axis] else (1, span)
            if span % stride or offset // stride + size > span // stride:
                return None
            window.add(span // stride, offset // stride, size)
            span, offset = stride, offset % stride
        if span > 1:
            window.add(span, offset, 1)
        return window

    def add(self, extent: int, start: int, size: int) -> None:
        self.extents.append(extent)
        self.starts.append(start)
        self.sizes.append(size)

    def slices(self) -> list[tuple[int, int, int]]:
        spans = enumerate(zip(self.extents, self.starts, self.sizes, strict=True))
        return [(axis, start, start + size) for axis, (extent, start, size) in spans if size != extent]


def _permuted(builder: Builder, x: Ref, order: list[int]) -> Ref:
    return x if order == sorted(order) else builder.call(_PERMUTE, x, tuple(order))


def _inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def _stored_shape(layout: Layout) -> list[int]:
    return [layout.shape[axis] for axis in layout.order]


def _cut(builder: Builder, value: Ref, layout: Layout, extents: list[int]) -> Ref:
    stored = _permuted(builder, value, layout.order)
    return stored if extents == _stored_shape(layout) else builder.call(_VIEW, stored, tuple(extents))


def _uncut(builder: Builder, cut: Ref, layout: Layout, extents: list[int]) -> Ref:
    stored = cut if extents == _stored_shape(layout) else builder.call(_VIEW, cut, tuple(_stored_shape(layout)))
    return _permuted(builder, stored, _inverse(layout.order))


def _retyped(builder: Builder, value: Ref, layout: Layout, dtype: torch.dtype) -> tuple[Ref, Layout]:
    """The same memory with one axis, as complex numbers if it was real, and as their parts if it was complex."""
    flat = Layout.of(layout.queue, (layout.nbytes // dtype.itemsize,), dtype)
    if dtype.is_complex:
        return builder.call("aten.view_as_complex.default", _cut(builder, value, layout, [flat.size, 2])), flat
    pairs = builder.call("aten.view_as_real.default", _permuted(builder, value, layout.order))
    return builder.call(_VIEW, pairs, flat.shape), flat


def _conjugated(builder: Builder, x: Ref, tensor: torch.Tensor) -> Ref:
    return builder.call("aten.conj.default", x) if tensor.is_conj() else x


def read(builder: Builder, value: Ref, layout: Layout, tensor: torch.Tensor) -> Ref:
    """The elements of `tensor`, whose storage holds `value`."""
    if tensor.dtype != layout.dtype:
        value, layout = _retyped(builder, value, layout, tensor.dtype)
    return _conjugated(builder, _read(builder, value, layout, tensor), tensor)


def written(builder: Builder, value: Ref, layout: Layout, tensor: torch.Tensor, new: Ref) -> Ref:
    """What the storage holds, in the same layout, once the elements of `tensor` are `new`."""
    new = _conjugated(builder, new, tensor)
    if tensor.dtype == layout.dtype:
        return _written(builder, value, layout, tensor, new)
    value, other = _retyped(builder, value, layout, tensor.dtype)
    flat, _ = _retyped(builder, _written(builder, value, other, tensor, new), other, layout.dtype)
    return _uncut(builder, flat, layout, [layout.size])


def _read(builder: Builder, value: Ref, layout: Layout, tensor: torch.Tensor) -> Ref:
    if layout.is_that_of(tensor):
        return value
    shape = tuple(tensor.shape)
    if not tensor.numel():
        return builder.call("aten.zeros.default", shape, layout.numpy_type)
    if (window := _Window.of(tensor, layout)) is None:
        flat = _cut(builder, value, layout, [layout.size])
        return builder.call("aten.as_strided.default", flat, shape, tensor.stride(), tensor.storage_offset())
    x = _cut(builder, value, layout, window.extents)
    for bounds in window.slices():
        x = builder.call("aten.slice.Tensor", x, *bounds)
    if len(window.extents) > len(shape):
        x = builder.call("aten.squeeze.dim", x, -1)
    x = _permuted(builder, x, _inverse(window.order))
    repeats = tuple(
        size if size > 1 and not stride else -1 for size, stride in zip(shape, tensor.stride(), strict=True)
    )
    return builder.call("aten.expand.default", x, repeats) if max(repeats, default=-1) > 0 else x


def _written(builder: Builder, value: Ref, layout: Layout, tensor: torch.Tensor, new: Ref) -> Ref:
    if layout.is_that_of(tensor):
        return new
    if not tensor.numel():
        return value
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        if size > 1 and not stride:  # Only a fill may write to a broadcast.
            new = builder.call("aten.slice.Tensor", new, axis, 0, 1)
    if (window := _Window.of(tensor, layout)) is None:
        shape = tuple(size if stride else 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        flat = _cut(builder, value, layout, [layout.size])
        place = shape, tensor.stride(), tensor.storage_offset()
        return _uncut(
            builder, builder.call("aten.as_strided_scatter.default", flat, new, *place), layout, [layout.size]
        )
    new = _permuted(builder, new, window.order)
    if len(window.extents) > tensor.ndim:
        new = builder.call("aten.unsqueeze.default", new, -1)
    slices = window.slices()
    wholes = [_cut(builder, value, layout, window.extents)] if slices else []
    for bounds in slices[:-1]:
        wholes.append(builder.call("aten.slice.Tensor", wholes[-1], *bounds))
    for whole, bounds in reversed(list(zip(wholes, slices, strict=True))):
        new = builder.call("aten.slice_scatter.default", whole, new, *bounds)
    return _uncut(builder, new, layout, window.extents)
