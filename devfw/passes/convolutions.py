"""Cheaper forms of convolutions."""

from devfw.ir import Graph, Node, ops


def simplify_convolutions(graph: Graph) -> Graph:
    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        node = ops.rebuild(node, inputs)
        if node.op != "conv":
            return node
        node = _absorb_padding(node)
        return _as_matmul(node) if node.op == "conv" else node

    return graph.rewrite(rule)


def _absorb_padding(conv: Node) -> Node:
    """Let the convolution do the zero padding that stands before it, perhaps behind a permute."""
    x, weight = conv.inputs
    padded, axes = (x.inputs[0], x.attrs["axes"]) if x.op == "permute" else (x, range(x.ndim))
    if padded.op != "pad" or padded.attrs["value"] != 0:
        return conv
    batch, *spatial, channels = (padded.attrs["widths"][axis] for axis in axes)
    if any(batch + channels):
        return conv
    padding = [(a + c, b + d) for (a, b), (c, d) in zip(spatial, conv.attrs["padding"], strict=True)]
    return ops.conv(ops.permute(padded.inputs[0], axes), weight, **{**conv.attrs, "padding": padding})


def _as_matmul(conv: Node) -> Node:
    """Where windows never overlap (1x1 convolutions, patch embeddings), each is a row of a matrix."""
    x, weight = conv.inputs
    window, strides = weight.shape[1:-1], conv.attrs["stride"]
    apart = all(
        extent == 1 or (extent, gap) == (stride, 1)
        for extent, stride, gap in zip(window, strides, conv.attrs["dilation"], strict=True)
    )
    if not apart or conv.attrs["groups"] > 1 or any(map(any, conv.attrs["padding"])):
        return conv
    split = [x.shape[0]]
    for axis, (extent, stride) in enumerate(zip(window, strides, strict=True), 1):
        x = ops.strided_slice(x, axis, 0, conv.shape[axis] * extent, stride // extent)
        split += [conv.shape[axis], extent]
    last = len(split)
    x = ops.permute(ops.reshape(x, [*split, x.shape[-1]]), [0, *range(1, last, 2), *range(2, last, 2), last])
    columns = ops.permute(ops.reshape(weight, (weight.shape[0], -1)), (1, 0))
    return ops.matmul(ops.reshape(x, (*conv.shape[:-1], -1)), columns)
