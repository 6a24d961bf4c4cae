"""`softmax(q @ k.T * scale + mask) @ v`, as models write it and as exporters decompose it, soft caps included.

For finite operands the result is the same up to rounding, rows that are wholly masked included.
"""

from __future__ import annotations

import math
from collections.abc import Set
from dataclasses import dataclass, field

from devfw.ir import Constant, Node, dtypes, ops, opset
from devfw.passes.patterns.heads import fold_repeats
from devfw.passes.patterns.limits import ABSORBING
from devfw.passes.patterns.matching import operand, reduced_axis, scaled, with_number

_DEEPEST_HEAD = 256  # Attention kernels hold a query and its result in registers. Deeper ones are better as matmuls.
_LONGEST_CHAIN = 12  # Of steps between the product and the softmax.
_HIDING = -1e9  # A score this low has no weight beside any real one.


@dataclass
class _Scores:
    """A product, and what is done to it before the softmax: the nodes, each with the operand that it changes."""

    product: Node
    steps: list[tuple[Node, Node]] = field(default_factory=list)


def recognized(node: Node, shared: Set[Node]) -> Node | None:
    if node.op == "attention":
        q, k, v, *extras = node.inputs
        if (fewer := fold_repeats(k, v))[0] is k:
            return None
        return ops.rebuild(node, (q, *fewer, *extras))
    found = _softmax_of(node.inputs[0], shared) if node.op == "matmul" and node.dtype in dtypes.FLOATS else None
    scores = _scores(found[0].inputs[0], _LONGEST_CHAIN) if found else None
    if found is None or scores is None:
        return None
    (q, keys), v = scores.product.inputs, node.inputs[1]
    if max(q.shape[-1], v.shape[-1]) > _DEEPEST_HEAD or ops.is_fixed(keys) or ops.is_fixed(v):
        return None
    if not _fills_are_plain(scores):
        return None
    return _attention(node, scores, zeroes_blind_rows=found[1])


def _keeps_matrices(node: Node) -> bool:
    """Whether `node` only changes the batch axes, or the kind of float."""
    if node.op == "cast":
        return node.inputs[0].dtype in dtypes.FLOATS and node.dtype in dtypes.FLOATS
    return node.op == "reshape" and node.shape[-2:] == node.inputs[0].shape[-2:]


def _softmax_of(weights: Node, shared: Set[Node]) -> tuple[Node, bool] | None:
    """The softmax behind `weights` if nothing else needs it, and whether wholly masked rows are then set to zero."""
    blind = None
    while weights not in shared:
        if weights.op == "softmax" and not weights.attrs["log"]:
            return (weights, blind is not None) if blind is None or _is_blind(blind, weights.inputs[0]) else None
        if _keeps_matrices(weights):
            weights = weights.inputs[0]
        elif weights.op == "where" and blind is None and ops.scalar_value(weights.inputs[1]) == 0:
            if weights.inputs[2].shape != weights.shape:
                break
            blind, _, weights = weights.inputs
            if operand(blind, "isnan") is weights and weights.op == "softmax" and not weights.attrs["log"]:
                return weights, True  # As torch writes it for ONNX.
        else:
            break
    return None


def _uncast(x: Node) -> Node:
    while x.op == "cast" and _keeps_matrices(x):
        x = x.inputs[0]
    return x


def _is_blind(condition: Node, scores: Node) -> bool:
    """Whether `condition` is `max(scores) == -inf` or `not any(scores != -inf)`, for each row."""
    last = scores.ndim - 1
    if lowest := with_number(condition, "eq"):
        return lowest[1] == -math.inf and reduced_axis(_uncast(lowest[0]), "max", scores) == last
    seeing = operand(operand(condition, "not"), "cast")
    flags = operand(seeing, "reduce")
    hidden = with_number(operand(operand(flags, "cast"), "not"), "eq")
    if flags is None or hidden is None or reduced_axis(seeing, "max", flags) != last:
        return False
    return hidden[1] == -math.inf and _uncast(hidden[0]) is _uncast(scores)


def _hiding_fill(node: Node) -> tuple[Node, float, Node] | None:
    """Of a `where` that hides some scores: where it does, with what number, and the scores."""
    if node.op == "where":
        condition, a, b = node.inputs
        for fill, kept in ((a, b), (b, a)):
            if (number := ops.scalar_value(fill)) is not None and number <= _HIDING:
                return condition if fill is a else ~condition, number, kept
    return None


def _earlier_scores(node: Node) -> tuple[Node, ...]:
    """The operands that may be the scores, if `node` is a step that attention can take in."""
    if found := scaled(node):
        return found[:1]
    if filled := _hiding_fill(node):
        return filled[2:]
    return node.inputs if node.op in ("add", "tanh") or _keeps_matrices(node) else ()


def _scores(node: Node, reach: int) -> _Scores | None:
    if node.op == "matmul":
        return _Scores(node)
    for candidate in _earlier_scores(node) if reach else ():
        if candidate.size == node.size and (scores := _scores(candidate, reach - 1)):
            scores.steps.append((node, candidate))
            return scores
    return None


def _fills_are_plain(scores: _Scores) -> bool:
    """A fill that does not absorb the scores is like a mask only if it is the last step, and the only mask."""
    steps = [step for step, _ in scores.steps if not _keeps_matrices(step)]
    masks = [step for step in steps if step.op in ("add", "where")]
    return all(fill[1] <= ABSORBING or masks == steps[-1:] for step in masks if (fill := _hiding_fill(step)))


