"""The `precision` setting. Inputs and outputs keep their types."""

from devfw.fusion import unwidened
from devfw.ir import Constant, Graph, Node, dtypes, ops, opset
from devfw.ir.dtypes import FLOAT16, FLOAT32, DType
from devfw.ir.ops.basic import PRECISE, make

HALF_OPERANDS = {"matmul": 2, "conv": 2, "attention": 3, "pool": 1}
_MOVES = {*opset.VIEWS, "concat", "pad", "gather"}
_LARGE_TABLE = 1 << 20  # A smaller table saves little, and is as likely a mask or a lookup as an embedding.


def _retyped(node: Node, inputs: list[Node], dtype: DType) -> Node:
    return make(node.op, inputs, node.shape, dtype, **node.attrs)


def _cast_under_views(x: Node, dtype: DType) -> Node:
    """Cast what lies under the views, so that all the views of one tensor share one cast of it."""
    views = []
    while (view := ops.origin(x)).op in opset.VIEWS and not (view.op == "slice" and isinstance(x, Constant)):
        views.append(view)
        x = view.inputs[0]
    x = ops.cast(x, dtype)
    for view in reversed(views):
        x = _retyped(view, [x], dtype)
    return x


def _is_embedding(node: Node) -> bool:
    if node.op != "gather" or node.dtype != FLOAT32:
        return False
    table = node.inputs[0]
    if (widening := ops.origin(table)).op == "cast" and widening.inputs[0].dtype in dtypes.HALVES:
        table = widening.inputs[0]
    return isinstance(table, Constant) and table.recipe is None and table.size >= _LARGE_TABLE


def _half_operands(node: Node) -> int:
    operands = [x.inputs[0] if x.op == "expand" else x for x in node.inputs]
    is_precise = any(isinstance(x, Constant) and x.key.startswith(PRECISE) for x in operands)
    return 0 if is_precise else HALF_OPERANDS.get(node.op, 0)


def _halved(graph: Graph) -> set[Node]:
    """What the heavy ops read, and what is only ever moved there: rounding that sooner changes no result."""
    read = set()
    for node in graph.nodes:
        for x in node.inputs[: _half_operands(node)]:
            while x.op in opset.VIEWS:
                x = x.inputs[0]
            if x.op not in ("scatter", "gather"):
                read.add(x)
    exact = set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.op not in _MOVES or (node in exact and node not in read):
            exact.update(node.inputs[_half_operands(node) :])
    moved = (
        node for node in graph.nodes if node.inputs and node not in exact and node.op not in (*opset.VIEWS, "scatter")
    )
    return {node for node in (*read, *moved) if node.dtype == FLOAT32}


def _in_halves(node: Node) -> Node:
    """Parts are rounded before they are joined, or the whole would be stored in both types."""
    if node.op not in ("concat", "pad"):
        return ops.cast(node, FLOAT16)
    parts = [ops.cast(part, FLOAT16) for part in node.inputs]
    return ops.concat(parts, **node.attrs) if node.op == "concat" else ops.pad(parts[0], **node.attrs)


def to_fp16(graph: Graph) -> Graph:
    """Store as halves the weights, and the activations that the heavy ops read.

    That is nearly all the memory traffic. What else reaches memory (masks, logits, a transformer's residual stream)
    stays float32, because it is where halves overflow.
    """
    halved = _halved(graph)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        operands = list(inputs)
        if (count := _half_operands(node)) and node.op != "pool" and operands[0].dtype == FLOAT32:
            operands[:count] = [_cast_under_views(x, FLOAT16) for x in operands[:count]]
        if _is_embedding(node):
            return ops.widen(_retyped(node, [ops.cast(operands[0], FLOAT16), operands[1]], FLOAT16))
        new = ops.rebuild(node, operands)
        return ops.widen(_in_halves(new)) if node in halved else new

    return graph.rewrite(rule)


def to_fp32(graph: Graph) -> Graph:
    """Compute and store in float32 what the model keeps in float16 or bfloat16. Tables are widened row by row."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        operands = [_cast_under_views(x, FLOAT32) if x.dtype in dtypes.HALVES else x for x in inputs]
        dtype = FLOAT32 if node.dtype in dtypes.HALVES else node.dtype
        if node.op == "cast":
            return ops.cast(operands[0], dtype)
        if node.op == "gather" and (table := unwidened(operands[0])) is not operands[0]:
            return ops.widen(_retyped(node, [table, operands[1]], table.dtype))
        return ops.rebuild(node, operands) if dtype == node.dtype else _retyped(node, operands, dtype)

    wide = graph.rewrite(rule)
    outputs = [ops.cast(new, old.dtype) for new, old in zip(wide.outputs, graph.outputs, strict=True)]
    return Graph(graph.inputs, outputs, graph.state)
