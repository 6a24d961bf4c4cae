"""Gradients of convolutions. Both are convolutions themselves."""

import math

from devfw.ir import Node, ops
from devfw.ir.node import Shape
from devfw.lowering.aten.common import Ints, along, aten, equal, iota, per_axis
from devfw.lowering.aten.convolution import convolution
from devfw.lowering.aten.indexing import combined_index, cut_to
from devfw.lowering.aten.reductions import channel_sums
from devfw.lowering.aten.views import flatten, unflatten, unsqueeze

_FEW_FILTERS = 4  # In a group. Fewer would leave most of a product's tile idle.


def _correlated(
    x: Node, grad: Node, window: Shape, stride: Shape, padding: Shape, dilation: Shape, groups: int
) -> Node:
    """`grad` slides over `x` as a filter, with the batch as its channels, and with stride and dilation swapped."""
    pairs = []
    for axis, (extent, step, before, gap) in enumerate(zip(window, stride, padding, dilation, strict=True), 2):
        after = (extent - 1) * gap + (grad.shape[axis] - 1) * step + 1 - before - x.shape[axis]
        if after < 0 < x.shape[axis] + after:
            x = ops.narrow(x, axis, 0, x.shape[axis] + after)
        pairs.append((before, max(after, 0)))
    image = flatten(ops.permute(unflatten(x, 1, (groups, -1)), (2, *range(3, x.ndim + 1), 1, 0)), -2)
    taps = ops.conv(image, ops.move_axis(grad, 0, -1), dilation, pairs, stride, groups)
    return cut_to(ops.move_axis(taps, -1, 0), (grad.shape[1], image.shape[0], *window))


def _summed(x: Node, grad: Node, window: Shape, stride: Shape, padding: Shape, dilation: Shape, groups: int) -> Node:
    """The same as a sum of products, into which the gather of each window's pixels fuses."""
    rank = len(window)
    places = [
        along(iota(extent) * gap - before, axis, 2 * rank)
        + along(iota(grad.shape[2 + axis]) * step, rank + axis, 2 * rank)
        for axis, (extent, step, before, gap) in enumerate(zip(window, stride, padding, dilation, strict=True))
    ]
    index = ops.reshape(combined_index(places, x.shape[2:]), (math.prod(window), -1))
    inside = (index >= 0) & (index < math.prod(x.shape[2:]))
    pixels = ops.reshape(ops.widen(x), (x.shape[0], groups, 1, x.shape[1] // groups, -1))
    patches = ops.where(inside, ops.gather(pixels, ops.where(inside, index, 0), -1), 0)
    products = patches * unsqueeze(ops.reshape(ops.widen(grad), (x.shape[0], groups, -1, 1, index.shape[1])), -2)
    # With the channels last among the rows, neighbouring sums read neighbouring memory.
    sums = ops.reduce(ops.reduce(ops.move_axis(products, -2, 1), "sum", [-1]), "sum", [0])
    return ops.reshape(ops.move_axis(sums, 0, -1), (grad.shape[1], x.shape[1] // groups, *window))


def _spaced(grad: Node, stride: Shape) -> Node:
    """With zeros between the pixels. A depthwise convolution then stays one, where phases would add channels."""
    for axis, step in enumerate(stride, 2):
        if step > 1:
            is_own = along(equal(iota(step), 0), axis + 1, grad.ndim + 1)
            spaced = flatten(ops.where(is_own, unsqueeze(grad, axis + 1), 0), axis, axis + 1)
            grad = ops.narrow(spaced, axis, 0, spaced.shape[axis] - step + 1)
    return grad


@aten("convolution_backward")
def convolution_backward(
    grad: Node,
    x: Node,
    weight: Node,
    _bias_shape: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    _output_padding: Ints,
    groups: int,
    *_: object,
) -> tuple[Node, Node, Node]:
    bias_grad = ops.cast(channel_sums(ops.widen(grad)), weight.dtype)
    if not x.size or not grad.size:
        return ops.full(x.shape, 0, x.dtype), ops.full(weight.shape, 0, weight.dtype), bias_grad
    window = weight.shape[2:]
    stride, padding, dilation = (per_axis(values, len(window)) for values in (stride, padding, dilation))
    axes = zip(x.shape[2:], grad.shape[2:], window, stride, padding, dilation, strict=True)
    unreached = [
        size + 2 * width - (count - 1) * step - (extent - 1) * gap - 1 for size, count, extent, step, width, gap in axes
    ]
    is_depthwise = groups > 1 and weight.shape[0] // groups < _FEW_FILTERS
    source, steps = (_spaced(grad, stride), (1,)) if is_depthwise and not transposed else (grad, stride)
    input_grad = convolution(source, weight, None, steps, padding, dilation, not transposed, unreached, groups)
    filters_grad = _summed if is_depthwise else _correlated
    weight_grad = filters_grad(*((grad, x) if transposed else (x, grad)), window, stride, padding, dilation, groups)
    return cut_to(input_grad, x.shape), ops.cast(weight_grad, weight.dtype), bias_grad