def _unscaled(x: Node) -> tuple[Node, float]:
    """`x` without a factor that was applied under its views, and the factor."""
    views, source = [], x
    while source.op in opset.VIEWS:
        views.append(source)
        source = source.inputs[0]
    if not (found := scaled(source)):
        return x, 1.0
    x, factor = found
    for view in reversed(views):
        x = ops.permute(x, view.attrs["axes"]) if view.op == "permute" else ops.rebuild(view, [x])
    return x, factor


def _batch_and_heads(q: Node, scores: _Scores) -> tuple[int, int]:
    """A batched matmul merges the two axes. Any split is right, but the model's own lets the views fold."""
    shapes = [step.shape for step, _ in scores.steps if step.op in ("add", "where")]
    shapes += [x.shape for x in (q, *q.inputs[:1]) if x.size == q.size and x.shape[-2:] == q.shape[-2:]]
    shape = next((shape for shape in shapes if len(shape) >= 4), q.shape)
    return math.prod(shape[:-3]), math.prod(shape[-3:-2])


def _four_axes(x: Node, whole: tuple[int, ...], batch: tuple[int, int]) -> Node:
    """`x`, which broadcasts to `whole`, with the batch axes of that as `batch`. It stays small where it can."""
    x = x.inputs[0] if x.op == "expand" and x.shape[-2:] == x.inputs[0].shape[-2:] else x
    x = ops.reshape(x, (1,) * (len(whole) - x.ndim) + x.shape)
    if math.prod(x.shape[:-2]) == 1:
        return ops.reshape(x, (1, 1, *x.shape[-2:]))
    if whole[:-2] == batch:
        return x
    return ops.reshape(ops.expand(x, whole[:-2] + x.shape[-2:]), batch + x.shape[-2:])


def _operand(x: Node, product: Node, batch: tuple[int, int], *, transposed: bool = False) -> Node:
    """An operand of `product` as [B, H, rows, depth]."""
    if transposed and x.op == "permute":  # Transposing first undoes it.
        return _operand(ops.move_axis(x, -1, -2), product, batch)
    x = _four_axes(x, product.shape[:-2] + x.shape[-2:], batch)
    x = ops.expand(x, batch + x.shape[-2:])
    return ops.move_axis(x, -1, -2) if transposed else x


def _attention(result: Node, scores: _Scores, *, zeroes_blind_rows: bool) -> Node | None:
    (q, q_factor), (keys, key_factor) = map(_unscaled, scores.product.inputs)
    batch, scale = _batch_and_heads(q, scores), q_factor * key_factor
    q, k = _operand(q, scores.product, batch), _operand(keys, scores.product, batch, transposed=True)
    v = _operand(result.inputs[1], result, batch)
    if not q.dtype == k.dtype == v.dtype:
        q, k, v = (ops.cast(x, max(q.dtype, v.dtype, dtypes.FLOAT32, key=lambda t: t.itemsize)) for x in (q, k, v))
    dtype, mask, scale_within_cap = dtypes.widened(q.dtype), None, None
    for step, source in scores.steps:
        if found := scaled(step):
            scale, mask = scale * found[1], None if mask is None else mask * found[1]
        elif step.op == "tanh":
            if mask is not None or scale_within_cap is not None:
                return None
            scale_within_cap, scale = scale, 1.0
        elif step.op == "add":
            term = ops.cast(_four_axes(step.inputs[step.inputs[0] is source], step.shape, batch), dtype)
            mask = term if mask is None else mask + term
        elif filled := _hiding_fill(step):
            hidden = _four_axes(filled[0], step.shape, batch)
            mask = ops.where(hidden, filled[1], ops.constant(0, dtype) if mask is None else mask)
            if filled[1] > ABSORBING and _may_hold(blind := ops.reduce(hidden, "min", [-1], keep=True)):
                q = ops.where(blind, 0, q)  # All of such a row's scores were one number.
    softcap, scale = (0.0, scale) if scale_within_cap is None else (scale, scale * scale_within_cap)
    if not 0 < scale < math.inf:
        return None
    attended = ops.attention(q, *fold_repeats(k, v), scale, softcap=softcap, mask=mask)
    if mask is not None and not zeroes_blind_rows and not _is_finite(mask):
        blind = ops.pointwise("eq", ops.reduce(mask, "max", [-1], keep=True), -math.inf)
        attended = ops.where(blind, math.nan, attended) if _may_hold(blind) else attended
    return ops.reshape(ops.cast(attended, result.dtype), result.shape)


def _may_hold(condition: Node) -> bool:
    return not isinstance(condition, Constant) or bool(condition.value.any())


def _is_finite(x: Node) -> bool:
    """Whether that is plain from how a mask was made."""
    while x.op in opset.VIEWS:
        x = x.inputs[0]
    if product := with_number(x, "mul"):  # BERT's `(1 - flags) * lowest`, whose integer flags are 0 or 1.
        hidden = product[0]
        flags = operand(hidden.inputs[1], "cast") if hidden.op == "sub" else None
        is_flag = flags is not None and flags.dtype not in dtypes.FLOATS and ops.scalar_value(hidden.inputs[0]) == 1
        return is_flag and math.isfinite(product[1])
    numbers = [ops.scalar_value(side) for side in x.inputs[1:]]
    return x.op == "where" and all(number is not None and math.isfinite(number) for number in numbers)
