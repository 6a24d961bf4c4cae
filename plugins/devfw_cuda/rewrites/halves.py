"""Removing casts. The IR computes in float32 between them, and so do torch's kernels for halves, inside."""

from devfw import Target
from devfw.ir import Graph, Node, ops, opset
from devfw.ir.dtypes import FLOAT32, HALVES, DType
from devfw_cuda.rewrites.activations import ACTIVATIONS
from devfw_cuda.rewrites.nodes import has_one_reader, is_within, like

_PRODUCTS = ("matmul", "conv")
_MAX_FLOAT16 = 65504
_MAX_DEPTH = 8  # Of the ops that one cast is moved above.


def widen_unsupported(graph: Graph, target: Target) -> Graph:
    """Compute in float32 the heavy ops on a type for which the target has no kernels."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        dtype = inputs[0].dtype
        if node.op in opset.HEAVY and dtype in HALVES and not target.attrs[f"supports_{dtype}"]:
            return like(node, [ops.widen(x) for x in inputs])
        return ops.rebuild(node, inputs)

    return graph.rewrite(rule)


def keep_halves(graph: Graph) -> Graph:
    shared: set[Node] = set()

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        new = ops.rebuild(node, inputs)
        if node.op == "cast" and node.dtype in HALVES and inputs[0].dtype == FLOAT32:
            narrow = _in_halves(inputs[0], node.dtype, shared, _MAX_DEPTH)
            new = new if narrow is None else narrow
        if not has_one_reader(graph, node):
            shared.add(new)
        return new

    return _with_residuals(graph.rewrite(rule)).rewrite(_with_mixed_types)


def _is_widened(x: Node) -> bool:
    return x.op == "cast" and x.dtype == FLOAT32 and x.inputs[0].dtype in HALVES


def _unwidened(x: Node) -> Node:
    """The half that `x` was widened from, or else `x`."""
    views, source = [], x
    while source.op in opset.VIEWS:
        views.append(source)
        source = source.inputs[0]
    if not _is_widened(source):
        return x
    half = source.inputs[0]
    for view in reversed(views):
        half = like(view, [half], half.dtype)
    return half


def _in_halves(x: Node, half: DType, shared: set[Node], depth: int) -> Node | None:
    """`x` rounded to `half`, if the kernels that give it can do that themselves."""
    if _is_widened(x):
        return x.inputs[0] if x.inputs[0].dtype == half else None
    if x in shared or not depth or not x.inputs:
        return None
    if x.op in _PRODUCTS or x.op == "norm":
        count = 2 if x.op in _PRODUCTS else 1
        operands = [_unwidened(x.inputs[0])] if x.op == "norm" else list(x.inputs[:count])
        if operands[0].dtype == half and all(is_within(vector, _MAX_FLOAT16) for vector in x.inputs[count:]):
            return like(x, [*operands, *(ops.cast(vector, half) for vector in x.inputs[count:])], half)
        return None
    # Rounding may come before an op that keeps the size of its operands, as it does in torch's own half models.
    if x.op in opset.VIEWS or x.op in ACTIVATIONS or x.op == "add" or (x.op == "pool" and x.attrs["kind"] == "max"):
        if x.op == "clamp" and any(abs(bound) > _MAX_FLOAT16 for bound in x.attrs.values()):
            return None
        narrow = [_in_halves(y, half, shared, depth - 1) for y in x.inputs]
    elif x.op in ("sub", "mul", "div", "neg", "tanh", "softmax"):
        narrow = [_in_halves(y, half, shared, 0) for y in x.inputs]
    else:
        return None
    operands = [y for y in narrow if y is not None]
    return like(x, operands, half) if len(operands) == len(x.inputs) else None


def _with_residuals(graph: Graph) -> Graph:
    """A float32 product of halves takes its bias as a copy in its result. The same pass may add a residual."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        for position in (0, 1) if node.op == "add" and inputs[0].shape == inputs[1].shape else ():
            x, residual = inputs[position], inputs[1 - position]
            is_widening = x.op == "matmul" and len(x.inputs) == 3 and x.dtype != x.inputs[0].dtype
            if is_widening and has_one_reader(graph, node.inputs[position]):
                return like(x, [*x.inputs, _unwidened(residual)])
        return ops.rebuild(node, inputs)

    return graph.rewrite(rule)


def _with_mixed_types(node: Node, inputs: tuple[Node, ...]) -> Node:
    # torch widens a half as it reads it: for a sum, and beside a float32 tensor that is more than a number.
    is_wide = (x.size > 1 and _unwidened(x) is x and ops.scalar_value(x) is None for x in inputs)
    is_sum = node.op == "reduce" and node.attrs["kind"] == "sum"
    if is_sum or (node.op in ("add", "sub", "mul", "addcmul") and any(is_wide)):
        return like(node, list(map(_unwidened, inputs)))
    return ops.rebuild(node, inputs)
