"""A 3x3 convolution of a picture whose pixels were doubled, as four 2x2 ones of the picture itself.

Decoders grow their pictures so. Two of a window's three rows then show the same pixels, so their weights can be added
beforehand, which leaves 4 products in 9. A CPU saves as much by Winograd's method.
"""

import math

from devfw.ir import Constant, Graph, Node, dtypes, ops
from devfw.kit import always, now, quantized

_LEAST_CHANNELS = 64  # With fewer, writing the result takes longer than the products do.
_LEAST_PIXELS = 512  # With fewer, reading the weights does, and they grow from 9 taps to 16.


def convolve_in_phases(graph: Graph) -> Graph:
    found = {node for node in graph.nodes if node.op == "conv" and _suits(node)}
    rebuilt: dict[Node, Node] = {}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op == "add" and node.inputs[0] in found and _is_bias(inputs[1]):
            return _in_phases(rebuilt[node.inputs[0]], inputs[1])
        new = ops.rebuild(node, inputs)
        if node in found:
            rebuilt[node] = new
            return _in_phases(new, None)
        return new

    return graph.rewrite(rule) if found else graph


def _is_bias(x: Node) -> bool:
    return isinstance(x, Constant) and x.shape[-1:] == (x.size,)


def _suits(conv: Node) -> bool:
    (x, weight), attrs = conv.inputs, conv.attrs
    if not isinstance(weight, Constant) or quantized(weight) or weight.dtype not in dtypes.FLOATS:
        return False
    geometry = weight.shape[1:-1], attrs["stride"], attrs["dilation"], attrs["padding"]
    is_plain = geometry == ((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1))) and weight.shape[-1] >= _LEAST_CHANNELS
    return is_plain and now(conv.size // conv.shape[-1]) >= _LEAST_PIXELS and _is_doubled(x, 1) and _is_doubled(x, 2)


def _in_phases(conv: Node, bias: Node | None) -> Node:
    """A bias that came after the phases were joined would be a pass of its own."""
    x, weight = conv.inputs
    for axis in (1, 2):
        x = ops.strided_slice(x, axis, 0, x.shape[axis] // 2, 2)

    def phase(row: int, column: int) -> Node:
        taps = ops.cast(_folded(_folded(ops.widen(weight), 1, row), 2, column), weight.dtype)
        result = ops.conv(x, taps, (1, 1), [(1 - row, row), (1 - column, column)], (1, 1), conv.attrs["groups"])
        result.source = conv.source
        return result if bias is None else result + bias

    phases = ops.concat([phase(row, column) for row in (0, 1) for column in (0, 1)], 0)
    phases = ops.reshape(phases, (2, 2, *x.shape[:3], conv.shape[-1]))
    return ops.reshape(ops.permute(phases, (2, 3, 0, 4, 1, 5)), conv.shape)


def _folded(weight: Node, axis: int, phase: int) -> Node:
    first, middle, last = (ops.narrow(weight, axis, at, 1) for at in range(3))
    return ops.concat([first + middle, last] if phase else [first, middle + last], axis)


def _is_doubled(x: Node, axis: int) -> bool:
    """Whether views have made each entry along `axis` into two."""
    if x.op not in ("cast", "permute", "expand", "reshape"):
        return False
    (source,), size = x.inputs, x.shape[axis]
    if x.op != "reshape":
        return _is_doubled(source, x.attrs["axes"][axis] if x.op == "permute" else axis)
    before = math.prod(x.shape[:axis])
    for at in (at for at in range(source.ndim) if always(math.prod(source.shape[:at]), before)):
        if always(source.shape[at], size):
            return _is_doubled(source, at)
        if source.op == "expand" and at + 1 < source.ndim and always(2 * source.shape[at], size):
            return always(source.shape[at + 1], 2) and always(source.inputs[0].shape[at + 1], 1)
    return False
